#pragma once

#include "cuda/device/ptx.cuh"

namespace jaxknn::gpu {

// One head's number in an array of [tokens, heads], which may be absent.
template <class T>
class Column {
 public:
  __device__ __forceinline__ Column(T* array, int head, int stride)
      : first_(reinterpret_cast<char*>(array + head)), stride_(stride) {}

  __device__ __forceinline__ Column shifted(int heads) const {
    Column result = *this;
    result.first_ = advance(first_, heads, sizeof(T));
    return result;
  }

  __device__ __forceinline__ T& operator[](int token) const {
    return *reinterpret_cast<T*>(advance(first_, token, stride_));
  }

 private:
  char* first_;
  int stride_;
};

}  // namespace jaxknn::gpu
