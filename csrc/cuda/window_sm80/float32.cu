#include "cuda/window_sm80/passes.cuh"

namespace jaxknn::gpu {
template void run_patches<float>(Pass, const Problem&, const Window&, Stream);
}
