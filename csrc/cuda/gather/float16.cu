#include "cuda/gather/passes.cuh"

namespace jaxknn::gpu {
template void run_gather<Float16>(Pass, const Problem&, const Geometry&, Stream);
}
