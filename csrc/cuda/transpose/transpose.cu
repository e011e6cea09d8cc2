#include "cuda/backend.h"
#include "cuda/transpose/counting.cuh"
#include "cuda/transpose/radix.cuh"

namespace jaxknn::gpu {

void Backend::transpose(const Transposition& t) const {
  if (t.tables == 0) return;
  if (suits_counting(t)) return transpose_by_counting(t, stream_);
  transpose_by_radix(t, stream_);
}

}  // namespace jaxknn::gpu
