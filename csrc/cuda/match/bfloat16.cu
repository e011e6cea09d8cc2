#include "cuda/match/passes.cuh"

namespace jaxknn::gpu {
template void run_match<BFloat16>(const MatchTask&, Stream);
}
