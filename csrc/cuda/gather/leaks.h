// Keeps a NaN or infinity to the rows that see it, in the tensor-core kernels.
//
// A tile's second product multiplies a row by the weight 0 for the tokens that do not meet it, and
// 0 * NaN is NaN. So such a leak always shows in a sum. The kernel then raises a flag, and one more
// launch, which otherwise ends at once, does each row that is not finite again with the gathers.
// A row's statistics pass through no such product.
//
// No launch clears the flag beforehand. If the workspace happens to hold it, only time is lost.
#pragma once

#include "cuda/backend.h"

namespace jaxknn::gpu {

// A rare NaN as a float. Its low half counts the warps that have seen it, and the last lowers it.
inline constexpr int kLeakFlag = static_cast<int>(0xffa50000);

// Follows all the kernels of a pass, over a Window or Blocks. The word after the flag then tells
// whether there was a leak.
template <class G>
void redo_leaks(Pass pass, const Problem& p, const G& geometry, Stream stream);

}  // namespace jaxknn::gpu
