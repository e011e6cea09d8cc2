#pragma once

#include "cuda/device/ptx.cuh"

namespace jaxknn::gpu {

// One head's number in an array of [tokens, heads], which may be absent.
template <class T>
class Column {
 public:
  JAXKNN_DEVICE Column(T* array, int head, int stride)
      : first_(reinterpret_cast<char*>(array + head)), stride_(stride) {}

  JAXKNN_DEVICE Column shifted(int heads) const {
    Column result = *this;
    result.first_ = advance(first_, heads, sizeof(T));
    return result;
  }

  // For an inner loop over the tokens from this one on.
  JAXKNN_DEVICE Column from(int token) const { return {kept(&(*this)[token]), 0, stride_}; }

  JAXKNN_DEVICE T& operator[](int token) const {
    return *reinterpret_cast<T*>(advance(first_, token, stride_));
  }

 private:
  char* first_;
  int stride_;
};

}  // namespace jaxknn::gpu
