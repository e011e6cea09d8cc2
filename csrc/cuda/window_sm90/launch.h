// Fused attention over windows on sm_90a, with TMA and `wgmma`. With P = softmax(scale Q K^T):
//
//   forward    O = P V
//   by query   dS = P (dO V^T - delta),  dQ = scale dS K,  delta = dO . O - d_logsumexp
//   by key     dK = scale dS^T Q,  dV = P^T dO
//
// A *work tile* is a box of tokens on one side, for one batch entry and head. Each *consumer*
// warpgroup owns 64 of them. What they meet on the other side is cut into *tiles* of one shape. The
// consumers are stacked along the axis on which tiles advance last, so each needs one run of them.
//
//   warp 0      --TMA-->  pipeline stages: K, V, K, V, ...  -->  consumers: S, P, sums in registers
//   warps 1-3   --TMA-->  each consumer's own rows and params  ----^
//
// Barriers are mbarriers in pairs. A loader waits for `empty`, starts its copies and arrives at
// `full`, whose phase ends when they land. A consumer waits for `full`, and arrives at `empty`
// after the last product that reads the memory. Every consumer does so for every stage, even one
// that it skips. A consumer's own pair turns once for each work tile, and is released after its
// last dot products.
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
