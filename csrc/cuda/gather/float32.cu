#include "cuda/gather/passes.cuh"

namespace jaxknn::gpu {
template void run_gather<float>(Family, const AttentionTask&, Stream);
}
