// What the binding, the scheduler and the kernels pass to each other. Plain data only: a function
// defined here could be compiled for AVX-512 and then picked by the linker for every processor.
#pragma once

#include <cstdint>

namespace normfuse {

using Index = std::int64_t;

enum class Type { float32, bfloat16, float16, mixed };

// Scratch rows are padded to a multiple of this many floats, the widest step of any kernel.
constexpr Index kPadding = 32;
// A tile has at most this many rows, and at least one.
constexpr Index kMostTileRows = 32;
// A block of the channels layout has at most this many positions.
constexpr Index kMostPositions = 256;

// Which part of a call to run, and the planes of its statistics: see normfuse/ops/width_sharded.py.
enum class Phase { whole, measure, apply };
enum Plane { kRstd, kShift, kOffset, kMeanG, kMeanGN, kPlanes };

// These three are explained in normfuse/ops/declaration.py and norm.py.
enum class Layout { rows, samples, groups, channels, channels_last, strided };
enum class Saved { input, h, n, y };
enum class Function { identity, relu, gelu, gelu_tanh, silu, sigmoid, one_plus };

// What an add norm's input_scale has one value for. With `none` it is no scaled add norm.
enum class Per { none, column, scalar, element };
enum class Quantization { none, int8, float8 };

// An operation's options.
struct Options {
  Index width;
  Type storage;   // the type of every tensor of the input's shape, or mixed
  Type rounding;  // what n is rounded to before the weight
  bool center;
  bool saves_means;  // whether the statistics have shift and offset, besides rstd
  bool gate_first;
  float eps, alpha, weight_offset;
  std::int32_t threshold;  // of dropout, as in normfuse/ops/dropout.py
  float keep_scale;
  Phase phase;
  Layout layout;
  Saved saved;
  Function function;  // of the gate, the scale or the activation
  float rate;         // for an activation or a clamped gate, silu is z * sigmoid(rate * z)
  Per input_scale;
  Quantization quantization;
};

// A tensor of the input's shape. Null data means that it is absent.
struct Rows {
  char* data;
  Index stride;  // bytes from one row to the next
  Type type;
  bool stream;             // write past the caches; every row is then aligned to a cache line
  Index batch_stride = 0;  // bytes from one sample or group to the next
};

// One value for each column.
struct Columns {
  char* data;
  Index step;  // bytes from one value to the next
  Type type;
  bool prepared;  // padded float32 in the kernel's lane order, with any offset added
  Index batch_stride = 0;
  bool shared = false;  // by all the samples or groups
};

// An input_scale or its gradient. At most one of the three is present.
struct InputScale {
  Columns columns;
  Rows elements;
  float* scalars;  // one for each row, by its number
};

// How the rows of one sample or group are numbered among all the call's rows.
struct Numbering {
  Index first = 0, step = 1;
};

struct Forward {
  Options options;
  Index rows, samples;  // rows are counted in one sample or group
  bool far;             // too large for L2, so worth prefetching
  Rows input, residual, gate, scale, shift;
  Columns input_bias, weight, bias, sample_scale, sample_shift;
  const std::uint32_t* seed;
  InputScale input_scale;
  Numbering numbering;
  Rows q;         // quantised y, whose type is in the options
  float* scales;  // of q, for each row by its number
  Rows y, h, n;   // without y or q, only the statistics are made
  float* stats;   // planes of `rows` floats: rstd, then shift and offset where backward needs them
};

enum Sum { kInputBiasSum, kWeightSum, kBiasSum, kSums, kInputScaleSum = kSums, kScaledSums };

struct Backward {
  Options options;
  Index rows, samples;
  bool far;      // too large for L2, so worth prefetching
  bool by_rows;  // too large for L3, so written in the order of memory
  Rows dy, dh;
  Rows saved;  // the one that the options name
  Rows gate, scale;
  Columns weight, bias, sample_scale;
  const std::uint32_t* seed;
  float* stats;
  Rows dinput, dresidual, dgate, dscale;
  Columns sums[kScaledSums];  // the parameters' gradients
  Columns dsample_scale, dsample_shift;
  InputScale input_scale, dinput_scale;
  Rows input;  // with input_bias, what input_scale's gradient is made from
  Columns input_bias;
  Numbering numbering;
};

// Either direction of an activation. Of the options it has the width, storage, function and
// dropout.
struct Activation {
  Options options;
  Index rows;
  Rows input, dy, y, dinput;
  Columns bias, dbias;
  const std::uint32_t* seed;
};

// Either direction of a gated linear unit.
struct Glu {
  Options options;
  Index rows;
  Rows gate, up, y, dy, dgate, dup;
};

// Either direction of a gate that clamps. The width is y's, and the input has twice the columns.
struct ClampedGlu {
  Options options;
  Index rows;
  bool interleaved, closed;
  float limit, offset;
  Rows input, y, dy, dinput;
};

// Either direction of an addition with a factor on its branch.
struct ScaledAdd {
  Options options;
  Index rows, samples;
  Rows input, residual, y, dy, dinput;
  Columns bias, scale, dbias, dscale;
};

// A tensor with dense rows and three leading dimensions. One that broadcasts has strides of zero.
struct Strided {
  char* data;
  Index strides[3];  // in bytes
  Type type;
};

// Some of a row's columns, and their place in a prepared row, where each segment is padded.
struct Segment {
  Index start, count, place;
};
constexpr int kSegments = 3;

// Either direction of a rotary embedding, which may have a norm before it.
struct Rotary {
  Options options;
  Index rotated;  // columns
  bool interleaved, normalizes;
  Index sizes[3];
  Strided input, cos, sin, y, dy, dinput;
  Columns weight, bias, dweight, dbias;
  Segment segments[kSegments + 1];  // the last one's place is a prepared row's length
  const float *gain, *origin;       // the weight and the bias, prepared
};

// See group_call.h.
struct GroupNorm;
enum class Step;
// See loss_call.h.
struct CrossEntropy;

// One instruction set's code for one storage type. Each function runs on the calling thread.
struct Kernels {
  void (*prepare)(const Columns& parameter, float offset, Index width, float* prepared);
  // Replaces a prepared row with its sigmoid, and gives the slopes.
  void (*sigmoid)(float* prepared, float* slopes, Index width);
  // Whether each |weight| is at least `least`, and at least |bias| / `ratio`. Both are prepared.
  bool (*recoverable)(const Columns& weight, const Columns& bias, Index width, float least,
                      float ratio);
  // Rows [begin, end), `tile` at a time. Scratch holds `tile` padded rows, unless h is the input
  // and y is not quantised.
  void (*forward)(const Forward&, Index begin, Index end, Index tile, float* scratch);
  // The same, leaving these rows' share of each sum in partials. Both buffers hold kSums padded
  // rows, and with a gate or scale, scratch holds `tile` more.
  void (*backward)(const Backward&, Index begin, Index end, Index tile, float* scratch,
                   float* partials);
  // Those two for an add norm with an input_scale or a scale, which has kScaledSums. Its parameters
  // are prepared, and it has a weight.
  decltype(forward) scaled_forward;
  decltype(backward) scaled_backward;
  // Blocks [begin, end) of `block` positions, for the channels layout, where `rows` counts a
  // sample's positions and a Rows' stride leads to the next channel. Parameters are prepared.
  void (*forward_channels)(const Forward&, Index begin, Index end, Index block);
  void (*backward_channels)(const Backward&, Index begin, Index end, Index block, float* scratch,
                            float* partials);
  // Rows of an activation, whose buffers hold one padded row.
  void (*activate)(const Activation&, Index begin, Index end, float* scratch, float* partials);
  void (*glu)(const Glu&, Index begin, Index end);
  void (*clamped_glu)(const ClampedGlu&, Index begin, Index end);
  // Rows of one sample, whose parameters are prepared. Both buffers hold two padded rows: for
  // dbias, and for dscale.
  void (*scaled_add)(const ScaledAdd&, Index begin, Index end, float* scratch, float* partials);
  // Backward with a norm has 2 + kMostTileRows prepared rows of scratch, and any partials have two.
  void (*rotary)(const Rotary&, Index begin, Index end, float* scratch, float* partials);
  // One step for pieces [begin, end) of a unit, which has `partials` to itself.
  void (*group_norm)(const GroupNorm&, Step, Index unit, Index begin, Index end, double* partials,
                     float* scratch);
  void (*cross_entropy)(const CrossEntropy&, Index begin, Index end);
  // Adds up columns [begin, end) of `groups` partials, `stride` floats apart, into a gradient.
  // Any `slopes` multiply it. A prepared one is left as a partial, for adding up again.
  void (*finish)(const Columns& gradient, const float* partials, Index stride, Index groups,
                 const float* slopes, Index begin, Index end);
};

}  // namespace normfuse
