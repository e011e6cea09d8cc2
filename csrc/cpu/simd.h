// Vectors of a given width, with GCC's extensions: conversions, sums and the exponential.
#pragma once

#include <cmath>
#include <cstring>
#include <utility>

#include "common/numeric.h"

#define JAXKNN_UNROLL_ALL _Pragma("GCC unroll 16")

namespace jaxknn::cpu {

template <class T, int kCount>
struct VectorOf {
  typedef T type __attribute__((vector_size(kCount * sizeof(T))));
};
template <class T, int kCount>
using Vector = typename VectorOf<T, kCount>::type;

template <int kValue>
using Constant = std::integral_constant<int, kValue>;

template <class To>
inline To load_bytes(const void* address) {
  To value;
  std::memcpy(&value, address, sizeof value);
  return value;
}

// `kCount` elements of type T, as the type that sums run in.
template <int kCount, class T>
inline Vector<RealOf<T>, kCount> load(const T* address) {
  using Reals = Vector<RealOf<T>, kCount>;
  if constexpr (sizeof(T) > 2) {
    return load_bytes<Reals>(address);
  } else {
    using Bits = Vector<uint32_t, kCount>;
    const Bits bits = __builtin_convertvector(load_bytes<Vector<uint16_t, kCount>>(address), Bits);
    if constexpr (std::is_same_v<T, BFloat16>) {
      return (Reals)(bits << 16);
    } else {
      // XLA's threads flush subnormal floats to zero, so none may appear on the way.
      const Bits magnitude = bits & 0x7fff;
      const Bits normal = (magnitude << 13) + (112 << 23);
      const Bits subnormal = (Bits)((Reals)(normal + (1 << 23)) - 0x1p-14f);
      const Bits finite = magnitude < 0x400 ? subnormal : normal;
      return (Reals)((magnitude >= 0x7c00 ? normal | 0x7f800000 : finite) | (bits & 0x8000) << 16);
    }
  }
}

// Rounds to the nearest, ties to even.
template <int kCount, class T>
inline void store(T* address, const Vector<RealOf<T>, kCount>& values) {
  if constexpr (sizeof(T) > 2) {
    std::memcpy(address, &values, sizeof values);
  } else {
    using Bits = Vector<uint32_t, kCount>;
    const Bits bits = (Bits)values, magnitude = bits & 0x7fffffff;
    Bits result;
    if constexpr (std::is_same_v<T, BFloat16>) {
      result =
          magnitude > 0x7f800000 ? bits >> 16 | 0x40 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    } else {
      // Adding 0.5 leaves a small number's multiple of 2^-24 in the last bits, rounded.
      const Bits subnormal = (Bits)((Vector<float, kCount>)magnitude + 0.5f) - 0x3f000000;
      const Bits normal = (magnitude - (112 << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
      result = magnitude < (113 << 23) ? subnormal : normal;
      result = magnitude >= (143 << 23) ? Bits{} + 0x7c00 : result;
      result = magnitude > 0x7f800000 ? Bits{} + 0x7e00 : result;
      result |= bits >> 16 & 0x8000;
    }
    const auto halves = __builtin_convertvector(result, Vector<uint16_t, kCount>);
    std::memcpy(address, &halves, sizeof halves);
  }
}

template <class T>
inline RealOf<T> widen(const T& element) {
  return load<1>(&element)[0];
}

template <class T>
inline T narrow(RealOf<T> value) {
  T element;
  store<1>(&element, Vector<RealOf<T>, 1>{value});
  return element;
}

// The given lanes of a followed by b. Clang has only the first builtin, and GCC 11 the second.
template <size_t... kLane, class V>
inline V pick_lanes(const V& a, const V& b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, kLane...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){kLane...});
#endif
}

// Lanes 0, 2, 4, ... of a followed by b, plus lanes 1, 3, 5, ...
template <class V, size_t... kLane>
inline V add_pairs(const V& a, const V& b, std::index_sequence<kLane...>) {
  return pick_lanes<2 * kLane...>(a, b) + pick_lanes<(2 * kLane + 1)...>(a, b);
}

// Lane i of the result is the sum of vectors[i], added in the same order for every i.
template <int kCount, class V>
inline V sum_each(V (&vectors)[kCount]) {
#pragma GCC unroll 4
  for (int count = kCount / 2; count > 0; count /= 2) {
#pragma GCC unroll 8
    for (int i = 0; i < count; ++i) {
      vectors[i] =
          add_pairs(vectors[2 * i], vectors[2 * i + 1], std::make_index_sequence<kCount>());
    }
  }
  return vectors[0];
}

// The lanes of a and b in turn, from lane `kFirst` on.
template <int kFirst, class V, size_t... kLane>
inline V interleave(const V& a, const V& b, std::index_sequence<kLane...>) {
  return pick_lanes<(kFirst + kLane / 2 + kLane % 2 * sizeof...(kLane))...>(a, b);
}

template <int kCount, class V>
inline void transpose(V (&vectors)[kCount]) {
  JAXKNN_UNROLL_ALL
  for (int size = 1; size < kCount; size *= 2) {
    V mixed[kCount];
    JAXKNN_UNROLL_ALL
    for (int i = 0; i < kCount / 2; ++i) {
      const V a = vectors[i], b = vectors[i + kCount / 2];
      mixed[2 * i] = interleave<0>(a, b, std::make_index_sequence<kCount>());
      mixed[2 * i + 1] = interleave<kCount / 2>(a, b, std::make_index_sequence<kCount>());
    }
    JAXKNN_UNROLL_ALL
    for (int i = 0; i < kCount; ++i) vectors[i] = mixed[i];
  }
}

// For x up to about 88. It is exactly 1 at 0, 0 below -87, and keeps a NaN.
template <int kCount, class Real>
inline Vector<Real, kCount> exponential(Vector<Real, kCount> x) {
  using V = Vector<Real, kCount>;
  if constexpr (sizeof(Real) == 8) {
    for (int i = 0; i < kCount; ++i) x[i] = std::exp(x[i]);
    return x;
  } else {
    // x = n log 2 + r. Adding 1.5 * 2^23 rounds, and leaves n in the last bits.
    const V shifted = x * 1.44269504f + 0x1.8p23f, n = shifted - 0x1.8p23f;
    const V r = x - n * 0.693359375f + n * 2.12194440e-4f;
    V series = r * (1.0f / 5040) + 1.0f / 720;
    series = ((series * r + 1.0f / 120) * r + 1.0f / 24) * r + 1.0f / 6;
    series = ((series * r + 0.5f) * r + 1.0f) * r + 1.0f;
    const V power = (V)(((Vector<uint32_t, kCount>)shifted + 127) << 23);
    return x < -87.0f ? V{} : series * power;
  }
}

// Near 0, where the exponentials would cancel, it takes the Taylor series.
template <int kCount, class Real>
inline Vector<Real, kCount> hyperbolic_tangent(Vector<Real, kCount> x) {
  using V = Vector<Real, kCount>;
  if constexpr (sizeof(Real) == 8) {
    for (int i = 0; i < kCount; ++i) x[i] = std::tanh(x[i]);
    return x;
  } else {
    const V s = x * x, decay = exponential<kCount, Real>(x < 0 ? 2 * x : -2 * x);
    const V series = (((62.0f / 2835 * s - 17.0f / 315) * s + 2.0f / 15) * s - 1.0f / 3) * s;
    const V far = (1 - decay) / (1 + decay), signed_far = x < 0 ? -far : far;
    return s < 0.0625f ? x + x * series : signed_far;
  }
}

// The arithmetic of the hooks, on numbers and on vectors.
struct Math {
  // clang-format off
  template <class Real, class X> static X times(Real a, X b) { return a * b; }
  template <class Real, class X> static X times_plus(Real a, X b, X c) { return a * b + c; }
  template <class X> static X inverse(X x) { return 1 / x; }
  template <class Real> static Real log(Real x) { return std::log(x); }
  // clang-format on

  template <class X>
  static X tanh(X x) {
    if constexpr (std::is_floating_point_v<X>) {
      return std::tanh(x);
    } else {
      return hyperbolic_tangent<sizeof x / sizeof x[0], std::decay_t<decltype(x[0])>>(x);
    }
  }
  template <class X, class Words>
  static X convert(Words small) {
    return __builtin_convertvector((Vector<int, sizeof small / 4>)small, X);
  }

  template <class X, class Less>
  static X exp(X x, Less less) {
    return exp(x - less);
  }
  template <class X>
  static X exp(X x) {
    if constexpr (std::is_floating_point_v<X>) {
      return std::exp(x);
    } else {
      return exponential<sizeof x / sizeof x[0], std::decay_t<decltype(x[0])>>(x);
    }
  }
};

}  // namespace jaxknn::cpu
