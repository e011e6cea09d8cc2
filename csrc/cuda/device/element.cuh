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

// A word of two 16-bit ones.
template <class T>
inline constexpr uint32_t kOnes = std::is_same_v<T, Float16> ? 0x3c003c00 : 0x3f803f80;

// For the hooks.
struct Math {
  // clang-format off
  template <class X> __device__ static X times(X a, X b) { return product(a, b); }
  template <class X> __device__ static X times_plus(X a, X b, X c) { return fma(a, b, c); }
  template <class X> __device__ static X inverse(X x) { return reciprocal(x); }
  template <class X> __device__ static X log(X x) { return logarithm(x); }
  template <class X> __device__ static X exp(X x) { return exponential(x); }
  template <class X> __device__ static X exp2(X x) { return power_of_two(x); }
  template <class X> __device__ static X convert(uint32_t x) { return static_cast<X>(x); }
  // clang-format on

  // exp(x - less), in as few instructions as exp(x) where `less` is the same for many.
  __device__ static float exp(float x, float less) { return exp2(fma(x, kLog2E, -less * kLog2E)); }
  __device__ static double exp(double x, double less) { return exponential(x - less); }

  __device__ static float tanh(float x) {
    // A minimax polynomial, within 1e-7 of the result up to 0.6.
    const float z = times(x, x);
    const float rest =
        fma(fma(fma(0.0156404767f, z, -0.0522311032f), z, 0.1331352f), z, -0.333326221f);
    const float large = fma(-2.0f, inverse(exp2(times(fabs(x), 2 * kLog2E)) + 1), 1.0f);
    return select(fabs(x) <= 0.6f, fma(times(x, z), rest, x), copysignf(large, x));
  }
  __device__ static double tanh(double x) { return std::tanh(x); }
};

}  // namespace jaxknn::gpu
