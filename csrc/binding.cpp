// The functions that Python calls. Whatever they are given, they check before a kernel touches it.
#include <tvm/ffi/function.h>

#include <algorithm>
#include <string>

#include "dispatch.h"
#include "operand.h"
#include "schedule.h"

namespace normfuse {
namespace {

Type type_named(const ffi::String& name) {
  if (name == "torch.float32") return Type::float32;
  if (name == "torch.bfloat16") return Type::bfloat16;
  if (name == "torch.float16") return Type::float16;
  require(name == "mixed", "a type", "be float32, bfloat16, float16 or mixed");
  return Type::mixed;
}

// (threads, input, residual, input_bias, weight, bias, seed, y, kept, stats)
void forward(const Kernels& kernels, const Options& options, ffi::PackedArgs args) {
  require(args.size() == 10, "forward", "get 10 arguments");
  const Operand input(args[1], "input"), bias(args[5], "bias"), y(args[7], "y");
  const Extent extent = input.extent(options);
  require(y.elements() == input.elements(), "y", "have the input's shape");
  Forward call{};
  call.options = options;
  call.rows = extent.rows, call.samples = extent.samples;
  call.input = input.rows(extent, options);
  call.residual = Operand(args[2], "residual").rows(extent, options);
  call.input_bias = Operand(args[3], "input_bias").columns(extent, options);
  call.weight = Operand(args[4], "weight").columns(extent, options);
  if (options.gate == Gate::none) {
    call.bias = bias.columns(extent, options);
  } else {
    call.shift = bias.rows(extent, options);
  }
  call.seed = Operand(args[6], "seed").array<std::uint32_t>(2, kDLInt);
  if (options.phase != Phase::measure) call.y = y.rows(extent, options);
  call.kept = Operand(args[8], "kept").rows(extent, options);
  call.stats = Operand(args[9], "stats")
                   .array<float>(extent.samples * stats_size(options, extent.rows), kDLFloat);
  if (input.elements() == 0) return;
  require(call.stats || options.phase == Phase::whole, "stats", "be a tensor");
  require(call.residual.data || options.gate == Gate::none, "the gate", "be a tensor");
  run(kernels, call, std::max(1, args[0].cast<int>()));
}

// (threads, dy, dh, kept, stats, weight, bias, seed, dinput, dresidual, dinput_bias, dweight,
// dbias)
void backward(const Kernels& kernels, const Options& options, ffi::PackedArgs args) {
  require(args.size() == 13, "backward", "get 13 arguments");
  const Operand dy(args[1], "dy"), kept(args[3], "kept"), stats(args[4], "stats");
  const Extent extent = dy.extent(options);
  require(kept.elements() == dy.elements(), "kept", "have the input's shape");
  Backward call{};
  call.options = options;
  call.rows = extent.rows, call.samples = extent.samples;
  call.dy = dy.rows(extent, options);
  call.dh = Operand(args[2], "dh").rows(extent, options);
  call.kept = kept.rows(extent, options);
  call.stats = stats.array<float>(extent.samples * stats_size(options, extent.rows), kDLFloat);
  call.weight = Operand(args[5], "weight").columns(extent, options);
  call.bias = Operand(args[6], "bias").columns(extent, options);
  call.seed = Operand(args[7], "seed").array<std::uint32_t>(2, kDLInt);
  call.dinput = Operand(args[8], "dinput").rows(extent, options);
  call.dresidual = Operand(args[9], "dresidual").rows(extent, options);
  call.sums[kInputBiasSum] = Operand(args[10], "dinput_bias").columns(extent, options, true);
  call.sums[kWeightSum] = Operand(args[11], "dweight").columns(extent, options, true);
  call.sums[kBiasSum] = Operand(args[12], "dbias").columns(extent, options, true);
  const bool gated = options.gate != Gate::none, empty = dy.elements() == 0;
  const bool remeasurable = !options.keeps_n && !gated && options.phase == Phase::whole;
  require(call.stats || remeasurable || empty, "stats", "be a tensor");
  require(call.dh.data || !gated || empty, "the gate", "be a tensor");
  run(kernels, call, std::max(1, args[0].cast<int>()));
}

// (threads, input, bias, seed, dy, output, dbias)
void activate(const Kernels& kernels, Activation call, ffi::PackedArgs args) {
  require(args.size() == 7, "activate", "get 7 arguments");
  const Operand input(args[1], "input"), output(args[5], "output");
  const Extent extent = input.extent(call.options);
  call.rows = extent.rows;
  require(output.elements() == input.elements(), "output", "have the input's shape");
  call.input = input.rows(extent, call.options);
  call.bias = Operand(args[2], "bias").columns(extent, call.options);
  call.seed = Operand(args[3], "seed").array<std::uint32_t>(2, kDLInt);
  call.dy = Operand(args[4], "dy").rows(extent, call.options);
  call.output = output.rows(extent, call.options);
  call.dbias = Operand(args[6], "dbias").columns(extent, call.options, true);
  require(call.dy.data || !call.dbias.data || call.rows == 0, "dbias", "come with dy");
  run(kernels, call, args[0].cast<int>());
}

const Kernels* kernels_for(const ffi::String& isa, const Options& options) {
  require(options.width > 0, "width", "be positive");
  const Kernels* kernels = nullptr;
  for (const InstructionSet& set : instruction_sets()) {
    if (isa == set.name) kernels = set.kernels + int(options.storage);
  }
  require(kernels, "isa", "be one that this processor supports");
  return kernels;
}

// A function of tensors alone, with the options and the instruction set bound in.
template <auto direction>
ffi::Function bind(ffi::String isa, Index width, ffi::String storage, ffi::String rounding,
                   bool center, bool keeps_n, double eps, double alpha, double weight_offset,
                   int threshold, double scale, int phase, int layout, int gate) {
  require(0 <= layout && layout <= int(Layout::channels), "layout", "be a known one");
  require(!center || gate != int(Gate::silu_first), "a gate before the norm", "go with RMSNorm");
  require(0 <= gate && gate <= int(Gate::sigmoid), "gate", "be a known one");
  require(0 <= phase && phase <= int(Phase::apply), "phase", "be a known one");
  const Options options{width,     type_named(storage), type_named(rounding), center,
                        keeps_n,   float(eps),          float(alpha),         float(weight_offset),
                        threshold, float(scale),        Phase(phase),         Layout(layout),
                        Gate(gate)};
  const Kernels* kernels = kernels_for(isa, options);
  return ffi::Function::FromPacked(
      [=](ffi::PackedArgs args, ffi::Any*) { direction(*kernels, options, args); });
}

ffi::Function bind_activate(ffi::String isa, Index width, ffi::String storage, int function,
                            int threshold, double scale) {
  Activation call{};
  call.options.width = width, call.options.storage = type_named(storage);
  call.options.threshold = threshold, call.options.scale = float(scale);
  call.function = Function(function);
  const Kernels* kernels = kernels_for(isa, call.options);
  require(kernels->activate, "storage", "be one type");
  require(0 <= function && function <= int(Function::gelu_tanh), "function", "be a known one");
  return ffi::Function::FromPacked(
      [=](ffi::PackedArgs args, ffi::Any*) { activate(*kernels, call, args); });
}

ffi::String instruction_set_names() {
  std::string names;
  for (const InstructionSet& set : instruction_sets()) names += std::string(set.name) + " ";
  return names;
}

}  // namespace

TVM_FFI_DLL_EXPORT_TYPED_FUNC(bind_forward, bind<forward>);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(bind_backward, bind<backward>);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(bind_activation, bind_activate);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(instruction_sets, instruction_set_names);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(threaded, threaded);

}  // namespace normfuse
