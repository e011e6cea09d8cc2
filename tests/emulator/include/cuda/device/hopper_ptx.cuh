// Stands in for csrc/cuda/device/hopper_ptx.cuh. hopper.cc has the longer parts.
#pragma once

#include "cuda/device/ptx.cuh"
#include "cuda/device/tensor_map.h"

namespace jaxknn::gpu {

template <int>
void give_up_registers() {}
template <int>
void claim_registers() {}
inline void publish_shared() {}
inline void prefetch_box(const TensorMap&, const int (&)[kMapAxes]) {}
inline void begin_products() { sync_warp(); }
inline void end_products() {}
inline void pin(float&) {}
inline void pin(uint32_t&) {}
inline uint64_t join(uint32_t low, uint32_t high) { return uint64_t{high} << 32 | low; }
inline int add_and_clamp(int a, int b, int most) { return clamp(a + b, 0, most); }
inline float quick_tanh(float x) {
  return bit_cast<float>(bit_cast<uint32_t>(std::tanh(x)) & ~127u);
}

void arrive(Shared barrier);
void expect_own_copies(Shared barrier);
void wait_for_phase(Shared barrier, uint32_t parity);
void copy_box(Shared to, const TensorMap& map, const int (&at)[kMapAxes], int bytes,
              Shared barrier);

inline uint32_t spread_signs(uint32_t low, uint32_t high, int byte) {
  const int bit = 8 * byte + 7;
  return (low >> bit & 1) * 0xffffu | (high >> bit & 1) * 0xffff0000u;
}

struct PendingProduct {
  bool is_float16, adds;
  float* c;
  int columns;
  const uint32_t* a_words;  // or null
  uint64_t a, b;
};
void start_product(const PendingProduct& product);
void wait_for_products();

template <class T, int kRuns>
void wgmma(T, float (&c)[kRuns][4], const uint32_t (&a)[4], uint64_t b) {
  start_product({std::is_same_v<T, Float16>, true, c[0], 8 * kRuns, a, 0, b});
}

template <bool kAdds, class T, int kRuns>
void wgmma(T, float (&c)[kRuns][4], uint64_t a, uint64_t b) {
  start_product({std::is_same_v<T, Float16>, kAdds, c[0], 8 * kRuns, nullptr, a, b});
}

}  // namespace jaxknn::gpu
