#include "cuda/gather/passes.cuh"

namespace jaxknn::gpu {
template void run_gather<double>(Family, const AttentionTask&, Stream);
}
