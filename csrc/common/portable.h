// Small pieces that compile for the host and for the device.
#pragma once

#include <cstdint>
#include <type_traits>

#ifdef __CUDACC__
#define JAXKNN_PORTABLE __host__ __device__ __forceinline__
#define JAXKNN_DEVICE __device__ __forceinline__
#else
#define JAXKNN_DEVICE inline
#define JAXKNN_PORTABLE inline
#endif

#ifdef __CUDA_ARCH__
#define JAXKNN_UNROLL _Pragma("unroll")
#elif defined(__CUDACC__)
#define JAXKNN_UNROLL
#else
#define JAXKNN_UNROLL _Pragma("GCC unroll 4")
#endif

namespace jaxknn {

template <class T>
JAXKNN_PORTABLE constexpr T ceil_div(T a, T b) {
#ifdef __CUDA_ARCH__
  return (a + b - 1) / b;
#else  // where counts up to 2^31 - 1 are divided
  return static_cast<T>((std::common_type_t<T, int64_t>{a} + b - 1) / b);
#endif
}

template <class T>
JAXKNN_PORTABLE constexpr T smaller(T a, T b) {
  return b < a ? b : a;
}

template <class T>
JAXKNN_PORTABLE constexpr T larger(T a, T b) {
  return b > a ? b : a;
}

template <class T>
JAXKNN_PORTABLE constexpr T clamp(T value, T low, T high) {
  return smaller(larger(value, low), high);
}

// The first of [low, high) from which on a condition holds, or `high`.
template <class Holds>
JAXKNN_PORTABLE int first_where(int low, int high, Holds holds) {
  while (low < high) {
    const int middle = low + (high - low) / 2;
    if (holds(middle)) {
      high = middle;
    } else {
      low = middle + 1;
    }
  }
  return low;
}

// One comparison: a negative index becomes a huge unsigned one.
JAXKNN_PORTABLE bool in_range(int index, int count) {
  return static_cast<uint32_t>(index) < static_cast<uint32_t>(count);
}

template <class To, class From>
JAXKNN_PORTABLE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  __builtin_memcpy(&to, &from, sizeof(To));
  return to;
}

inline constexpr uint32_t kGoldenRatio = 0x9e3779b9;

// MurmurHash3's finalizer, of a uint32_t or a vector of them.
template <class Word>
JAXKNN_PORTABLE Word scramble(Word x) {
  x = (x ^ x >> 16) * 0x85ebca6bu;
  x = (x ^ x >> 13) * 0xc2b2ae35u;
  return x ^ x >> 16;
}

// Keeps a value in a register. Left alone, nvcc derives it afresh inside the inner loops.
template <class T>
JAXKNN_PORTABLE T kept(T value) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(T) == 8) {
    asm volatile("" : "+l"(value));
    __builtin_assume(__isGlobal(value));
  } else {
    asm volatile("" : "+r"(value));
  }
#endif
  return value;
}

// Divides numbers in [0, 2^31) by a fixed one with a multiplication and a shift.
class Divisor {
 public:
  Divisor() = default;
  explicit Divisor(int value) : value_(value) {
    const uint64_t divisor = larger(value, 1);
    while ((uint64_t{1} << shift_) < divisor) ++shift_;
    multiplier_ = static_cast<uint32_t>(ceil_div(uint64_t{1} << (31 + shift_), divisor));
  }

  JAXKNN_PORTABLE int value() const { return value_; }
  JAXKNN_PORTABLE int quotient(int n) const {
    const uint64_t product = uint64_t{static_cast<uint32_t>(n) << 1} * multiplier_;
    return static_cast<int>(static_cast<uint32_t>(product >> 32) >> shift_);
  }

  // Leaves the quotient in `n`, and gives the remainder.
  JAXKNN_PORTABLE int divide(int& n) const {
    const int whole = n;
    n = quotient(whole);
    return whole - n * value_;
  }

 private:
  int value_ = 1;
  uint32_t multiplier_ = 1u << 31;
  int shift_ = 0;
};

}  // namespace jaxknn
