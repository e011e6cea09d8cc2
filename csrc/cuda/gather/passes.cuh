// Chooses a layout for a problem, and launches the kernels of a pass.
#pragma once

#include "cuda/gather/attention.cuh"
#include "cuda/gather/gather.h"
#include "cuda/gather/offsets.cuh"
#include "cuda/gather/steps.cuh"
#include "cuda/gather/tiles.cuh"

namespace jaxknn::gpu {

template <class L, bool kFused = true, class G>
void launch_pass(Pass pass, const Problem& p, const G& geometry, Stream stream) {
  if (pass == Pass::kScores) launch_gather<Scores<L>, L>(p, geometry, stream);
  if (pass == Pass::kAggregate) launch_gather<Aggregate<L, Side::kQueries>, L>(p, geometry, stream);
  if (pass == Pass::kAggregateToKeys)
    launch_gather<Aggregate<L, Side::kKeys>, L>(p, geometry, stream);
  if constexpr (kFused) {
    if (pass == Pass::kForward) launch_gather<Forward<L>, L>(p, geometry, stream);
    if (pass != Pass::kBackward) return;
    launch_gather<BackwardByQuery<L>, L>(p, geometry, stream);
    launch_gather<BackwardByKey<L>, L>(p, geometry, stream);
    if constexpr (std::is_same_v<G, Window>) {
      if (p.d_position_bias) launch_offsets<L>(p, geometry, stream);
    }
  }
}

template <class T, class G>
void choose_layout(Pass pass, const Problem& p, const G& geometry, Stream stream) {
  if constexpr (sizeof(T) <= 4) {
    const int chunks = larger(p.dim, p.value_dim) * sizeof(T) / 16;
    // The patch kernels take a window's fused passes on rows this short.
    constexpr bool kFused = !std::is_same_v<G, Window>;
    const auto run = [&](auto layout) {
      launch_pass<decltype(layout), kFused>(pass, p, geometry, stream);
    };
    if (rows_are_aligned(p)) {
      if (chunks > 16 || (!kFused && is_fused(pass))) {
        return launch_pass<Layout<T, true, 2, 16, 32, 2, true>>(pass, p, geometry, stream);
      }
      if (chunks <= 2) return run(Layout<T, true, 1, 2, 2, 2>{});
      if (chunks <= 4) return run(Layout<T, true, 1, 4, 4, 4>{});
      if (chunks <= 8) return run(Layout<T, true, 1, 8, 8, 4>{});
      return run(Layout<T, true, 2, 8, 8, (sizeof(T) == 4 ? 4 : 2)>{});
    }
  }
  launch_pass<Layout<T, false, 4, 2, 32, 2, true>>(pass, p, geometry, stream);
}

template <class T>
void run_gather(Pass pass, const Problem& p, const Geometry& geometry, Stream stream) {
  std::visit([&](const auto& kind) { choose_layout<T>(pass, p, kind, stream); }, geometry);
}

}  // namespace jaxknn::gpu
