#include "cuda/window_sm80/passes.cuh"

namespace jaxknn::gpu {
template void run_patches<BFloat16>(Pass, const Problem&, const Window&, Stream);
}
