// Chooses a layout for a problem, and launches the kernels of a pass.
#pragma once

#include "cuda/gather/attention.cuh"
#include "cuda/gather/gather.h"
#include "cuda/gather/offsets.cuh"
#include "cuda/gather/steps.cuh"
#include "cuda/gather/tiles.cuh"

namespace jaxknn::gpu {

template <class L, class G>
void launch_pass(Pass pass, const Problem& p, const G& geometry, Stream stream) {
  switch (pass) {
    case Pass::kScores:
      return launch_gather<Scores<L>, L>(p, geometry, stream);
    case Pass::kAggregate:
      return launch_gather<Aggregate<L, Side::kQueries>, L>(p, geometry, stream);
    case Pass::kAggregateToKeys:
      return launch_gather<Aggregate<L, Side::kKeys>, L>(p, geometry, stream);
    case Pass::kForward:
      return launch_gather<Forward<L>, L>(p, geometry, stream);
    case Pass::kBackward:
      launch_gather<BackwardByQuery<L>, L>(p, geometry, stream);
      if constexpr (std::is_same_v<G, Window>) {
        if (p.d_position_bias) launch_offsets<L>(p, geometry, stream);
      }
      return launch_gather<BackwardByKey<L>, L>(p, geometry, stream);
  }
}

template <class T, class G>
void choose_layout(Pass pass, const Problem& p, const G& geometry, Stream stream) {
  const auto run = [&](auto layout) { launch_pass<decltype(layout)>(pass, p, geometry, stream); };
  if constexpr (sizeof(T) <= 4) {
    if (rows_are_aligned(p)) {
      const int chunks = larger(p.dim, p.value_dim) * sizeof(T) / 16;
      if (chunks <= 2) return run(Layout<T, true, 1, 2, 2, 2>{});
      if (chunks <= 8) return run(Layout<T, true, 1, 4, 8, 4>{});
      if (chunks <= 64) return run(Layout<T, true, 2, 8, 32, 2>{});
      return run(Layout<T, true, 4, 32, 32, 1, true>{});
    }
  }
  run(Layout<T, false, 4, 2, 32, 2, true>{});
}

template <class T>
void run_gather(Pass pass, const Problem& p, const Geometry& geometry, Stream stream) {
  std::visit([&](const auto& kind) { choose_layout<T>(pass, p, kind, stream); }, geometry);
}

}  // namespace jaxknn::gpu
