// Stands in for csrc/cuda/device/ptx.cuh, with what each instruction is documented to do.
#pragma once

#include <algorithm>
#include <numeric>
#include <vector>

#include "cpu/simd.h"
#include "fibers.h"

namespace jaxknn::gpu {

using emulator::from_all_lanes;
using std::fabs;
using std::fma;
using std::fmax;
using std::fmin;
using std::sqrt;

template <class T>
T shuffle(T value, int lane) {
  T result;
  std::memcpy(&result, emulator::exchange("shuffle", &value, sizeof(T))[lane % 32].data(),
              sizeof(T));
  return result;
}

template <int kWidth, class T>
T shuffle_within(T value, int lane) {
  return shuffle(value, threadIdx.x / kWidth * kWidth + lane % kWidth);
}

template <class T>
T shuffle_xor(T value, int mask) {
  return shuffle(value, threadIdx.x % 32 ^ mask);
}

inline int warp_max(int value) {
  const auto values = from_all_lanes("max", value);
  return *std::max_element(values.begin(), values.end());
}

inline uint32_t warp_min(uint32_t value) {
  const auto values = from_all_lanes("min", value);
  return *std::min_element(values.begin(), values.end());
}

inline uint32_t warp_ballot(bool value) {
  const auto values = from_all_lanes("ballot", uint32_t{value} << threadIdx.x % 32);
  return std::accumulate(values.begin(), values.end(), 0u);
}

inline uint32_t warp_or(uint32_t bits) {
  const auto values = from_all_lanes("or", bits);
  return std::accumulate(values.begin(), values.end(), 0u, std::bit_or<uint32_t>());
}

inline int warp_sum(int value) {
  const auto values = from_all_lanes("sum", value);
  return std::accumulate(values.begin(), values.end(), 0u);  // it may wrap
}

inline bool warp_all(bool value) { return warp_sum(value) == 32; }
inline bool warp_any(bool value) { return warp_sum(value) > 0; }

inline uint32_t agreeing_lanes(uint32_t lanes, int bit) {
  const uint32_t set = warp_ballot(bit != 0);
  return lanes & (bit != 0 ? set : ~set);
}

inline int count_bits(uint32_t bits) { return __builtin_popcount(bits); }
inline int lowest_bit(uint32_t bits) { return __builtin_ctz(bits); }
inline void sync_warp() { emulator::exchange("sync", "", 0); }
inline void sync_block() { emulator::block_barrier(); }
inline int block_count(bool value) {
  static int count;
  count = 0;
  sync_block();
  count += value;
  sync_block();
  const int found = count;
  sync_block();
  return found;
}
inline bool block_any(bool value) { return block_count(value) > 0; }
inline int atomic_add(int* address, int value) { return (*address += value) - value; }
inline void add_later(float* address, float value) { *address += value; }
inline float select(bool condition, float a, float b) { return condition ? a : b; }
inline float load_float(const float* address) { return *address; }

template <class T>
T* shared_memory() {
  return reinterpret_cast<T*>(emulator::shared_memory());
}

template <int kBytes>
struct alignas(kBytes) WordsOf {
  uint32_t word[kBytes / 4];
};
using Words = WordsOf<16>;

template <int kBytes = 16>
WordsOf<kBytes>& words_at(const void* address) {
  if (reinterpret_cast<uintptr_t>(address) % kBytes != 0) emulator::fail("a misaligned access");
  return *static_cast<WordsOf<kBytes>*>(const_cast<void*>(address));
}

template <int kBytes = 16>
WordsOf<kBytes> load_words(const void* address) {
  return words_at<kBytes>(address);
}

template <int kBytes>
void store_words(void* address, const WordsOf<kBytes>& words) {
  words_at<kBytes>(address) = words;
}

inline int load_lasting(const int* address) { return *address; }

using Shared = uint32_t;

// In hopper.cc.
void make_barrier(Shared barrier, int arrivals);
void arrive_and_wait(Shared barrier);

// Not 0, as on a device.
inline Shared shared_start() { return 1024; }

template <class T>
T& shared_at(Shared address) {
  if (address % alignof(T) != 0) emulator::fail("a misaligned access");
  return *reinterpret_cast<T*>(emulator::shared_memory() +
                               static_cast<int>(address - shared_start()));
}

inline Shared shared_address(const void* pointer) {
  return shared_start() + (static_cast<const char*>(pointer) - emulator::shared_memory());
}

// A copy lands only when its thread waits, so that a missing wait shows.
struct PendingCopy {
  void* to;
  Words data;
  int bytes;
};
inline std::vector<PendingCopy> pending_copies[1024];

template <int kBytes>
void copy_async(Shared to, const void* from) {
  if ((to | reinterpret_cast<uintptr_t>(from)) % kBytes != 0) emulator::fail("a misaligned copy");
  PendingCopy& copy =
      pending_copies[threadIdx.x].emplace_back(PendingCopy{&shared_at<char>(to), {}, kBytes});
  std::memcpy(&copy.data, from, kBytes);
}

template <int kBytes = 16, bool kThroughL1 = false>
void copy_or_clear(Shared to, const void* from, bool wanted) {
  static const Words zeros = {};
  copy_async<kBytes>(to, wanted ? from : &zeros);
}

inline void wait_for_copies() {
  for (const PendingCopy& copy : pending_copies[threadIdx.x])
    std::memcpy(copy.to, &copy.data, copy.bytes);
  pending_copies[threadIdx.x].clear();
}

inline Words load_matrices(Shared row) {
  const auto rows = from_all_lanes("ldmatrix", shared_at<Words>(row));
  const int lane = threadIdx.x % 32;
  Words result;
  for (int m = 0; m < 4; ++m) result.word[m] = rows[8 * m + lane / 4].word[lane % 4];
  return result;
}

inline Words load_matrices_transposed(Shared row) {
  const auto rows = from_all_lanes("ldmatrix.trans", shared_at<Words>(row));
  const int lane = threadIdx.x % 32, column = lane / 4;
  const auto element = [&](int at) {
    return rows[at].word[column / 2] >> 16 * (column % 2) & 0xffff;
  };
  Words result;
  for (int m = 0; m < 4; ++m) {
    result.word[m] = element(8 * m + lane % 4 * 2) | element(8 * m + lane % 4 * 2 + 1) << 16;
  }
  return result;
}

inline char* advance(char* base, uint32_t index, uint32_t stride) {
  return base + uint64_t{index} * stride;
}

inline float power_of_two(float x) { return std::exp2(x); }

template <class Real>
Real exponential(Real x) {
  return std::exp(x);
}

template <class Real>
Real product(Real a, Real b) {
  return a * b;
}

template <class Real>
Real max_or_nan(Real a, Real b) {
  return a != a || b != b ? NAN : std::fmax(a, b);
}

inline void prefetch(const void*) {}

template <class Real>
Real logarithm(Real x) {
  return std::log(x);
}

template <class Real>
Real reciprocal(Real x) {
  return 1 / x;
}

template <class T>
float unpack(T, uint32_t word, int half) {
  return cpu::widen(T{static_cast<uint16_t>(word >> 16 * half)});
}

template <class T>
uint32_t pack(T, float low, float high) {
  return cpu::narrow<T>(low).bits | uint32_t{cpu::narrow<T>(high).bits} << 16;
}

template <class T, class Prefers>
uint32_t choose_halves(uint32_t a, uint32_t b, Prefers prefers) {
  uint32_t word = 0;
  for (int half = 0; half < 2; ++half) {
    const float x = unpack(T{}, a, half), y = unpack(T{}, b, half);
    word |= (x != x || prefers(x, y) ? a : b) & 0xffffu << 16 * half;
  }
  return word;
}

template <class T>
uint32_t packed_min(T, uint32_t a, uint32_t b) {
  return choose_halves<T>(a, b, std::less<float>());
}

template <class T>
uint32_t packed_max(T, uint32_t a, uint32_t b) {
  return choose_halves<T>(a, b, std::greater<float>());
}

template <class T>
void add_signs(T, float& low, float& high, float step, uint32_t a, uint32_t b) {
  for (int half = 0; half < 2; ++half) {
    const float x = unpack(T{}, a, half), y = unpack(T{}, b, half);
    (half ? high : low) += x > y ? step : x < y ? -step : 0;
  }
}

// Each register holds kEach numbers, which `widen(word, i)` gives.
template <int kEach, class Widen>
void multiply(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1, Widen widen) {
  struct Fragments {
    float a[4][kEach], b[2][kEach];
  } own;
  for (int i = 0; i < kEach; ++i) {
    for (int r = 0; r < 4; ++r) own.a[r][i] = widen(a[r], i);
    own.b[0][i] = widen(b0, i), own.b[1][i] = widen(b1, i);
  }
  const emulator::Exchange& lanes = emulator::exchange("mma", &own, sizeof own);
  const int lane = threadIdx.x % 32;
  for (int i = 0; i < 4; ++i) {
    const int row = lane / 4, lower = i / 2, column = lane % 4 * 2 + i % 2;
    double sum = c[i];
    for (int t = 0; t < 4; ++t) {
      const auto* left = reinterpret_cast<const Fragments*>(lanes[4 * row + t].data());
      const auto* right = reinterpret_cast<const Fragments*>(lanes[4 * column + t].data());
      for (int k = 0; k < 2 * kEach; ++k) {
        sum += double{left->a[k / kEach * 2 + lower][k % kEach]} * right->b[k / kEach][k % kEach];
      }
    }
    c[i] = static_cast<float>(sum);
  }
}

template <class T>
void mma(T, float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  multiply<2>(c, a, b0, b1, [](uint32_t word, int half) { return unpack(T{}, word, half); });
}

inline void mma_tf32(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  multiply<1>(c, a, b0, b1, [](uint32_t word, int) { return bit_cast<float>(word & 0xffffe000u); });
}

}  // namespace jaxknn::gpu
