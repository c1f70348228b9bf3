// Runs a whole call of a gate, a scaled addition or rotary.
#include <algorithm>

#include "schedule/buffers.h"
#include "schedule/schedule.h"
#include "schedule/threads.h"

namespace normfuse {
namespace {

// Orders the leading dimensions as `like` has them in memory, so that its rows are met in order.
void follow_memory(Rotary& call, const Strided like) {
  int order[] = {0, 1, 2};
  const auto rank = [&](int dim) { return call.sizes[dim] == 1 ? INT64_MAX : like.strides[dim]; };
  std::stable_sort(order, order + 3, [&](int a, int b) { return rank(a) > rank(b); });
  const auto permute = [&](Index* values) {
    const Index old[] = {values[0], values[1], values[2]};
    for (int dim = 0; dim < 3; ++dim) values[dim] = old[order[dim]];
  };
  for (Strided* each : {&call.input, &call.cos, &call.sin, &call.y, &call.dy, &call.dinput}) {
    permute(each->strides);
  }
  permute(call.sizes);
}

void cut_into_segments(Rotary& call) {
  const Index second = call.interleaved ? call.rotated : call.rotated / 2;
  const Index starts[] = {0, second, call.rotated, call.options.width, call.options.width};
  for (Index index = 0, place = 0; index <= kSegments; ++index) {
    call.segments[index] = {starts[index], starts[index + 1] - starts[index], place};
    place += padded(call.segments[index].count);
  }
}

Columns part_of(Columns whole, const Segment& segment) {
  whole.data += segment.start * whole.step;
  return whole;
}

const float* prepared(const Kernels& kernels, const Rotary& call, const Columns& parameter,
                      float offset, float absent, Scratch& scratch) {
  const Index length = call.segments[kSegments].place;
  float* values = scratch.take(length);
  std::fill_n(values, length, absent);
  for (int index = 0; parameter.data && index < kSegments; ++index) {
    const Segment& segment = call.segments[index];
    kernels.prepare(part_of(parameter, segment), offset, segment.count, values + segment.place);
  }
  return values;
}

}  // namespace

void run(const Kernels& kernels, Glu& call, int threads) {
  const Index rows = call.rows, width = call.options.width;
  const Index bytes =
      bytes_of({&call.gate, &call.up, &call.y, &call.dy, &call.dgate, &call.dup}, rows * width);
  for (Rows* output : {&call.y, &call.dgate, &call.dup}) {
    prepare_output(*output, rows, width, bytes >= kStreamBytes);
  }
  share(rows, workers_for(rows * width, rows, threads), threads,
        [&](int, Index begin, Index end) { kernels.glu(call, begin, end); });
}

void run(const Kernels& kernels, ClampedGlu& call, int threads) {
  const Index rows = call.rows, width = call.options.width;
  prepare_output(call.y, rows, width, false);
  prepare_output(call.dinput, rows, 2 * width, false);
  share(rows, workers_for(2 * rows * width, rows, threads), threads,
        [&](int, Index begin, Index end) { kernels.clamped_glu(call, begin, end); });
}

void run(const Kernels& kernels, ScaledAdd& call, int threads) {
  const Index rows = call.rows, samples = call.samples, width = call.options.width;
  const Index stride = padded(width), each = call.dbias.data || call.dscale.data ? 2 * stride : 0;
  const Index groups = each ? groups_for(rows, width) : std::min<Index>(rows, threads);
  const int workers = workers_for(samples * rows * width, samples * groups, threads);

  Scratch scratch;
  convert(kernels, call.bias, 0, width, scratch);
  advise(call.dy.data ? call.dinput : call.y, samples * rows * width);
  const PerWorker own = scratch.take(workers, stride + each);
  float* partials = scratch.take(samples * groups * each);
  share(samples * groups, workers, threads, [&](int worker, Index begin, Index end) {
    float* scale = own[worker];
    for (Index task = begin; task < end; ++task) {
      const Index sample = task / groups, group = task % groups;
      ScaledAdd part = call;
      move_to(sample, part.input, part.residual, part.y, part.dy, part.dinput, part.scale);
      kernels.prepare(part.scale, 0, width, scale);
      part.scale.data = reinterpret_cast<char*>(scale);
      kernels.scaled_add(part, rows * group / groups, rows * (group + 1) / groups, scale + stride,
                         partials + task * each);
    }
  });
  if (call.dbias.data) {
    kernels.finish(call.dbias, partials, each, samples * groups, nullptr, 0, width);
  }
  if (!call.dscale.data) return;
  share(samples, workers_for(samples * groups * width, samples, threads), threads,
        [&](int, Index begin, Index end) {
          for (Index sample = begin; sample < end; ++sample) {
            Columns dscale = call.dscale;
            move_to(sample, dscale);
            const float* first = groups ? partials + sample * groups * each + stride : nullptr;
            kernels.finish(dscale, first, each, groups, nullptr, 0, width);
          }
        });
}

void run(const Kernels& kernels, Rotary& call, int threads) {
  const Options& options = call.options;
  const Index rows = call.sizes[0] * call.sizes[1] * call.sizes[2], width = options.width;
  follow_memory(call, call.dy.data ? call.dy : call.y);
  cut_into_segments(call);
  const Index length = call.segments[kSegments].place;
  const bool sums = call.dweight.data || call.dbias.data;
  const Index groups = sums ? groups_for(rows, width) : std::min<Index>(rows, threads);
  const int workers = workers_for(rows * width, groups, threads);
  const Index own = call.normalizes && call.dy.data ? (2 + kMostTileRows) * length : 0;
  const Index each = sums ? 2 * length : 0;

  Scratch scratch;
  if (call.normalizes) {
    call.gain = prepared(kernels, call, call.weight, options.weight_offset, 1, scratch);
    if (options.center) call.origin = prepared(kernels, call, call.bias, 0, 0, scratch);
  }
  const PerWorker pending = scratch.take(workers, own);
  float* partials = scratch.take(groups * each);
  share(groups, workers, threads, [&](int worker, Index begin, Index end) {
    for (Index group = begin; group < end; ++group) {
      kernels.rotary(call, rows * group / groups, rows * (group + 1) / groups, pending[worker],
                     partials + group * each);
    }
  });
  const Columns gradients[] = {call.dweight, call.dbias};
  for (int sum = 0; sum < 2; ++sum) {
    for (int index = 0; gradients[sum].data && index < kSegments; ++index) {
      const Segment& segment = call.segments[index];
      const float* first = groups ? partials + sum * length + segment.place : nullptr;
      kernels.finish(part_of(gradients[sum], segment), first, each, groups, nullptr, 0,
                     segment.count);
    }
  }
}

}  // namespace normfuse
