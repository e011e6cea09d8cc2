#include "cuda/gather/passes.cuh"

namespace jaxknn::gpu {
template void run_gather<Float16>(Family, const AttentionTask&, Stream);
}
