// Launches the kernels of a match's pass.
#pragma once

#include "cuda/gather/choice.cuh"
#include "cuda/gather/tiles.cuh"
#include "cuda/match/by_key.cuh"
#include "cuda/match/by_query.cuh"

namespace jaxknn::gpu {

template <class T>
void run_match(const MatchTask& task, Stream stream) {
  const Problem& p = task.problem;
  const MatchIn<RealOf<T>> match = {task.match};
  with_layout<T, Layouts::kForMatches>(p, [&](auto layout) {
    using L = decltype(layout);
    if (task.pass == Pass::kForward) {
      using Kernel = MatchForward<L>;
      return launch_gather<Kernel, L>(p, match, stream, Kernel::Kept::bytes(match.slots));
    }
    using Kernel = MatchBackwardByQuery<L>;
    launch_gather<Kernel, L>(p, match, stream, Kernel::Kept::bytes(match.slots));
    if (!p.d_key) return;
    sort_cells(p, match, stream);
    if (p.slot_terms) return launch_gather<MatchBackwardByKey<L, false>, L>(p, match, stream);
    launch_gather<MatchBackwardByKey<L, true>, L>(p, match, stream);
  });
}

template void run_match<JAXKNN_ELEMENT>(const MatchTask&, Stream);

}  // namespace jaxknn::gpu
