#include "cuda/hopper/passes.cuh"

namespace jaxknn::gpu {
template struct Sm90<Float16>;
}
