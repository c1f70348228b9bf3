// The functions that Python calls. Whatever they are given, they check before a kernel touches it.
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/function.h>

#include <string>

#include "dispatch.h"
#include "schedule.h"

namespace normfuse {
namespace {

namespace ffi = tvm::ffi;

void require(bool condition, const char* argument, const char* expected) {
  if (!condition)
    TVM_FFI_THROW(ValueError) << "normfuse: expected " << argument << " to " << expected;
}

Type type_named(const ffi::String& name) {
  if (name == "torch.float32") return Type::float32;
  if (name == "torch.bfloat16") return Type::bfloat16;
  if (name == "torch.float16") return Type::float16;
  require(name == "mixed", "a type", "be float32, bfloat16, float16 or mixed");
  return Type::mixed;
}

// One tensor argument, which may be None.
class Operand {
 public:
  Operand(ffi::AnyView value, const char* name) : name_(name) {
    if (value == nullptr) return;
    tensor_ = value.cast<DLTensor*>();
    check(tensor_->device.device_type == kDLCPU, "be on the CPU");
    check(tensor_->ndim > 0 && tensor_->strides, "have dimensions and strides");
    for (int dim = 0; dim < tensor_->ndim; ++dim) elements_ *= tensor_->shape[dim];
    check(tensor_->data || elements_ == 0, "have storage");
  }

  Index elements() const {
    check(tensor_, "be a tensor");
    return elements_;
  }

  Rows rows(Index count, const Options& options) const {
    if (!tensor_) return {};
    const Index width = options.width;
    check(last(tensor_->shape) == width && elements_ == count * width, "have the input's shape");
    check(options.storage == Type::mixed || options.storage == type(), "have the planned dtype");
    if (count == 0) return {};
    check(last(tensor_->strides) == 1 || width == 1, "have dense rows");
    Index pitch = width, inner = 1;
    for (int dim = tensor_->ndim - 2; dim >= 0; inner *= tensor_->shape[dim--]) {
      if (tensor_->shape[dim] == 1) continue;
      if (inner == 1) pitch = tensor_->strides[dim];
      check(tensor_->strides[dim] == pitch * inner, "have evenly spaced rows");
    }
    return {data(), pitch * size(), type(), false};
  }

  Columns columns(Index width, bool dense = false) const {
    if (!tensor_) return {};
    check(tensor_->ndim == 1 && elements_ == width, "have one value for each column");
    const Index stride = width == 1 ? 1 : last(tensor_->strides);
    check(stride == 1 || !dense, "be contiguous");
    return {data(), stride * size(), type(), false};
  }

  // Exactly `count` contiguous 32-bit values.
  template <class T>
  T* array(Index count, DLDataTypeCode code) const {
    if (!tensor_) return nullptr;
    check(tensor_->dtype.code == code && tensor_->dtype.bits == 32, "have its 32-bit dtype");
    check(elements_ == count, "have its planned size");
    Index inner = 1;
    for (int dim = tensor_->ndim - 1; dim >= 0 && count; inner *= tensor_->shape[dim--]) {
      check(tensor_->shape[dim] == 1 || tensor_->strides[dim] == inner, "be contiguous");
    }
    return reinterpret_cast<T*>(data());
  }

 private:
  void check(bool condition, const char* expected) const { require(condition, name_, expected); }
  Index last(const int64_t* values) const { return values[tensor_->ndim - 1]; }
  Index size() const { return tensor_->dtype.bits / 8; }
  char* data() const { return static_cast<char*>(tensor_->data) + tensor_->byte_offset; }

  Type type() const {
    const DLDataType dtype = tensor_->dtype;
    if (dtype == DLDataType{kDLFloat, 32, 1}) return Type::float32;
    if (dtype == DLDataType{kDLBfloat, 16, 1}) return Type::bfloat16;
    check(dtype == DLDataType{kDLFloat, 16, 1}, "be float32, bfloat16 or float16");
    return Type::float16;
  }

  const char* name_;
  const DLTensor* tensor_ = nullptr;
  Index elements_ = 1;
};

Index stats_size(const Options& options, Index rows) {
  if (options.phase != Phase::whole) return kPlanes * rows;
  return (options.center && !options.keeps_n ? 3 : 1) * rows;
}

// (threads, input, residual, input_bias, weight, bias, seed, y, kept, stats)
void forward(const Kernels& kernels, const Options& options, ffi::PackedArgs args) {
  require(args.size() == 10, "forward", "get 10 arguments");
  const Operand input(args[1], "input"), y(args[7], "y");
  const Index width = options.width, rows = input.elements() / width;
  require(y.elements() == input.elements(), "y", "have the input's shape");
  Forward call{};
  call.options = options;
  call.rows = rows;
  call.input = input.rows(rows, options);
  call.residual = Operand(args[2], "residual").rows(rows, options);
  call.input_bias = Operand(args[3], "input_bias").columns(width);
  call.weight = Operand(args[4], "weight").columns(width);
  call.bias = Operand(args[5], "bias").columns(width);
  call.seed = Operand(args[6], "seed").array<std::uint32_t>(2, kDLInt);
  if (options.phase != Phase::measure) call.y = y.rows(rows, options);
  call.kept = Operand(args[8], "kept").rows(rows, options);
  call.stats = Operand(args[9], "stats").array<float>(stats_size(options, rows), kDLFloat);
  require(call.stats || options.phase == Phase::whole || rows == 0, "stats", "be a tensor");
  run(kernels, call, args[0].cast<int>());
}

// (threads, dy, dh, kept, stats, weight, seed, dinput, dresidual, dinput_bias, dweight, dbias)
void backward(const Kernels& kernels, const Options& options, ffi::PackedArgs args) {
  require(args.size() == 12, "backward", "get 12 arguments");
  const Operand dy(args[1], "dy"), kept(args[3], "kept"), stats(args[4], "stats");
  const Index width = options.width, rows = dy.elements() / width;
  require(kept.elements() == dy.elements(), "kept", "have the input's shape");
  Backward call{};
  call.options = options;
  call.rows = rows;
  call.dy = dy.rows(rows, options);
  call.dh = Operand(args[2], "dh").rows(rows, options);
  call.kept = kept.rows(rows, options);
  call.stats = stats.array<float>(stats_size(options, rows), kDLFloat);
  call.weight = Operand(args[5], "weight").columns(width);
  call.seed = Operand(args[6], "seed").array<std::uint32_t>(2, kDLInt);
  call.dinput = Operand(args[7], "dinput").rows(rows, options);
  call.dresidual = Operand(args[8], "dresidual").rows(rows, options);
  call.sums[kInputBiasSum] = Operand(args[9], "dinput_bias").columns(width, true);
  call.sums[kWeightSum] = Operand(args[10], "dweight").columns(width, true);
  call.sums[kBiasSum] = Operand(args[11], "dbias").columns(width, true);
  const bool remeasurable = !options.keeps_n && options.phase == Phase::whole;
  require(call.stats || remeasurable || rows == 0, "stats", "be a tensor");
  run(kernels, call, args[0].cast<int>());
}

// (threads, input, bias, seed, dy, output, dbias)
void activate(const Kernels& kernels, Activation call, ffi::PackedArgs args) {
  require(args.size() == 7, "activate", "get 7 arguments");
  const Operand input(args[1], "input"), output(args[5], "output");
  const Index width = call.options.width, rows = call.rows = input.elements() / width;
  require(output.elements() == input.elements(), "output", "have the input's shape");
  call.input = input.rows(rows, call.options);
  call.bias = Operand(args[2], "bias").columns(width);
  call.seed = Operand(args[3], "seed").array<std::uint32_t>(2, kDLInt);
  call.dy = Operand(args[4], "dy").rows(rows, call.options);
  call.output = output.rows(rows, call.options);
  call.dbias = Operand(args[6], "dbias").columns(width, true);
  require(call.dy.data || !call.dbias.data || rows == 0, "dbias", "come with dy");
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
                   int threshold, double scale, int phase) {
  require(0 <= phase && phase <= int(Phase::apply), "phase", "be a known one");
  const Options options{width,     type_named(storage), type_named(rounding), center,
                        keeps_n,   float(eps),          float(alpha),         float(weight_offset),
                        threshold, float(scale),        Phase(phase)};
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
