#include "cuda/backend.h"

#include "cuda/gather/gather.h"

namespace jaxknn::gpu {

void Backend::gather(Pass pass, const Problem& problem, const Geometry& geometry) const {
  with_float_type(problem.dtype, [&](auto element) {
    run_gather<decltype(element)>(pass, problem, geometry, stream_);
  });
}

}  // namespace jaxknn::gpu
