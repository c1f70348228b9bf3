// The kernels that add up no row. The build compiles this file once for each instruction set.
#include "kernels/activation.h"
#include "kernels/clamped_glu.h"
#include "kernels/glu.h"
#include "kernels/layer_kernels.h"
#include "kernels/scaled_add.h"

namespace normfuse::NORMFUSE_ISA {
namespace {

template <class S, Function... f>
void activation_of(const Activation& call, Index begin, Index end, float* scratch,
                   float* partials) {
  static constexpr decltype(Kernels::activate) variants[][2] = {
      {activate<S, f, false>, activate<S, f, true>}...};
  variants[int(call.options.function)][call.dy.data != nullptr](call, begin, end, scratch,
                                                                partials);
}

template <class S, Function... f>
void glu_of(const Glu& call, Index begin, Index end) {
  const auto run = [&](auto forward, auto backward) {
    (call.dy.data ? backward : forward)(call, begin, end);
  };
  ((call.options.function == f ? run(glu_rows<S, f, false>, glu_rows<S, f, true>) : void()), ...);
}

}  // namespace

template <Type storage>
void activation(const Activation& call, Index begin, Index end, float* scratch, float* partials) {
  if constexpr (storage != Type::mixed) {  // which the binding refuses
    activation_of<Storage<storage>, Function::identity, Function::relu, Function::gelu,
                  Function::gelu_tanh, Function::silu>(call, begin, end, scratch, partials);
  }
}

template <Type storage>
void glu(const Glu& call, Index begin, Index end) {
  glu_of<Storage<storage>, Function::silu, Function::gelu, Function::gelu_tanh, Function::sigmoid>(
      call, begin, end);
}

void clamped_glu(const ClampedGlu& call, Index begin, Index end) {
  static constexpr decltype(Kernels::clamped_glu) variants[][2] = {
      {clamped_glu_rows<false, false>, clamped_glu_rows<false, true>},
      {clamped_glu_rows<true, false>, clamped_glu_rows<true, true>}};
  variants[call.interleaved][call.dy.data != nullptr](call, begin, end);
}

template <Type storage>
void scaled_add(const ScaledAdd& call, Index begin, Index end, float* scratch, float* partials) {
  using S = Storage<storage>;
  (call.dy.data ? add_scaled<S, true> : add_scaled<S, false>)(call, begin, end, scratch, partials);
}

#define NORMFUSE_INSTANTIATE(storage)                                                 \
  template void activation<storage>(const Activation&, Index, Index, float*, float*); \
  template void glu<storage>(const Glu&, Index, Index);                               \
  template void scaled_add<storage>(const ScaledAdd&, Index, Index, float*, float*);
NORMFUSE_INSTANTIATE(Type::float32)
NORMFUSE_INSTANTIATE(Type::bfloat16)
NORMFUSE_INSTANTIATE(Type::float16)
NORMFUSE_INSTANTIATE(Type::mixed)

}  // namespace normfuse::NORMFUSE_ISA
