#include "cuda/backend.h"
#include "cuda/transpose/counting.cuh"
#include "cuda/transpose/radix.cuh"

namespace jaxknn::gpu {

Choice Backend::transpose(const Transposition& t) const {
  const Choice choice = choose(t);
  if (t.tables == 0) return choice;
  choice.family == Family::kCountingSort ? transpose_by_counting(t, stream_)
                                         : transpose_by_radix(t, stream_);
  return choice;
}

}  // namespace jaxknn::gpu
