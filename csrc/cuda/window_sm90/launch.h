// Fused attention over windows on sm_90a, with its copy engine and warpgroup matrix products.
//
// An *item* is a box of tokens on one side, for one batch entry and head. Each of a block's
// computing warpgroups, or *teams*, owns 64 of them. What they meet on the other side is cut into
// boxes of one shape, the *tiles*, which a loading warp sends through a ring in shared memory.
// The teams are stacked along the axis on which tiles advance last, so each needs one run of them.
#pragma once

#include <optional>

#include "cuda/backend.h"

namespace jaxknn::gpu {

inline constexpr int kSm90MaxDim = 256;

// Defined in passes.cuh, with a .cu file for each element type.
template <class T>
struct Sm90 {
  // That of the forward pass's best Tiling; none if this device cannot run the kernels.
  static std::optional<double> cost(const Problem& problem, const Window& window);
  static void run(Pass pass, const Problem& problem, const Window& window, Stream stream);
};

}  // namespace jaxknn::gpu
