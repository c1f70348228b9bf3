// Runs a whole call of GroupNorm.
#include <algorithm>
#include <numeric>

#include "calls/group_call.h"
#include "schedule/buffers.h"
#include "schedule/schedule.h"
#include "schedule/threads.h"

namespace normfuse {
namespace {

constexpr Index kPieceElements = 16384;       // of one group
constexpr Index kMostPieceElements = 131072;  // with channels last; it stays in L2
constexpr Index kCachedUnitBytes = 1 << 19;   // the next one fits in L2 beside it
constexpr Index kMostKeptElements = 1 << 18;  // a unit's dz stays in L2

// Pieces depend on a sample's shape alone, so bits do not depend on the batch or the threads.
void cut_into_pieces(GroupNorm& call) {
  const Index channels = call.options.width, positions = call.positions;
  call.channels_last = call.options.layout == Layout::channels_last || positions == 1;
  call.unit_groups = call.channels_last ? call.groups : 1;
  call.unit_channels = channels / call.groups * call.unit_groups;
  if (call.channels_last) {
    // Several positions make a row where that fills its vectors.
    Index row = kPadding / std::gcd(channels, kPadding);
    row = row * channels > 1024 ? 1 : row * ceil_div(128, row * channels);
    row = std::min(row, positions);
    call.span = row * channels;
    // A piece costs about ten rows to add up.
    const Index rows = std::min(positions / row / 32, kMostPieceElements / call.span);
    call.piece_positions = row * std::max<Index>(64, rows / 16 * 16);
    call.piece_channels = channels;
  } else {
    call.piece_positions = padded(ceil_div(positions, ceil_div(positions, kPieceElements)));
    call.piece_channels = std::max<Index>(1, kPieceElements / positions);
  }
  call.cuts = ceil_div(positions, call.piece_positions);
  call.pieces = call.cuts * ceil_div(call.unit_channels, call.piece_channels);
}

void run_units(const Kernels& kernels, GroupNorm& call, int threads) {
  cut_into_pieces(call);
  const bool backward = call.dy.data, applies = !backward || call.dinput.data;
  const Index units = call.samples * call.groups / call.unit_groups, pieces = call.pieces;
  const Index unit = call.unit_channels * call.positions, elements = units * unit;
  const Index bytes = bytes_of({&call.input, &call.y, &call.dy, &call.dinput}, elements);
  Rows& output = backward ? call.dinput : call.y;
  const Index run = call.channels_last ? std::gcd(call.span, unit) : call.positions;
  output.stride = run * size_of(output.type);  // every sweep starts at a multiple of it
  prepare_output(output, elements / run, run, bytes >= kStreamBytes);

  // Whole units for each thread are read from memory once. Too few of them are shared in pieces.
  const int workers = workers_for(elements, units * pieces, threads);
  const bool apart = pieces == 1 || units % workers == 0 || units >= 8 * workers;
  const bool cached = apart && bytes_of({&call.input, &call.dy}, unit) <= kCachedUnitBytes;
  const bool whole_packs = (call.channels_last ? call.span : call.positions) % kPadding == 0;
  call.keeps_dz = call.dinput.data && call.options.function == Function::silu && apart &&
                  whole_packs && unit <= kMostKeptElements;
  call.ahead = 2048 / size_of(call.input.type);
  if (cached && !call.keeps_dz) call.ahead = std::max(call.ahead, unit);

  Scratch scratch;
  const Index own = kGroupScratchRows * padded(call.span) + (call.keeps_dz ? padded(unit) : 0);
  const Index each =
      padded(backward ? 2 * call.cuts * call.unit_channels : 3 * pieces * call.unit_groups);
  const PerWorker rows = scratch.take(workers, own);
  double* partials = reinterpret_cast<double*>(scratch.take(2 * (apart ? workers : units) * each));
  const auto take = [&](Step step, int worker, Index unit, Index begin, Index end) {
    kernels.group_norm(call, step, unit, begin, end, partials + (apart ? worker : unit) * each,
                       rows[worker]);
  };
  if (apart) {
    return share(units, workers, threads, [&](int worker, Index begin, Index end) {
      for (Index unit = begin; unit < end; ++unit) {
        take(Step::measure, worker, unit, 0, pieces);
        take(Step::combine, worker, unit, 0, 0);
        if (applies) take(Step::apply, worker, unit, 0, pieces);
      }
    });
  }
  const auto each_piece = [&](Step step) {
    share(units * pieces, workers, threads, [&](int worker, Index begin, Index end) {
      for (Index unit = begin / pieces; unit * pieces < end; ++unit) {
        const Index first = unit * pieces;
        take(step, worker, unit, std::max<Index>(begin - first, 0), std::min(end - first, pieces));
      }
    });
  };
  each_piece(Step::measure);
  share(units, workers_for(units * each, units, workers), threads,
        [&](int worker, Index begin, Index end) {
          for (Index unit = begin; unit < end; ++unit) take(Step::combine, worker, unit, 0, 0);
        });
  if (applies) each_piece(Step::apply);
}

}  // namespace

void run(const Kernels& kernels, GroupNorm& call, int threads) {
  const Index width = call.options.width, stride = padded(width);
  const Index samples = call.positions ? call.samples : 0;
  Scratch scratch;
  convert(kernels, call.weight, 0, width, scratch);
  convert(kernels, call.bias, 0, width, scratch);
  if (!call.stats) call.stats = scratch.take(3 * samples * call.groups);
  if (call.dy.data) call.means = scratch.take(2 * samples * call.groups);
  if (call.dweight.data || call.dbias.data) {
    call.sums = scratch.take(2 * samples * stride);
    if (width < stride) std::fill_n(call.sums, 2 * samples * stride, 0.0f);
  }
  if (samples) run_units(kernels, call, threads);
  const Columns gradients[] = {call.dweight, call.dbias};
  for (int sum = 0; sum < 2; ++sum) {
    if (!gradients[sum].data) continue;
    const float* first = samples ? call.sums + sum * stride : nullptr;
    kernels.finish(gradients[sum], first, 2 * stride, samples, nullptr, 0, width);
  }
}

}  // namespace normfuse
