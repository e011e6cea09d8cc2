#include "cuda/gather/passes.cuh"

namespace jaxknn::gpu {
template void run_gather<float>(Pass, const Problem&, const Geometry&, Stream);
}
