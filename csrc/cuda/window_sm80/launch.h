// Fused attention over windows with `mma`. With P = softmax(logit(Q K^T)):
//
//   forward    O = P V
//   by query   dS = P (dO V^T - delta),  dQ = scale dS K,  delta = dO . O - d_logsumexp
//   by key     dK = scale dS^T Q,  dV = P^T dO
//
//   +-------------------------+
//   | halo  +-------+-------+ |   the box, in registers: own rows and sums
//   |       |warp 0 |warp 1 | |   the halo, in shared memory: K and V, or by key Q and dO
//   |       +-------+-------+ |
//   +-------------------------+
//
// A block owns a box of tokens on one side, and each warp a *patch* of 16. The *halo* is all that
// the box meets on the other side, and comes in *KV tiles*. A warp lists the part of a KV tile that
// its patch meets, and works through that list 16 tokens at a time.
//
// Listing costs as much as a small window's arithmetic, so a block does the same box for several
// *problems*: pairs of batch entry and head.
//
// Each KV tile has two block barriers: one before `cp.async` overwrites the last, and one after the
// copies land. Clearing hidden rows adds one, and so does summing a bias's gradient. Head-dim
// splits exchange their dot products between two phases of an mbarrier.
#pragma once

#include "cuda/backend.h"

namespace jaxknn::gpu {

// Defined in passes.cuh. Each element type has a .cu file, so that they compile in parallel.
template <class T>
void run_patches(Pass pass, const Problem& problem, const Window& window, Stream stream);

}  // namespace jaxknn::gpu
