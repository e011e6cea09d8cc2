#pragma once

#include "cuda/device/ptx.cuh"

namespace jaxknn::gpu {

// Adjacent numbers that move in as few instructions as possible.
template <class T, int kCount>
struct alignas(smaller<int>(kCount * sizeof(T), 16)) Adjacent {
  T at[kCount];

  JAXKNN_DEVICE static Adjacent from(const T* first) {
    return *reinterpret_cast<const Adjacent*>(first);
  }

  // To global memory. Without `kept`, the compiler stores each element on its own.
  JAXKNN_DEVICE void store(T* first) const {
    static_assert(sizeof at % 16 == 0);
#pragma unroll
    for (int i = 0; i < kCount; i += 16 / sizeof(T)) {
      Words words;
      __builtin_memcpy(&words, at + i, 16);
      store_words(kept(first) + i, words);
    }
  }
};

}  // namespace jaxknn::gpu
