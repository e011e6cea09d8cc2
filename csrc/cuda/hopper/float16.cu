#include "cuda/hopper/passes.cuh"

namespace jaxknn::gpu {
template bool run_on_hopper<Float16>(Pass, const Problem&, const Window&, Stream);
}
