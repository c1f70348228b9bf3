// The functions that Python calls. Whatever they are given, they check before a kernel touches it.
//
// Each `bind_` function takes a Declaration, and returns a function of the tensors that it names.
#include <tvm/ffi/function.h>

#include <algorithm>
#include <string>

#include "binding/declaration.h"
#include "binding/dispatch.h"
#include "calls/group_call.h"
#include "calls/loss_call.h"
#include "schedule/schedule.h"

namespace normfuse {
namespace {

Options options_of(const Declaration& given) {
  const auto type = [&](const char* name) {
    return given.choice<Type>(name, {{"torch.float32", Type::float32},
                                     {"torch.bfloat16", Type::bfloat16},
                                     {"torch.float16", Type::float16},
                                     {"mixed", Type::mixed}});
  };
  Options options{};
  options.width = given.option<Index>("width", 0);
  options.storage = type("storage"), options.rounding = type("rounding");
  options.center = given.option("center", false);
  options.gate_first = given.option("gate_first", false);
  options.eps = given.option("eps", 0.0), options.alpha = given.option("alpha", 1.0);
  options.weight_offset = given.option("weight_offset", 0.0);
  options.threshold = given.option("threshold", 0);
  options.keep_scale = given.option("keep_scale", 1.0);
  options.phase = given.choice<Phase>(
      "phase", {{"whole", Phase::whole}, {"measure", Phase::measure}, {"apply", Phase::apply}});
  options.layout = given.choice<Layout>("layout", {{"rows", Layout::rows},
                                                   {"samples", Layout::samples},
                                                   {"groups", Layout::groups},
                                                   {"channels", Layout::channels},
                                                   {"channels_last", Layout::channels_last},
                                                   {"strided", Layout::strided}});
  options.saved = given.choice<Saved>(
      "saved", {{"input", Saved::input}, {"h", Saved::h}, {"n", Saved::n}, {"y", Saved::y}});
  options.function = given.choice<Function>("function", {{"identity", Function::identity},
                                                         {"relu", Function::relu},
                                                         {"gelu", Function::gelu},
                                                         {"gelu_tanh", Function::gelu_tanh},
                                                         {"silu", Function::silu},
                                                         {"quick_gelu", Function::silu},
                                                         {"sigmoid", Function::sigmoid},
                                                         {"one_plus", Function::one_plus}});
  const bool quick = given.option<std::string>("function", "") == "quick_gelu";
  options.rate = given.option("rate", quick ? 1.702 : 1.0);
  options.input_scale = given.choice<Per>("input_scale_per", {{"none", Per::none},
                                                              {"column", Per::column},
                                                              {"sample", Per::column},
                                                              {"scalar", Per::scalar},
                                                              {"element", Per::element}});
  options.quantization =
      given.choice<Quantization>("quantization", {{"none", Quantization::none},
                                                  {"torch.int8", Quantization::int8},
                                                  {"torch.float8_e4m3fn", Quantization::float8}});
  options.saves_means =
      options.center && (options.saved == Saved::input || options.saved == Saved::h);
  require(options.width > 0, "width", "be positive");
  require(!options.center || !options.gate_first, "a gate before the norm", "go with RMSNorm");
  if (options.input_scale != Per::none || options.quantization != Quantization::none) {
    require(options.phase == Phase::whole && options.layout != Layout::channels,
            "an input_scale or a quantization", "go with whole rows");
  }
  require(options.input_scale != Per::element || options.layout == Layout::rows,
          "an input_scale for each element", "go with the rows layout");
  return options;
}

const Kernels& kernels_for(const Declaration& given, const Options& options) {
  const std::string isa = given.option<std::string>("isa", "");
  const Kernels* kernels = nullptr;
  for (const InstructionSet& set : instruction_sets()) {
    if (isa == set.name) kernels = set.kernels + int(options.storage);
  }
  require(kernels, "isa", "be one that this processor supports");
  return *kernels;
}

// `body` takes the kernels, the thread count, the arguments and a place for any result.
template <class Body>
ffi::Function bound(Declaration& given, const Options& options, Body body) {
  const Kernels* kernels = &kernels_for(given, options);
  const Slot threads = given.slot("threads");
  const int count = given.arguments();
  return ffi::Function::FromPacked([=](ffi::PackedArgs args, ffi::Any* result) {
    require(args.size() == count, "a kernel", "get the tensors that it was bound to");
    body(*kernels, threads ? std::max(1, args[threads.index].cast<int>()) : 1, args, result);
  });
}

#define NORMFUSE_BODY                                                             \
  [=](const Kernels& kernels, [[maybe_unused]] int threads, ffi::PackedArgs args, \
      [[maybe_unused]] ffi::Any* result)

const std::uint32_t* seed_of(const Operand& seed) { return seed.array<std::uint32_t>(2, kDLInt); }

float* stats_of(const Operand& stats, Extent extent, const Options& options) {
  return stats.array<float>(extent.samples * stats_size(options, extent.rows), kDLFloat);
}

float* scalars_of(const Operand& scalars, Extent extent) {
  return scalars.array<float>(extent.samples * extent.rows, kDLFloat);
}

InputScale input_scale_of(const Operand& given, Extent extent, const Options& options, bool dense) {
  InputScale scale{};
  if (options.input_scale == Per::column) scale.columns = given.columns(extent, options, dense);
  if (options.input_scale == Per::element) scale.elements = given.rows(extent, options);
  if (options.input_scale == Per::scalar) scale.scalars = scalars_of(given, extent);
  return scale;
}

ffi::Function norm_forward(Declaration& given) {
  const Options options = options_of(given);
  const bool whole = options.phase == Phase::whole, rows = options.layout == Layout::rows;
  const bool scaled = options.input_scale != Per::none;
  const bool quantizes = options.quantization != Quantization::none;
  const Slot input = given.required("input"),
             residual = scaled ? given.required("residual") : given.slot("residual");
  const Slot input_scale = scaled ? given.slot("input_scale") : Slot{};
  const Slot scales = quantizes ? given.required("scales") : Slot{};
  const Slot gate = options.gate_first ? given.required("gate") : given.slot("gate");
  const Slot scale = given.slot("scale"), shift = given.slot("shift");
  const Slot input_bias = given.slot("input_bias"), weight = given.slot("weight");
  const Slot bias = given.slot("bias"), seed = given.slot("seed");
  const Slot y = options.phase == Phase::measure ? Slot{} : given.required("y");
  const Slot h = given.slot("h"), n = given.slot("n");
  const Slot stats = whole ? given.slot("stats") : given.required("stats");
  return bound(
      given, options, NORMFUSE_BODY {
        const Operand first = input.of(args);
        const Extent extent = first.extent(options);
        Forward call{};
        call.options = options, call.rows = extent.rows, call.samples = extent.samples;
        call.input = first.rows(extent, options);
        if (residual) call.residual = residual.of(args).rows(extent, options, true);
        if (gate) call.gate = gate.of(args).rows(extent, options);
        if (scale && rows) call.scale = scale.of(args).rows(extent, options);
        if (shift && rows) call.shift = shift.of(args).rows(extent, options);
        if (scale && !rows) call.sample_scale = scale.of(args).columns(extent, options);
        if (shift && !rows) call.sample_shift = shift.of(args).columns(extent, options);
        if (input_bias) call.input_bias = input_bias.of(args).columns(extent, options);
        if (weight) call.weight = weight.of(args).columns(extent, options);
        if (bias) call.bias = bias.of(args).columns(extent, options);
        if (seed) call.seed = seed_of(seed.of(args));
        if (scaled) call.input_scale = input_scale_of(input_scale.of(args), extent, options, false);
        if (quantizes) {
          call.q = y.of(args).bytes(extent, options);
          call.scales = scalars_of(scales.of(args), extent);
        } else if (y) {
          call.y = y.of(args).rows(extent, options);
        }
        if (h) call.h = h.of(args).rows(extent, options);
        if (n) call.n = n.of(args).rows(extent, options);
        if (stats) call.stats = stats_of(stats.of(args), extent, options);
        if (first.elements()) run(kernels, call, threads);
      });
}

ffi::Function norm_backward(Declaration& given) {
  const Options options = options_of(given);
  const bool rows = options.layout == Layout::rows;
  const char* forms[] = {"input", "h", "n", "y"};
  const Slot dy = given.required("dy"), dh = given.slot("dh");
  const Slot saved = given.required(forms[int(options.saved)]);
  const Slot gate = options.gate_first ? given.required("gate") : given.slot("gate");
  const Slot scale = given.slot("scale"), weight = given.slot("weight");
  const Slot bias = given.slot("bias"), seed = given.slot("seed");
  const Slot dinput = given.slot("dinput"), dresidual = given.slot("dresidual");
  const Slot dgate = given.slot("dgate"), dscale = given.slot("dscale");
  const Slot dshift = rows ? Slot{} : given.slot("dshift");
  const Slot dinput_bias = given.slot("dinput_bias"), dweight = given.slot("dweight");
  const Slot dbias = given.slot("dbias");
  const bool scaled = options.input_scale != Per::none;
  require(!scaled || options.saved != Saved::input, "an add norm", "save h, n or y");
  const Slot input_scale = scaled ? given.slot("input_scale") : Slot{};
  const Slot dinput_scale = scaled ? given.slot("dinput_scale") : Slot{};
  const Slot input = dinput_scale ? given.required("input") : given.slot("input");
  const Slot input_bias = scaled ? given.slot("input_bias") : Slot{};
  const bool plain = rows && options.saved == Saved::input && !gate && !scale;
  const bool remeasurable = plain && options.phase == Phase::whole;
  const Slot stats = remeasurable ? given.slot("stats") : given.required("stats");
  return bound(
      given, options, NORMFUSE_BODY {
        const Operand first = dy.of(args);
        const Extent extent = first.extent(options);
        const auto sum = [&](Slot slot) { return slot.of(args).columns(extent, options, true); };
        Backward call{};
        call.options = options, call.rows = extent.rows, call.samples = extent.samples;
        call.dy = first.rows(extent, options);
        call.dh = dh.of(args).rows(extent, options);
        call.saved = saved.of(args).rows(extent, options);
        call.stats = stats_of(stats.of(args), extent, options);
        call.gate = gate.of(args).rows(extent, options);
        call.weight = weight.of(args).columns(extent, options);
        call.bias = bias.of(args).columns(extent, options);
        call.seed = seed_of(seed.of(args));
        call.dinput = dinput.of(args).rows(extent, options);
        call.dresidual = dresidual.of(args).rows(extent, options);
        call.dgate = dgate.of(args).rows(extent, options);
        call.sums[kInputBiasSum] = sum(dinput_bias);
        call.sums[kWeightSum] = sum(dweight), call.sums[kBiasSum] = sum(dbias);
        if (scaled) call.input_scale = input_scale_of(input_scale.of(args), extent, options, false);
        if (dinput_scale) {
          call.dinput_scale = input_scale_of(dinput_scale.of(args), extent, options, true);
          call.sums[kInputScaleSum] = call.dinput_scale.columns;
          call.input = input.of(args).rows(extent, options);
          call.input_bias = input_bias.of(args).columns(extent, options);
        }
        if (rows) {
          call.scale = scale.of(args).rows(extent, options);
          call.dscale = dscale.of(args).rows(extent, options);
        } else {
          call.sample_scale = scale.of(args).columns(extent, options);
          call.dsample_scale = sum(dscale), call.dsample_shift = sum(dshift);
        }
        run(kernels, call, threads);
      });
}

ffi::Function norm_recoverable(Declaration& given) {
  const Options options = options_of(given);
  const Slot weight = given.slot("weight"), bias = given.slot("bias");
  const float least = given.option("least", 0.0), ratio = given.option("ratio", 1.0);
  return bound(
      given, options, NORMFUSE_BODY {
        *result = recoverable(kernels, options, weight.of(args).columns({}, options),
                              bias.of(args).columns({}, options), least, ratio);
      });
}

template <bool backward>
ffi::Function activation(Declaration& given) {
  const Options options = options_of(given);
  require(options.storage != Type::mixed, "storage", "be one type");
  require(options.function <= Function::silu, "function", "be an activation");
  const bool reads = !backward || options.function != Function::identity;
  const Slot input = reads ? given.required("input") : given.slot("input");
  const Slot bias = given.slot("bias"), seed = given.slot("seed");
  const Slot y = backward ? Slot{} : given.required("y");
  const Slot dy = backward ? given.required("dy") : Slot{};
  const Slot dinput = backward ? given.slot("dinput") : Slot{};
  const Slot dbias = backward ? given.slot("dbias") : Slot{};
  return bound(
      given, options, NORMFUSE_BODY {
        const Extent extent = (backward ? dy : input).of(args).extent(options);
        Activation call{};
        call.options = options, call.rows = extent.rows;
        call.input = input.of(args).rows(extent, options);
        call.bias = bias.of(args).columns(extent, options);
        call.seed = seed_of(seed.of(args));
        call.y = y.of(args).rows(extent, options);
        call.dy = dy.of(args).rows(extent, options);
        call.dinput = dinput.of(args).rows(extent, options);
        call.dbias = dbias.of(args).columns(extent, options, true);
        run(kernels, call, threads);
      });
}

template <bool backward>
ffi::Function glu(Declaration& given) {
  const Options options = options_of(given);
  const Slot gate = given.required("gate"), up = given.required("up");
  const Slot y = backward ? Slot{} : given.required("y");
  const Slot dy = backward ? given.required("dy") : Slot{};
  const Slot dgate = backward ? given.slot("dgate") : Slot{};
  const Slot dup = backward ? given.slot("dup") : Slot{};
  return bound(
      given, options, NORMFUSE_BODY {
        const Extent extent = gate.of(args).extent(options);
        const auto rows = [&](Slot slot) { return slot.of(args).rows(extent, options); };
        Glu call{options, extent.rows, rows(gate),  rows(up),
                 rows(y), rows(dy),    rows(dgate), rows(dup)};
        run(kernels, call, threads);
      });
}

template <bool backward>
ffi::Function clamped_glu(Declaration& given) {
  const Options options = options_of(given);
  require(options.width % 2 == 0, "width", "be even");
  ClampedGlu bare{};
  bare.options = options, bare.options.width /= 2;
  bare.interleaved = given.option("interleaved", false), bare.closed = given.option("closed", true);
  bare.limit = given.option("limit", 0.0), bare.offset = given.option("offset", 0.0);
  const Slot input = given.required("input"), half = given.required(backward ? "dy" : "y");
  const Slot dinput = backward ? given.required("dinput") : Slot{};
  return bound(
      given, options, NORMFUSE_BODY {
        const Extent extent = input.of(args).extent(options);
        const Extent halved = half.of(args).extent(bare.options);
        require(halved.rows == extent.rows, half.name, "have the input's rows");
        ClampedGlu call = bare;
        call.rows = extent.rows;
        call.input = input.of(args).rows(extent, options);
        call.dinput = dinput.of(args).rows(extent, options);
        (backward ? call.dy : call.y) = half.of(args).rows(halved, bare.options);
        run(kernels, call, threads);
      });
}

template <bool backward>
ffi::Function scaled_add(Declaration& given) {
  const Options options = options_of(given);
  require(options.layout <= Layout::groups, "layout", "be one of rows");
  const auto of_backward = [&](const char* name) { return backward ? given.slot(name) : Slot{}; };
  const Slot dinput = of_backward("dinput"), dbias = of_backward("dbias");
  const Slot dscale = of_backward("dscale"), dy = backward ? given.required("dy") : Slot{};
  const Slot input = !backward || dscale ? given.required("input") : given.slot("input");
  const Slot residual = backward ? Slot{} : given.required("residual");
  const Slot y = backward ? Slot{} : given.required("y");
  const Slot bias = given.slot("bias"), scale = given.required("scale");
  return bound(
      given, options, NORMFUSE_BODY {
        const Extent extent = (backward ? dy : input).of(args).extent(options);
        const auto rows = [&](Slot slot) { return slot.of(args).rows(extent, options); };
        ScaledAdd call{};
        call.options = options, call.rows = extent.rows, call.samples = extent.samples;
        call.input = rows(input), call.residual = rows(residual), call.y = rows(y);
        call.dy = rows(dy), call.dinput = rows(dinput);
        call.bias = bias.of(args).columns(extent, options);
        call.scale = scale.of(args).columns(extent, options);
        call.dbias = dbias.of(args).columns(extent, options, true);
        call.dscale = dscale.of(args).columns(extent, options, true);
        require(!call.bias.batch_stride && !call.dbias.batch_stride, "bias", "be one row");
        require(!call.dscale.shared, "dscale", "have a row for each sample");
        run(kernels, call, threads);
      });
}

template <bool backward>
ffi::Function rotary(Declaration& given) {
  Rotary bare{};
  const Options options = bare.options = options_of(given);
  bare.rotated = given.option<Index>("rotated", 0);
  bare.interleaved = given.option("interleaved", false);
  bare.normalizes = given.option("normalizes", false);
  require(bare.rotated % 2 == 0 && 0 <= bare.rotated && bare.rotated <= options.width, "rotated",
          "be even and within a row");
  const auto needed = [&](bool is, const char* name) { return is ? given.required(name) : Slot{}; };
  const auto taken = [&](bool is, const char* name) { return is ? given.slot(name) : Slot{}; };
  const Slot input = needed(!backward || bare.normalizes, "input");
  const Slot cos = given.required("cos"), sin = given.required("sin");
  const Slot weight = taken(bare.normalizes, "weight");
  const Slot bias = taken(bare.normalizes && options.center, "bias");
  const Slot y = needed(!backward, "y"), dy = needed(backward, "dy");
  const Slot dinput = bare.normalizes ? taken(backward, "dinput") : needed(backward, "dinput");
  const Slot dweight = taken(backward && bare.normalizes, "dweight");
  const Slot dbias = taken(backward && bare.normalizes && options.center, "dbias");
  return bound(
      given, options, NORMFUSE_BODY {
        const Operand first = (backward ? dy : input).of(args);
        const auto rows = [&](Slot slot) {
          return slot.of(args).strided(first, options.width, options.storage);
        };
        Rotary call = bare;
        first.sizes(call.sizes);
        call.input = rows(input), call.y = rows(y), call.dy = rows(dy), call.dinput = rows(dinput);
        call.cos = cos.of(args).strided(first, call.rotated, options.storage, true);
        call.sin = sin.of(args).strided(first, call.rotated, options.storage, true);
        call.weight = weight.of(args).columns({}, options);
        call.bias = bias.of(args).columns({}, options);
        call.dweight = dweight.of(args).columns({}, options, true);
        call.dbias = dbias.of(args).columns({}, options, true);
        run(kernels, call, threads);
      });
}

template <bool backward>
ffi::Function group_norm(Declaration& given) {
  const Options options = options_of(given);
  const Index groups = given.option<Index>("groups", 0);
  require(groups > 0 && options.width % groups == 0, "groups", "divide the channels");
  require(options.layout == Layout::channels || options.layout == Layout::channels_last, "layout",
          "be one of channels");
  require(options.function == Function::identity || options.function == Function::silu, "function",
          "be silu, if any");
  const auto of_backward = [&](const char* name) { return backward ? given.slot(name) : Slot{}; };
  const Slot input = given.required("input"), weight = given.slot("weight");
  const Slot bias = given.slot("bias");
  const Slot stats = backward ? given.required("stats") : given.slot("stats");
  const Slot y = backward ? Slot{} : given.required("y");
  const Slot dy = backward ? given.required("dy") : Slot{};
  const Slot dinput = of_backward("dinput"), dweight = of_backward("dweight");
  const Slot dbias = of_backward("dbias");
  return bound(
      given, options, NORMFUSE_BODY {
        const Extent extent = input.of(args).extent(options);
        const auto whole = [&](Slot slot) { return slot.of(args).contiguous(extent, options); };
        GroupNorm call{};
        call.options = options, call.groups = groups;
        call.samples = extent.samples, call.positions = extent.rows;
        call.input = whole(input), call.y = whole(y);
        call.dy = whole(dy), call.dinput = whole(dinput);
        call.weight = weight.of(args).columns(extent, options);
        call.bias = bias.of(args).columns(extent, options);
        call.dweight = dweight.of(args).columns(extent, options, true);
        call.dbias = dbias.of(args).columns(extent, options, true);
        call.stats = stats.of(args).array<float>(3 * extent.samples * groups, kDLFloat);
        run(kernels, call, threads);
      });
}

void check_labels(const CrossEntropy& call) {
  for (Index row = 0; row < call.rows; ++row) {
    const Index label = call.target[row];
    if ((label < 0 || label >= call.width) && label != call.ignore_index) {
      TVM_FFI_THROW(IndexError) << "cross_entropy: target has the label " << label
                                << ", expected one in [0, " << call.width << ") or ignore_index";
    }
  }
}

template <bool backward>
ffi::Function cross_entropy(Declaration& given) {
  const Options options = options_of(given);
  require(options.storage != Type::mixed, "storage", "be one type");
  CrossEntropy bare{};
  bare.width = options.width, bare.ignore_index = given.option<Index>("ignore_index", -100);
  bare.label_smoothing = given.option("label_smoothing", 0.0);
  bare.scale = given.option("scale", 1.0), bare.softcap = given.option("softcap", 0.0);
  const Slot input = given.required("input"), target = given.required("target");
  const Slot normalizer = backward ? given.required("normalizer") : given.slot("normalizer");
  const Slot y = backward ? Slot{} : given.required("y");
  const Slot dy = backward ? given.required("dy") : Slot{};
  const Slot dinput = backward ? given.required("dinput") : Slot{};
  return bound(
      given, options, NORMFUSE_BODY {
        const Operand first = input.of(args);
        CrossEntropy call = bare;
        first.sizes(call.sizes);
        call.rows = call.sizes[0] * call.sizes[1] * call.sizes[2];
        call.input = first.strided(first, call.width, options.storage);
        call.dinput = dinput.of(args).strided(first, call.width, options.storage);
        call.target = target.of(args).array<Index>(call.rows, kDLInt);
        call.y = y.of(args).array<float>(call.rows, kDLFloat);
        call.dy = dy.of(args).array<float>(call.rows, kDLFloat);
        call.normalizer = normalizer.of(args).array<float>(2 * call.rows, kDLFloat);
        check_labels(call);
        run(kernels, call, threads);
      });
}

// `input` is [samples, width, rows], and `y` is [samples, rows, width].
ffi::Function transposed(Declaration& given) {
  Options first = options_of(given), last = first;
  first.layout = Layout::channels, last.layout = Layout::channels_last;
  require(first.storage != Type::mixed, "storage", "be one type");
  const Slot input = given.required("input"), y = given.required("y");
  return bound(given, first, [=](const Kernels&, int threads, ffi::PackedArgs args, ffi::Any*) {
    const Extent from = input.of(args).extent(first), to = y.of(args).extent(last);
    require(from.samples == to.samples && from.rows == to.rows, "y", "have the input's sizes");
    transpose(input.of(args).contiguous(from, first), y.of(args).contiguous(to, last), from.samples,
              first.width, from.rows, threads);
  });
}

ffi::String instruction_set_names() {
  std::string names;
  for (const InstructionSet& set : instruction_sets()) names += std::string(set.name) + " ";
  return names;
}

}  // namespace

#define NORMFUSE_EXPORT(name, binder)                                                             \
  extern "C" TVM_FFI_DLL_EXPORT int __tvm_ffi_##name(void*, const TVMFFIAny* args, int32_t count, \
                                                     TVMFFIAny* result) {                         \
    TVM_FFI_SAFE_CALL_BEGIN();                                                                    \
    Declaration given({reinterpret_cast<const ffi::AnyView*>(args), count});                      \
    *reinterpret_cast<ffi::Any*>(result) = binder(given);                                         \
    TVM_FFI_SAFE_CALL_END();                                                                      \
  }

NORMFUSE_EXPORT(bind_norm_forward, norm_forward)
NORMFUSE_EXPORT(bind_norm_backward, norm_backward)
NORMFUSE_EXPORT(bind_norm_recoverable, norm_recoverable)
NORMFUSE_EXPORT(bind_activation_forward, activation<false>)
NORMFUSE_EXPORT(bind_activation_backward, activation<true>)
NORMFUSE_EXPORT(bind_glu_forward, glu<false>)
NORMFUSE_EXPORT(bind_glu_backward, glu<true>)
NORMFUSE_EXPORT(bind_clamped_glu_forward, clamped_glu<false>)
NORMFUSE_EXPORT(bind_clamped_glu_backward, clamped_glu<true>)
NORMFUSE_EXPORT(bind_scaled_add_forward, scaled_add<false>)
NORMFUSE_EXPORT(bind_scaled_add_backward, scaled_add<true>)
NORMFUSE_EXPORT(bind_rotary_forward, rotary<false>)
NORMFUSE_EXPORT(bind_rotary_backward, rotary<true>)
NORMFUSE_EXPORT(bind_group_norm_forward, group_norm<false>)
NORMFUSE_EXPORT(bind_group_norm_backward, group_norm<true>)
NORMFUSE_EXPORT(bind_cross_entropy_forward, cross_entropy<false>)
NORMFUSE_EXPORT(bind_cross_entropy_backward, cross_entropy<true>)
NORMFUSE_EXPORT(bind_transpose, transposed)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(instruction_sets, instruction_set_names);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(threaded, threaded);

}  // namespace normfuse
