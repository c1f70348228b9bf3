#include <algorithm>

#include "schedule/buffers.h"
#include "schedule/schedule.h"
#include "schedule/threads.h"

namespace normfuse {
namespace {

constexpr Index kTileBytes = 8192;       // a tile and its parameters stay in L1
constexpr Index kBlockElements = 49152;  // a block of the channels layout stays in L2
constexpr Index kMostGroups = 128;

// Converting a parameter once pays when many rows use it. Otherwise the kernel reads it in place.
void prepare(const Kernels& kernels, Columns& parameter, float offset, const Options& options,
             Index rows, Scratch& scratch) {
  if (!parameter.data) return;
  const bool readable = offset == 0 && parameter.step == size_of(parameter.type) &&
                        (parameter.type == options.storage || options.storage == Type::mixed);
  if (readable && (parameter.type == Type::float32 || rows < 8)) return;
  convert(kernels, parameter, offset, options.width, scratch);
}

template <class Call>
bool has_factor(const Call& call) {
  return call.gate.data || call.scale.data;
}

bool is_scaled(const Options& options) { return options.input_scale != Per::none; }

// Makes `call.weight` what n is multiplied by in every row. A sample's f(scale) is such a row too,
// and for a sigmoid this returns its slopes.
template <class Call>
const float* prepare_weight(const Kernels& kernels, Call& call, Scratch& scratch) {
  const Options& options = call.options;
  Columns& weight = call.weight;
  if (call.sample_scale.data) {
    const bool sigmoid = options.function == Function::sigmoid;
    convert(kernels, weight = call.sample_scale, sigmoid ? 0 : 1, options.width, scratch);
    if (!sigmoid) return nullptr;
    float* slopes = scratch.take(padded(options.width));
    kernels.sigmoid(reinterpret_cast<float*>(weight.data), slopes, options.width);
    return slopes;
  }
  if (!has_factor(call) && !is_scaled(options)) {
    prepare(kernels, weight, options.weight_offset, options, call.rows, scratch);
  } else if (!weight.data) {
    float* ones = scratch.take(padded(options.width));
    std::fill_n(ones, padded(options.width), 1.0f);
    weight = {reinterpret_cast<char*>(ones), sizeof(float), Type::float32, true};
  } else if (weight.type == Type::float32 && weight.step == sizeof(float) &&
             options.storage != Type::bfloat16 && options.weight_offset == 0 &&
             options.width % kPadding == 0) {
    weight.prepared = true;  // as it lies
  } else {
    convert(kernels, weight, options.weight_offset, options.width, scratch);
  }
  return nullptr;
}

// The parameters besides the weight.
template <class Call>
void prepare_others(const Kernels& kernels, Call& call, Scratch& scratch) {
  const Options& options = call.options;
  for (Columns* parameter : {&call.input_bias, &call.input_scale.columns, &call.bias}) {
    if (is_scaled(options)) {
      convert(kernels, *parameter, 0, options.width, scratch);
    } else {
      prepare(kernels, *parameter, 0, options, call.rows, scratch);
    }
  }
}

// Adds up the groups' partials, each of which has one padded row for each of `count` gradients.
void finish(const Kernels& kernels, const Columns* gradients, int count, const float* partials,
            Index groups, Index width, int threads, const float* weight_slopes = nullptr) {
  const Index stride = padded(width), packs = stride / kPadding;
  const int workers = workers_for(groups * width, packs, threads);
  share(packs, workers, threads, [&](int, Index begin, Index end) {
    for (int index = 0; index < count; ++index) {
      if (!gradients[index].data) continue;
      kernels.finish(gradients[index], partials + index * stride, count * stride, groups,
                     index == kWeightSum ? weight_slopes : nullptr, begin * kPadding,
                     std::min(end * kPadding, width));
    }
  });
}

void run_rows(const Kernels& kernels, Forward& call, int threads) {
  const Options& options = call.options;
  const Index rows = call.rows, width = options.width, stride = padded(width);
  if (rows == 0) return;
  const bool plain = !call.residual.data && !has_factor(call) && !call.q.data;
  const Index row_bytes = width * (plain ? size_of(call.input.type) : 4);
  const Index tile = std::clamp<Index>(kTileBytes / row_bytes, 1, width <= 32 ? kMostTileRows : 8);
  const int workers = workers_for(rows * width, rows, threads);
  const Index each = call.residual.data || options.gate_first || call.q.data ? tile * stride : 0;

  Scratch scratch;
  prepare_weight(kernels, call, scratch);
  if (call.sample_shift.data) call.bias = call.sample_shift;  // the same for all of these rows
  prepare_others(kernels, call, scratch);
  const Index bytes = bytes_of({&call.input, &call.residual, &call.gate, &call.scale, &call.shift,
                                &call.y, &call.h, &call.n},
                               call.samples * rows * width);
  call.far = bytes >= kFarBytes;
  prepare_output(call.y, rows, width, bytes >= kStreamBytes);
  prepare_output(call.h, rows, width, bytes >= kStreamBytes);
  prepare_output(call.n, rows, width, bytes >= kStreamBytes);
  const PerWorker sums = scratch.take(workers, each);
  share(rows, workers, threads, [&](int worker, Index begin, Index end) {
    (is_scaled(options) ? kernels.scaled_forward : kernels.forward)(call, begin, end, tile,
                                                                    sums[worker]);
  });
}

void run_rows(const Kernels& kernels, Backward& call, int threads) {
  const Options& options = call.options;
  const Index rows = call.rows, width = options.width, stride = padded(width);
  // saved, dy and dinput; and y, which a step has pushed through the cache too.
  const Index bytes = 4 * bytes_of({&call.saved}, call.samples * rows * width);
  const bool large = bytes >= kStreamBytes;
  call.by_rows = large && width > (has_factor(call) ? 256 : 64);
  const Index fitting =
      std::clamp<Index>(kTileBytes / 2 / (width * size_of(call.saved.type)), 1, 8);
  const Index tile = call.by_rows ? fitting : width <= 32 ? 16 : width <= 1024 ? 8 : 4;
  // Going down a tile, streamed stores would evict each other's half-written cache lines.
  const bool stream = large && (call.by_rows || options.storage == Type::float32);
  const Index groups = groups_for(rows, width);
  const int workers = workers_for(rows * width, groups, threads);
  if (call.sample_scale.data) {
    call.sums[kWeightSum] = call.dsample_scale, call.sums[kBiasSum] = call.dsample_shift;
  }
  const bool sums =
      call.sums[0].data || call.sums[1].data || call.sums[2].data || call.sums[3].data;
  const int count = is_scaled(options) ? kScaledSums : kSums;
  const Index each = sums ? count * stride : 0;
  const Index own = has_factor(call) ? (count + tile) * stride : each;
  const auto backward = is_scaled(options) ? kernels.scaled_backward : kernels.backward;

  Scratch scratch;
  Forward remeasure{};  // where no statistics were saved
  if (!call.stats && rows) {
    remeasure.options = options, remeasure.rows = rows, remeasure.input = call.saved;
    call.stats = remeasure.stats = scratch.take(padded(3 * rows));
  }
  const float* slopes = prepare_weight(kernels, call, scratch);
  prepare_others(kernels, call, scratch);
  call.far = bytes >= kFarBytes;
  prepare_output(call.dinput, rows, width, stream);
  prepare_output(call.dresidual, rows, width, stream);
  prepare_output(call.dgate, rows, width, stream);
  prepare_output(call.dscale, rows, width, stream);
  const PerWorker pending = scratch.take(workers, own);
  float* partials = scratch.take(groups * each);
  share(groups, workers, threads, [&](int worker, Index begin, Index end) {
    for (Index group = begin; group < end; ++group) {
      const Index first = rows * group / groups, last = rows * (group + 1) / groups;
      if (remeasure.stats) kernels.forward(remeasure, first, last, tile, nullptr);
      backward(call, first, last, tile, pending[worker], partials + group * each);
    }
  });
  if (sums) finish(kernels, call.sums, count, partials, groups, width, threads, slopes);
}

// ---- Samples and groups: each is a call of its own, with its own parameters.

template <class Call, class Move>
void run_samples(const Kernels& kernels, const Call& call, int threads, Move move) {
  const bool apart = call.samples % threads == 0 || call.samples >= 8 * threads;
  const Index elements = call.samples * call.rows * call.options.width;
  const int workers = apart ? workers_for(elements, call.samples, threads) : 1;
  share(call.samples, workers, threads, [&](int, Index begin, Index end) {
    for (Index sample = begin; sample < end; ++sample) {
      Call part = call;
      move(sample, part);
      const bool adjacent = call.options.layout == Layout::samples;
      part.numbering =
          adjacent ? Numbering{sample * call.rows, 1} : Numbering{sample, call.samples};
      if (part.stats) part.stats += sample * stats_size(call.options, call.rows);
      run_rows(kernels, part, workers > 1 ? 1 : threads);
    }
  });
}

// ---- Channels

struct Blocks {
  Index positions, count;

  template <class Call>
  explicit Blocks(const Call& call) {
    const Index fitting = kBlockElements / call.options.width / kPadding * kPadding;
    positions = std::clamp(fitting, 2 * kPadding, kMostPositions);
    count = call.samples * ceil_div(call.rows, positions);
  }
};

void run_channels(const Kernels& kernels, Forward call, int threads) {
  const Index width = call.options.width;
  Scratch scratch;
  convert(kernels, call.weight, call.options.weight_offset, width, scratch);
  convert(kernels, call.bias, 0, width, scratch);
  const Blocks blocks(call);
  const int workers = workers_for(call.samples * call.rows * width, blocks.count, threads);
  share(blocks.count, workers, threads, [&](int, Index begin, Index end) {
    kernels.forward_channels(call, begin, end, blocks.positions);
  });
}

void run_channels(const Kernels& kernels, Backward call, int threads) {
  const Index width = call.options.width, each = kSums * padded(width);
  const Blocks blocks(call);
  const Index groups = std::min(blocks.count, kMostGroups);
  const int workers = workers_for(call.samples * call.rows * width, groups, threads);
  Scratch scratch;
  convert(kernels, call.weight, call.options.weight_offset, width, scratch);
  const PerWorker pending = scratch.take(workers, each);
  float* partials = scratch.take(groups * each);
  share(groups, workers, threads, [&](int worker, Index begin, Index end) {
    for (Index group = begin; group < end; ++group) {
      kernels.backward_channels(call, blocks.count * group / groups,
                                blocks.count * (group + 1) / groups, blocks.positions,
                                pending[worker], partials + group * each);
    }
  });
  finish(kernels, call.sums, kSums, partials, groups, width, threads);
}

}  // namespace

Index groups_for(Index rows, Index width) {
  const Index fewest = std::max(std::clamp<Index>(rows / 4, 8, 64), kElementsPerThread / width);
  const Index groups = std::min(ceil_div(rows, fewest), kMostGroups);
  // So that the usual numbers of threads get equal shares.
  if (groups > 4) return ceil_div(groups, 8) * 8;
  return groups == 3 ? 4 : groups;
}

bool threaded() {
#if defined(_OPENMP)
  return true;
#else
  return false;
#endif
}

Index stats_size(const Options& options, Index rows) {
  if (options.phase != Phase::whole) return kPlanes * rows;
  return (options.saves_means ? 3 : 1) * rows;
}

bool recoverable(const Kernels& kernels, const Options& options, Columns weight, Columns bias,
                 float least, float ratio) {
  Scratch scratch;
  convert(kernels, weight, options.weight_offset, options.width, scratch);
  convert(kernels, bias, 0, options.width, scratch);
  return kernels.recoverable(weight, bias, options.width, least, ratio);
}

void run(const Kernels& kernels, Forward& call, int threads) {
  if (call.options.layout == Layout::rows) return run_rows(kernels, call, threads);
  for (const Rows* output : {&call.y, &call.h, &call.n})
    advise(*output, call.samples * call.rows * call.options.width);
  if (call.options.layout == Layout::channels) return run_channels(kernels, call, threads);
  run_samples(kernels, call, threads, [](Index sample, Forward& part) {
    move_to(sample, part.input, part.gate, part.y, part.weight, part.sample_scale,
            part.sample_shift, part.residual, part.input_scale.columns, part.h, part.n, part.q);
  });
}

void run(const Kernels& kernels, Backward& call, int threads) {
  if (call.options.layout == Layout::rows) return run_rows(kernels, call, threads);
  const Index width = call.options.width, stride = padded(width);
  for (const Rows* output : {&call.dinput, &call.dresidual, &call.dgate})
    advise(*output, call.samples * call.rows * width);
  if (call.options.layout == Layout::channels) return run_channels(kernels, call, threads);

  // Of a gradient that the samples share, each makes a partial.
  Scratch scratch;
  Backward parts = call;
  for (Columns& sum : parts.sums) {
    if (!sum.shared) continue;
    char* partials = reinterpret_cast<char*>(scratch.take(call.samples * stride));
    sum = {partials, sizeof(float), Type::float32, true, stride * Index{sizeof(float)}};
  }
  run_samples(kernels, parts, threads, [](Index sample, Backward& part) {
    move_to(sample, part.dy, part.dh, part.saved, part.input, part.gate, part.weight,
            part.sample_scale, part.input_scale.columns, part.dinput, part.dresidual, part.dgate,
            part.dsample_scale, part.dsample_shift);
    for (Columns& sum : part.sums) move_to(sample, sum);
  });
  for (int sum = 0; sum < kScaledSums; ++sum) {
    if (!call.sums[sum].shared) continue;
    const float* partials = reinterpret_cast<float*>(parts.sums[sum].data);
    finish(kernels, &call.sums[sum], 1, partials, call.samples, width, threads);
  }
}

void run(const Kernels& kernels, Activation call, int threads) {
  const Index rows = call.rows, width = call.options.width, stride = padded(width);
  const Index each = call.dbias.data ? stride : 0;
  const Index groups = each ? groups_for(rows, width) : std::min<Index>(rows, threads);
  const int workers = workers_for(rows * width, groups, threads);

  Scratch scratch;
  prepare(kernels, call.bias, 0, call.options, rows, scratch);
  prepare_output(call.dy.data ? call.dinput : call.y, rows, width, false);  // a product reads it
  const PerWorker pending = scratch.take(workers, each);
  float* partials = scratch.take(groups * each);
  share(groups, workers, threads, [&](int worker, Index begin, Index end) {
    for (Index group = begin; group < end; ++group) {
      kernels.activate(call, rows * group / groups, rows * (group + 1) / groups, pending[worker],
                       partials + group * each);
    }
  });
  if (each) finish(kernels, &call.dbias, 1, partials, groups, width, threads);
}

}  // namespace normfuse
