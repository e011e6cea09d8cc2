// Launches the kernels of a pass.
#pragma once

#include "cuda/gather/attention.cuh"
#include "cuda/gather/choice.cuh"
#include "cuda/gather/gather.h"
#include "cuda/gather/offsets.cuh"
#include "cuda/gather/steps.cuh"
#include "cuda/gather/tiles.cuh"

namespace jaxknn::gpu {

template <class L, bool kFused, class G>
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

template <class T>
void run_gather(Pass pass, const Problem& p, const Geometry& geometry, Stream stream) {
  const auto run = [&](const auto& kind) {
    // The patch kernels take a window's fused passes on short rows, so those are not built here.
    constexpr bool kWindow = std::is_same_v<decltype(kind), const Window&>;
    with_layout<T>(p, kWindow && is_fused(pass), [&](auto layout) {
      using L = decltype(layout);
      launch_pass<L, !kWindow || L::kSlabs>(pass, p, kind, stream);
    });
  };
  std::visit(run, geometry);
}

}  // namespace jaxknn::gpu
