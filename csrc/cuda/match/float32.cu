#include "cuda/match/passes.cuh"

namespace jaxknn::gpu {
template void run_match<float>(const MatchTask&, Stream);
}
