#include "cuda/window_sm90/passes.cuh"

namespace jaxknn::gpu {
template struct Sm90<BFloat16>;
}
