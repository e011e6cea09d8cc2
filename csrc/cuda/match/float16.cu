#include "cuda/match/passes.cuh"

namespace jaxknn::gpu {
template void run_match<Float16>(const MatchTask&, Stream);
}
