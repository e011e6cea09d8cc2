// Fused attention over windows on the tensor cores.
//
// A block owns a box of tokens on one side, and each of its warps a patch of 16: the rows of one
// matrix tile. The block brings the *halo*, all that its tokens meet on the other side, through
// shared memory in *stages*. A warp lists the part of a stage that its own patch meets, and works
// through that list 16 tokens at a time. Finding all this out costs as much as a small window's
// arithmetic, so a block does the same box for several *problems*: pairs of batch entry and head.
#pragma once

#include "cuda/backend.h"

namespace jaxknn::gpu {

// Defined in passes.cuh. Each element type has a .cu file, so that they compile in parallel.
template <class T>
void run_patches(Pass pass, const Problem& problem, const Window& window, Stream stream);

}  // namespace jaxknn::gpu
