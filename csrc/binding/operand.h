// A tensor argument, checked against what the kernels will assume of it.
#pragma once

#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/function.h>

#include "calls/call.h"

namespace normfuse {

namespace ffi = tvm::ffi;

inline void require(bool condition, const char* argument, const char* expected) {
  if (!condition)
    TVM_FFI_THROW(ValueError) << "normfuse: expected " << argument << " to " << expected;
}

// How many samples or groups a call has, and how many rows each.
struct Extent {
  Index samples, rows;
  const DLTensor* like;  // whose shape every tensor of rows must have
};

// One tensor argument, or the absence of one.
class Operand {
 public:
  explicit Operand(const char* name) : name_(name) {}
  Operand(ffi::AnyView value, const char* name) : name_(name) {
    check(value != nullptr, "be a tensor");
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

  Extent extent(const Options& options) const {
    if (options.layout == Layout::rows) return {1, elements() / options.width, tensor_};
    check(tensor_ && tensor_->ndim == 3, "have three dimensions");
    const Axes axes = axes_of(options.layout);
    return {tensor_->shape[axes.sample], tensor_->shape[axes.row], tensor_};
  }

  // One that `broadcasts` may lack leading dimensions of size 1.
  Rows rows(Extent extent, const Options& options, bool broadcasts = false) const {
    if (!tensor_) return {};
    check(options.storage == Type::mixed || options.storage == type(), "have the planned dtype");
    return rows_of(type(), extent, options, broadcasts);
  }

  // Rows of quantised values.
  Rows bytes(Extent extent, const Options& options) const {
    check(tensor_ && tensor_->dtype == DLDataType{kDLInt, 8, 1}, "be int8");
    return rows_of(Type::mixed, extent, options, false);
  }

  Columns columns(Extent extent, const Options& options, bool dense = false) const {
    if (!tensor_) return {};
    const Index width = options.width;
    const bool batched = options.layout == Layout::samples || options.layout == Layout::groups;
    const bool each = batched && tensor_->ndim > 1;
    check(tensor_->ndim == 1 + each && last(tensor_->shape) == width &&
              (!each || tensor_->shape[0] == extent.samples),
          "have one value for each column");
    const Index stride = width == 1 ? 1 : last(tensor_->strides);
    check(stride == 1 || !dense, "be contiguous");
    return {
        data(),          stride * size(), type(), false, each ? tensor_->strides[0] * size() : 0,
        batched && !each};
  }

  // The same as `rows`, for a kernel that takes the whole tensor as one run of elements.
  Rows contiguous(Extent extent, const Options& options) const {
    if (!tensor_) return {};
    check_contiguous();
    return rows(extent, options);
  }

  // Its leading dimensions, as three.
  void sizes(Index* sizes) const {
    check(tensor_ && tensor_->ndim <= 4, "have at most four dimensions");
    for (int dim = 0; dim < 3; ++dim) {
      const int own = tensor_->ndim - 4 + dim;
      sizes[dim] = own < 0 ? 1 : tensor_->shape[own];
    }
  }

  // Rows of `width` columns, with `like`'s leading dimensions or ones that broadcast to them.
  Strided strided(const Operand& like, Index width, Type storage, bool broadcasts = false) const {
    if (!tensor_) return {};
    check(storage == Type::mixed || storage == type(), "have the planned dtype");
    const int lacking = like.tensor_->ndim - tensor_->ndim;
    bool fits = last(tensor_->shape) == width && (lacking == 0 || (broadcasts && lacking > 0));
    Strided result{data(), {}, type()};
    for (int dim = 0; fits && dim < tensor_->ndim - 1; ++dim) {
      const Index count = tensor_->shape[dim];
      fits = count == like.tensor_->shape[dim + lacking] || (broadcasts && count == 1);
      if (count > 1) result.strides[dim + 4 - tensor_->ndim] = tensor_->strides[dim] * size();
    }
    check(fits, "have the input's shape");
    check(last(tensor_->strides) == 1 || width <= 1 || elements_ == 0, "have dense rows");
    return result;
  }

  // Exactly `count` contiguous values.
  template <class T>
  T* array(Index count, DLDataTypeCode code) const {
    if (!tensor_) return nullptr;
    check(tensor_->dtype.code == code && tensor_->dtype.bits == 8 * sizeof(T),
          sizeof(T) == 4 ? "have its 32-bit dtype" : "have its 64-bit dtype");
    check(elements_ == count, "have its planned size");
    check_contiguous();
    return reinterpret_cast<T*>(data());
  }

 private:
  struct Axes {
    int sample, row;
  };
  static Axes axes_of(Layout layout) {
    return layout == Layout::groups ? Axes{1, 0} : Axes{0, layout == Layout::channels ? 2 : 1};
  }

  Rows rows_of(Type type, Extent extent, const Options& options, bool broadcasts) const {
    const int lacking = extent.like->ndim - tensor_->ndim;
    bool alike = lacking == 0 || (broadcasts && lacking > 0);
    for (int dim = 0; alike && dim < extent.like->ndim; ++dim) {
      alike = extent.like->shape[dim] == (dim < lacking ? 1 : tensor_->shape[dim - lacking]);
    }
    const Index width = options.width;
    const int column = options.layout == Layout::channels ? 1 : tensor_->ndim - 1;
    check(alike && tensor_->shape[column] == width, "have the input's shape");
    if (elements_ == 0) return {};
    if (options.layout != Layout::rows) return samples(type, options);
    check(last(tensor_->strides) == 1 || width == 1, "have dense rows");
    Index stride = width, inner = 1;
    for (int dim = tensor_->ndim - 2; dim >= 0; inner *= tensor_->shape[dim--]) {
      if (tensor_->shape[dim] == 1) continue;
      if (inner == 1) stride = tensor_->strides[dim];
      check(tensor_->strides[dim] == stride * inner, "have evenly spaced rows");
    }
    return {data(), stride * size(), type, false};
  }

  Rows samples(Type type, const Options& options) const {
    check(tensor_->ndim == 3, "have three dimensions");
    const Axes axes = axes_of(options.layout);
    check(tensor_->strides[2] == 1 || tensor_->shape[2] == 1, "have a dense last dimension");
    const Index stride = tensor_->strides[options.layout == Layout::channels ? 1 : axes.row];
    return {data(), stride * size(), type, false, tensor_->strides[axes.sample] * size()};
  }

  void check_contiguous() const {
    Index inner = 1;
    for (int dim = tensor_->ndim - 1; dim >= 0 && elements_; inner *= tensor_->shape[dim--]) {
      check(tensor_->shape[dim] == 1 || tensor_->strides[dim] == inner, "be contiguous");
    }
  }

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

}  // namespace normfuse
