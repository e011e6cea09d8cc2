// The instructions that only sm_90a has. The emulator in tests/ replaces this file.
#pragma once

#include "cuda/device/ptx.cuh"
#include "cuda/device/tensor_map.h"

namespace jaxknn::gpu {

// For a whole warpgroup. What one gives up, others can claim.
template <int kCount>
JAXKNN_DEVICE void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}
template <int kCount>
JAXKNN_DEVICE void claim_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

// Every lane arrives. One for the warp is no faster, and racecheck could not follow it.
JAXKNN_DEVICE void arrive(Shared barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// Makes the phase wait for this thread's `copy_async` calls too.
JAXKNN_DEVICE void expect_own_copies(Shared barrier) {
  asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

// Waits until the barrier is not in a phase of this parity.
JAXKNN_DEVICE void wait_for_phase(Shared barrier, uint32_t parity) {
  asm volatile(
      "{.reg .pred done;"
      " again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
      " @!done bra again;}" ::"r"(barrier),
      "r"(parity)
      : "memory");
}

// Shows TMA and the tensor cores what this thread has written to shared memory, or waited for.
JAXKNN_DEVICE void publish_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// For a whole warp. Starts to copy a map's box of so many bytes, and makes the phase wait for it.
// What lies outside the array comes as zeros.
JAXKNN_DEVICE void copy_box(Shared to, const TensorMap& map, const int (&at)[kMapAxes], int bytes,
                            Shared barrier) {
  asm volatile(
      "{.reg .pred leads; elect.sync _|leads, 0xffffffff;"
      " @leads mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [%7], %8;"
      " @leads cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4, %5, %6}], [%7];}" ::"r"(to),
      "l"(&map), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]), "r"(barrier),
      "r"(bytes)
      : "memory");
}

// The same, only into L2.
JAXKNN_DEVICE void prefetch_box(const TensorMap& map, const int (&at)[kMapAxes]) {
  asm volatile(
      "{.reg .pred leads; elect.sync _|leads, 0xffffffff;"
      " @leads cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {%1, %2, %3, %4, %5}];}" ::"l"(&map),
      "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]));
}

// clamp(a + b, 0, most), in one instruction.
JAXKNN_DEVICE int add_and_clamp(int a, int b, int most) { return __viaddmin_s32_relu(a, b, most); }

// Fills each half with the top bit of that byte in one of two words.
JAXKNN_DEVICE uint32_t spread_signs(uint32_t low, uint32_t high, int byte) {
  uint32_t both;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(both) : "r"(low), "r"(high), "r"(0xcc88 + 0x1111 * byte));
  return both;
}

// Within 1.2e-5 of the result on this architecture, for every float. PTX promises only 5e-4.
JAXKNN_DEVICE float quick_tanh(float x) {
  float result;
  asm("tanh.approx.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

// A warpgroup's matrix products run in the background, in batches.
JAXKNN_DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
JAXKNN_DEVICE void end_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
JAXKNN_DEVICE void wait_for_products() {
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
}

// The compiler's own form would do the arithmetic around it in 64 bits.
JAXKNN_DEVICE uint64_t join(uint32_t low, uint32_t high) {
  uint64_t both;
  asm("mov.b64 %0, {%1, %2};" : "=l"(both) : "r"(low), "r"(high));
  return both;
}

// Keeps the compiler from moving a register's uses across the instructions above.
JAXKNN_DEVICE void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
JAXKNN_DEVICE void pin(uint32_t& value) { asm volatile("" : "+r"(value)::"memory"); }

#define JAXKNN_8(i) "+f"(c[i][0]), "+f"(c[i][1]), "+f"(c[i][2]), "+f"(c[i][3])
#define JAXKNN_16(i) JAXKNN_8(i), JAXKNN_8(i + 1)
#define JAXKNN_SUMS_32 JAXKNN_16(0), JAXKNN_16(2)
#define JAXKNN_SUMS_64 JAXKNN_SUMS_32, JAXKNN_16(4), JAXKNN_16(6)
#define JAXKNN_SUMS_72 JAXKNN_SUMS_64, JAXKNN_8(8)
#define JAXKNN_SUMS_80 JAXKNN_SUMS_64, JAXKNN_16(8)
#define JAXKNN_SUMS_96 JAXKNN_SUMS_80, JAXKNN_16(10)
#define JAXKNN_SUMS_112 JAXKNN_SUMS_96, JAXKNN_16(12)
#define JAXKNN_SUMS_128 JAXKNN_SUMS_112, JAXKNN_16(14)
#define JAXKNN_NAMES_32 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define JAXKNN_NAMES_64 \
  JAXKNN_NAMES_32 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define JAXKNN_NAMES_72 JAXKNN_NAMES_64 ",%32,%33,%34,%35"
#define JAXKNN_NAMES_80 JAXKNN_NAMES_72 ",%36,%37,%38,%39"
#define JAXKNN_NAMES_96 JAXKNN_NAMES_80 ",%40,%41,%42,%43,%44,%45,%46,%47"
#define JAXKNN_NAMES_112 JAXKNN_NAMES_96 ",%48,%49,%50,%51,%52,%53,%54,%55"
#define JAXKNN_NAMES_128 JAXKNN_NAMES_112 ",%56,%57,%58,%59,%60,%61,%62,%63"

// A warp has 16 rows of `c`, which has N columns, as in `mma`. A descriptor names a matrix in
// shared memory. The first form adds a b for a 64x16 `a` in registers and 16 rows of `b`. The
// second gives, or with kAdds adds, the products of 16 columns of each row of `a` with those of
// each row of `b`.
#define JAXKNN_DEFINE_WGMMA(T, type, N, i0, i1, i2, i3, i4)                               \
  JAXKNN_DEVICE void wgmma(T, float (&c)[N / 8][4], const uint32_t (&a)[4], uint64_t b) { \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." type "." type          \
                 " {" JAXKNN_NAMES_##N "}, {%" #i0 ",%" #i1 ",%" #i2 ",%" #i3 "}, %" #i4  \
                                       ", 1, 1, 1, 1;"                                    \
                 : JAXKNN_SUMS_##N                                                        \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));                   \
  }                                                                                       \
  template <bool kAdds>                                                                   \
  JAXKNN_DEVICE void wgmma(T, float (&c)[N / 8][4], uint64_t a, uint64_t b) {             \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." type "." type          \
                 " {" JAXKNN_NAMES_##N "}, %" #i0 ", %" #i1 ", %" #i2 ", 1, 1, 0, 0;"     \
                 : JAXKNN_SUMS_##N                                                        \
                 : "l"(a), "l"(b), "n"(int{kAdds}));                                      \
  }
// The width, and the numbers of the operands that follow the sums.
#define JAXKNN_DEFINE_WIDTH(...)                     \
  JAXKNN_DEFINE_WGMMA(BFloat16, "bf16", __VA_ARGS__) \
  JAXKNN_DEFINE_WGMMA(Float16, "f16", __VA_ARGS__)
JAXKNN_DEFINE_WIDTH(32, 16, 17, 18, 19, 20)
JAXKNN_DEFINE_WIDTH(64, 32, 33, 34, 35, 36)
JAXKNN_DEFINE_WIDTH(72, 36, 37, 38, 39, 40)
JAXKNN_DEFINE_WIDTH(80, 40, 41, 42, 43, 44)
JAXKNN_DEFINE_WIDTH(96, 48, 49, 50, 51, 52)
JAXKNN_DEFINE_WIDTH(112, 56, 57, 58, 59, 60)
JAXKNN_DEFINE_WIDTH(128, 64, 65, 66, 67, 68)

}  // namespace jaxknn::gpu
