// Conversions between one stored element and the type that sums run in, and arithmetic in that.
#pragma once

#include "cuda/device/ptx.cuh"

namespace jaxknn::gpu {

template <class T>
JAXKNN_DEVICE RealOf<T> widen(T element) {
  if constexpr (sizeof(T) == 2) {
    return unpack(T{}, element.bits, 0);
  } else {
    return element;
  }
}

template <class T>
JAXKNN_DEVICE T narrow(RealOf<T> value) {
  if constexpr (sizeof(T) == 2) {
    return T{static_cast<uint16_t>(pack(T{}, value, 0.0f))};
  } else {
    return value;
  }
}

// For the hooks.
struct Math {
  // clang-format off
  template <class X> __device__ static X times(X a, X b) { return product(a, b); }
  template <class X> __device__ static X times_plus(X a, X b, X c) { return fma(a, b, c); }
  template <class X> __device__ static X inverse(X x) { return reciprocal(x); }
  template <class X> __device__ static X log(X x) { return logarithm(x); }
  template <class X> __device__ static X exp(X x) { return exponential(x); }
  template <class X> __device__ static X exp2(X x) { return power_of_two(x); }
  template <class X> __device__ static X tanh(X x) { return std::tanh(x); }
  template <class X> __device__ static X convert(uint32_t x) { return static_cast<X>(x); }
  // clang-format on

  // exp(x - less), in as few instructions as exp(x) where `less` is the same for many.
  __device__ static float exp(float x, float less) { return exp2(fma(x, kLog2E, -less * kLog2E)); }
  __device__ static double exp(double x, double less) { return exponential(x - less); }
};

}  // namespace jaxknn::gpu
