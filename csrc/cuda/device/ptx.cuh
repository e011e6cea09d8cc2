// Every hardware instruction that the kernels use. The emulator in tests/ replaces this file.
#pragma once

#include <cuda_fp16.h>

#include <cstdint>

#include "common/numeric.h"

namespace jaxknn::gpu {

// Warp operations take all 32 lanes.
inline constexpr unsigned kAllLanes = 0xffffffffu;

template <class T>
JAXKNN_DEVICE T shuffle(T value, int lane) {
  return __shfl_sync(kAllLanes, value, lane);
}

// From a lane of this lane's group of kWidth.
template <int kWidth, class T>
JAXKNN_DEVICE T shuffle_within(T value, int lane) {
  return kWidth == 1 ? value : __shfl_sync(kAllLanes, value, lane, kWidth);
}

template <class T>
JAXKNN_DEVICE T shuffle_xor(T value, int mask) {
  return __shfl_xor_sync(kAllLanes, value, mask);
}

JAXKNN_DEVICE int warp_max(int value) { return __reduce_max_sync(kAllLanes, value); }
JAXKNN_DEVICE uint32_t warp_min(uint32_t value) { return __reduce_min_sync(kAllLanes, value); }
JAXKNN_DEVICE uint32_t warp_or(uint32_t bits) { return __reduce_or_sync(kAllLanes, bits); }
JAXKNN_DEVICE int warp_sum(int value) { return __reduce_add_sync(kAllLanes, value); }

JAXKNN_DEVICE bool warp_all(bool value) { return __all_sync(kAllLanes, value); }
JAXKNN_DEVICE bool warp_any(bool value) { return __any_sync(kAllLanes, value); }

JAXKNN_DEVICE uint32_t warp_ballot(bool value) { return __ballot_sync(kAllLanes, value); }

// Those of `lanes` whose `bit` is 0 if this lane's is, and else those whose is not.
JAXKNN_DEVICE uint32_t agreeing_lanes(uint32_t lanes, int bit) {
  uint32_t same;
  asm volatile(
      "{.reg .pred set; setp.ne.s32 set, %1, 0; vote.sync.ballot.b32 %0, set, -1;"
      " @!set not.b32 %0, %0;}"
      : "=r"(same)
      : "r"(bit));
  return lanes & same;
}

JAXKNN_DEVICE int count_bits(uint32_t bits) { return __popc(bits); }
JAXKNN_DEVICE int lowest_bit(uint32_t bits) { return __ffs(bits) - 1; }
JAXKNN_DEVICE void sync_warp() { __syncwarp(); }
JAXKNN_DEVICE void sync_block() { __syncthreads(); }
// The vote shows the assembler that all lanes agree, so that it keeps using uniform registers.
JAXKNN_DEVICE bool block_any(bool value) { return warp_any(__syncthreads_or(value)); }
JAXKNN_DEVICE int block_count(bool value) { return __syncthreads_count(value); }
// Gives the old value.
JAXKNN_DEVICE int atomic_add(int* address, int value) { return atomicAdd(address, value); }
// For a number in global memory whose additions come in a fixed order. Unlike `+=`, it waits for no
// load.
JAXKNN_DEVICE void add_later(float* address, float value) {
  asm volatile("red.global.add.f32 [%0], %1;" ::"l"(address), "f"(value) : "memory");
}

template <class T>
JAXKNN_DEVICE T* shared_memory() {
  extern __shared__ __align__(128) char memory[];
  return reinterpret_cast<T*>(memory);
}

template <int kBytes>
struct alignas(kBytes) WordsOf {
  uint32_t word[kBytes / 4];
};
using Words = WordsOf<16>;

// 8 or 16 aligned bytes that no thread of this kernel writes.
template <int kBytes = 16>
JAXKNN_DEVICE WordsOf<kBytes> load_words(const void* address) {
  if constexpr (kBytes == 8) {
    const uint2 loaded = __ldg(static_cast<const uint2*>(address));
    return {{loaded.x, loaded.y}};
  } else {
    const uint4 loaded = __ldg(static_cast<const uint4*>(address));
    return {{loaded.x, loaded.y, loaded.z, loaded.w}};
  }
}

JAXKNN_DEVICE float load_float(const float* address) { return __ldg(address); }

JAXKNN_DEVICE void prefetch(const void* address) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
}

// A number that every block reads, and none writes. L1 keeps it longest.
JAXKNN_DEVICE int load_lasting(const int* address) {
  int value;
  asm volatile("ld.global.nc.L1::evict_last.b32 %0, [%1];" : "=r"(value) : "l"(address));
  return value;
}

JAXKNN_DEVICE void store_words(void* address, const Words& words) {
  *static_cast<uint4*>(address) =
      make_uint4(words.word[0], words.word[1], words.word[2], words.word[3]);
}

JAXKNN_DEVICE void store_words(void* address, const WordsOf<8>& words) {
  *static_cast<uint2*>(address) = make_uint2(words.word[0], words.word[1]);
}

// An address in shared memory. Arithmetic on these takes half the instructions of that on pointers.
using Shared = uint32_t;

JAXKNN_DEVICE Shared shared_address(const void* pointer) {
  return static_cast<Shared>(__cvta_generic_to_shared(pointer));
}
JAXKNN_DEVICE Shared shared_start() { return shared_address(shared_memory<char>()); }

template <class T>
JAXKNN_DEVICE T& shared_at(Shared address) {
  return *static_cast<T*>(__cvta_shared_to_generic(address));
}

// A barrier in shared memory ends a phase after so many arrivals, once its copies have landed.
JAXKNN_DEVICE void make_barrier(Shared barrier, int arrivals) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

// For whole warps.
JAXKNN_DEVICE void arrive_and_wait(Shared barrier) {
  asm volatile(
      "{.reg .b64 phase; .reg .pred done;"
      " mbarrier.arrive.shared.b64 phase, [%0];"
      " again: mbarrier.test_wait.shared.b64 done, [%0], phase;"
      " @!done bra again;}" ::"r"(barrier)
      : "memory");
  __syncwarp();
}

// Starts a copy from global to shared memory.
template <int kBytes>
JAXKNN_DEVICE void copy_async(Shared to, const void* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(to), "l"(from), "n"(kBytes)
               : "memory");
}

// The same, but unless `wanted` it reads nothing and writes zeros. Only 16 bytes can bypass L1.
// Long rows whose copies are not aligned to 128 bytes come up to a third faster through it.
#define JAXKNN_COPY_OR_CLEAR(cache)                                           \
  asm volatile("{.reg .pred clear; setp.eq.u32 clear, %2, 0; cp.async." cache \
               ".shared.global [%0], [%1], %3, clear;}" ::"r"(to),            \
               "l"(from), "r"(static_cast<uint32_t>(wanted)), "n"(kBytes)     \
               : "memory")
template <int kBytes = 16, bool kThroughL1 = kBytes != 16>
JAXKNN_DEVICE void copy_or_clear(Shared to, const void* from, bool wanted) {
  if constexpr (!kThroughL1) {
    JAXKNN_COPY_OR_CLEAR("cg");
  } else {
    JAXKNN_COPY_OR_CLEAR("ca");
  }
}
#undef JAXKNN_COPY_OR_CLEAR

// For this thread's own copies.
JAXKNN_DEVICE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Four 8x8 matrices of 16-bit numbers from shared memory. Lane 8m + r names row r of matrix m.
#define JAXKNN_DEFINE_LOAD_MATRICES(name, modifier)                                             \
  JAXKNN_DEVICE Words name(Shared row) {                                                        \
    Words w;                                                                                    \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" modifier ".shared.b16 {%0, %1, %2, %3}, [%4];" \
                 : "=r"(w.word[0]), "=r"(w.word[1]), "=r"(w.word[2]), "=r"(w.word[3])           \
                 : "r"(row));                                                                   \
    return w;                                                                                   \
  }
JAXKNN_DEFINE_LOAD_MATRICES(load_matrices, "")
JAXKNN_DEFINE_LOAD_MATRICES(load_matrices_transposed, ".trans")
#undef JAXKNN_DEFINE_LOAD_MATRICES

JAXKNN_DEVICE float power_of_two(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}
JAXKNN_DEVICE float exponential(float x) { return power_of_two(x * kLog2E); }
JAXKNN_DEVICE double exponential(double x) { return exp(x); }

// Rounded on its own, and never fused with the addition that follows.
JAXKNN_DEVICE float product(float a, float b) { return __fmul_rn(a, b); }
JAXKNN_DEVICE double product(double a, double b) { return __dmul_rn(a, b); }

// Of two numbers that are both computed. The compiler would branch around one.
JAXKNN_DEVICE float select(bool condition, float a, float b) {
  float result;
  asm("{.reg .pred p; setp.ne.u32 p, %1, 0; selp.f32 %0, %2, %3, p;}"
      : "=f"(result)
      : "r"(static_cast<uint32_t>(condition)), "f"(a), "f"(b));
  return result;
}

// Every NaN that it gives has the same bits.
JAXKNN_DEVICE double max_or_nan(double a, double b) { return a != a || b != b ? NAN : fmax(a, b); }
JAXKNN_DEVICE float max_or_nan(float a, float b) {
  float result;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}

// These two take a subnormal number for 0.
JAXKNN_DEVICE float logarithm(float x) {
  float result;
  asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result * 0.6931471805599453f;
}
JAXKNN_DEVICE double logarithm(double x) { return log(x); }
JAXKNN_DEVICE float reciprocal(float x) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}
JAXKNN_DEVICE double reciprocal(double x) { return 1 / x; }

// base + index * stride, in one instruction. The compiler's own form takes up to five.
JAXKNN_DEVICE char* advance(char* base, uint32_t index, uint32_t stride) {
  char* result;
  asm("{.reg .u32 low, high;"
      " mov.b64 {low, high}, %3;"
      " mad.lo.cc.u32 low, %1, %2, low;"
      " madc.hi.u32 high, %1, %2, high;"
      " mov.b64 %0, {low, high};}"
      : "=l"(result)
      : "r"(index), "r"(stride), "l"(base));
  __builtin_assume(__isGlobal(result));
  return result;
}

// One of the two 16-bit numbers in a word; half 0 is the one at the lower address.
JAXKNN_DEVICE float unpack(BFloat16, uint32_t word, int half) {
  return __uint_as_float(half ? word & 0xffff0000u : word << 16);
}
JAXKNN_DEVICE float unpack(Float16, uint32_t word, int half) {
  return __half2float(__ushort_as_half(half ? word >> 16 : word & 0xffffu));
}

JAXKNN_DEVICE uint32_t pack(BFloat16, float low, float high) {
  uint32_t word;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
}
JAXKNN_DEVICE uint32_t pack(Float16, float low, float high) {
  uint32_t word;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
}

// Of each half of a word. They pass a NaN on.
#define JAXKNN_DEFINE_PACKED(name, T, instruction)                 \
  JAXKNN_DEVICE uint32_t name(T, uint32_t a, uint32_t b) {         \
    uint32_t word;                                                 \
    asm(instruction " %0, %1, %2;" : "=r"(word) : "r"(a), "r"(b)); \
    return word;                                                   \
  }
JAXKNN_DEFINE_PACKED(packed_min, BFloat16, "min.NaN.bf16x2")
JAXKNN_DEFINE_PACKED(packed_max, BFloat16, "max.NaN.bf16x2")
JAXKNN_DEFINE_PACKED(packed_min, Float16, "min.NaN.f16x2")
JAXKNN_DEFINE_PACKED(packed_max, Float16, "max.NaN.f16x2")
#undef JAXKNN_DEFINE_PACKED

// For each half of two words, adds `step` times the sign of a - b to its sum.
#define JAXKNN_ADD_SIGNS(type)                                                        \
  asm("{.reg .pred p, q;"                                                             \
      " setp.gt." type                                                                \
      " p|q, %3, %4; @p add.f32 %0, %0, %2; @q add.f32 %1, %1, %2;"                   \
      " setp.lt." type " p|q, %3, %4; @p sub.f32 %0, %0, %2; @q sub.f32 %1, %1, %2;}" \
      : "+f"(low), "+f"(high)                                                         \
      : "f"(step), "r"(a), "r"(b))
JAXKNN_DEVICE void add_signs(Float16, float& low, float& high, float step, uint32_t a, uint32_t b) {
  JAXKNN_ADD_SIGNS("f16x2");
}
JAXKNN_DEVICE void add_signs(BFloat16 type, float& low, float& high, float step, uint32_t a,
                             uint32_t b) {
#if __CUDA_ARCH__ >= 900
  JAXKNN_ADD_SIGNS("bf16x2");
#else
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if (unpack(type, a, half) > unpack(type, b, half)) (half ? high : low) += step;
    if (unpack(type, a, half) < unpack(type, b, half)) (half ? high : low) -= step;
  }
#endif
}
#undef JAXKNN_ADD_SIGNS

// c += a b on the tensor cores, for a 16x16 `a` and a 16x8 `b`, in the fragments of mma.m16n8k16.
#define JAXKNN_DEFINE_MMA(T, ptx_type)                                                         \
  JAXKNN_DEVICE void mma(T, float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) { \
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." ptx_type "." ptx_type                \
                 ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"        \
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                              \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));              \
  }
JAXKNN_DEFINE_MMA(BFloat16, "bf16")
JAXKNN_DEFINE_MMA(Float16, "f16")
#undef JAXKNN_DEFINE_MMA

// The same for a 16x8 `a` and an 8x8 `b` of float32, whose last 13 bits it ignores.
JAXKNN_DEVICE void mma_tf32(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  asm volatile(
      "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

}  // namespace jaxknn::gpu
