// Conversions between one stored element and the type that sums run in.
#pragma once

#include "cuda/device/ptx.cuh"

namespace jaxknn::gpu {

template <class T>
__device__ __forceinline__ RealOf<T> widen(T element) {
  if constexpr (sizeof(T) == 2) {
    return unpack(T{}, element.bits, 0);
  } else {
    return element;
  }
}

template <class T>
__device__ __forceinline__ T narrow(RealOf<T> value) {
  if constexpr (sizeof(T) == 2) {
    return T{static_cast<uint16_t>(pack(T{}, value, 0.0f))};
  } else {
    return value;
  }
}

}  // namespace jaxknn::gpu
