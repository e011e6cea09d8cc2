// Launches the kernels of a pass.
#pragma once

#include "cuda/gather/choice.cuh"
#include "cuda/gather/offsets.cuh"
#include "cuda/gather/pool.cuh"
#include "cuda/gather/steps.cuh"
#include "cuda/gather/table_rows.cuh"
#include "cuda/gather/tiles.cuh"

namespace jaxknn::gpu {

template <class L, class G>
void launch_aggregate(Pass pass, const Problem& p, const G& geometry, Stream stream) {
  if (pass == Pass::kAggregateToKeys)
    return launch_gather<Aggregate<L, Side::kKeys>, L>(p, geometry, stream);
  // A table's packed rows go to table_rows.cuh.
  if constexpr (!L::kPacked || !std::is_same_v<G, Table>)
    return launch_gather<Aggregate<L, Side::kQueries>, L>(p, geometry, stream);
  throw std::logic_error("no gather kernel is built for this aggregate");
}

template <class L, class G>
void launch_step(Pass pass, const Problem& p, const G& geometry, Stream stream) {
  if (pass == Pass::kScores) return launch_gather<Scores<L>, L>(p, geometry, stream);
  if constexpr (L::kMaxLanes == 2) {  // of which one would idle
    using T = typename L::Element;
    if (p.dim <= L::kSize) return launch_aggregate<OneChunk<T, 16>>(pass, p, geometry, stream);
  }
  launch_aggregate<L>(pass, p, geometry, stream);
}

template <class L, class G>
void launch_pooling(Pass pass, const Problem& p, const G& geometry, Stream stream) {
  if (pass == Pass::kPool) return launch_gather<Pool<L>, L>(p, geometry, stream);
  if (pass == Pass::kPick) return launch_gather<Pick<L, Side::kQueries>, L>(p, geometry, stream);
  launch_gather<Pick<L, Side::kKeys>, L>(p, geometry, stream);
}

template <class L, class G>
void launch_fused(Pass pass, const Problem& p, const G& geometry, Stream stream) {
  // The leanest kernels would spend a fifth of their time on finding out that they have no more.
  if constexpr (std::is_same_v<G, Table> && L::kOption == Options::kNone && kStaysPacked<L> &&
                L::kHasPlain && L::kChunks == 1) {
    if (p.options == Options::kBias)
      return launch_fused<WithOption<L, Options::kBias>>(pass, p, geometry, stream);
    if (p.options == Options::kDropout)
      return launch_fused<WithOption<L, Options::kDropout>>(pass, p, geometry, stream);
  }
  using General = typename L::General;
  if (pass == Pass::kForward)
    return launch_gather<Forward<L>, L, Forward<General>>(p, geometry, stream);
  launch_gather<BackwardByQuery<L>, L, BackwardByQuery<General>>(p, geometry, stream);
  if constexpr (kMayLeaveTerms<L>) {
    if (p.slot_terms)
      return launch_gather<BackwardFromTerms<General>, General>(p, geometry, stream);
  }
  if (p.d_key) launch_gather<BackwardByKey<L>, L, BackwardByKey<General>>(p, geometry, stream);
  if constexpr (std::is_same_v<G, Window>) {
    if (p.d_position_bias) launch_offsets<L>(p, geometry, stream);
  }
}

template <class T>
void run_gather(Family family, const AttentionTask& task, Stream stream) {
  const Pass pass = task.pass;
  const Problem& p = task.problem;
  if constexpr (sizeof(T) <= 4) {
    if (family == Family::kTableRows) {
      const Table& table = std::get<Table>(task.geometry);
      if (pass == Pass::kPool) return launch_table_pool<OneChunk<T, 16>>(p, table, stream);
      if (p.alignment == 16) return launch_table_sums<OneChunk<T, 16>>(p, table, stream);
      if constexpr (sizeof(T) == 2) return launch_table_sums<OneChunk<T, 8>>(p, table, stream);
    }
  }
  const auto run = [&](const auto& kind) {
    using G = std::decay_t<decltype(kind)>;
    if constexpr (!std::is_same_v<G, Blocks>) {
      if (is_pooling(pass))
        return with_general_layout<T>(
            p, [&](auto layout) { launch_pooling<decltype(layout)>(pass, p, kind, stream); });
      if (!is_fused(pass))
        return with_layout<T, Layouts::kForSteps>(
            p, [&](auto layout) { launch_step<decltype(layout)>(pass, p, kind, stream); });
    }
    // The tensor cores take most fused passes of the others.
    constexpr bool kAnyLength = std::is_same_v<G, Window> || std::is_same_v<G, Blocks>;
    if constexpr (!kAnyLength) {
      if (p.has_pair_terms() || p.has_columns())
        return with_terms_layout<T>(
            p, [&](auto layout) { launch_fused<decltype(layout)>(pass, p, kind, stream); });
    }
    with_layout<T, kAnyLength ? Layouts::kAnyLength : Layouts::kForLists>(
        p, [&](auto layout) { launch_fused<decltype(layout)>(pass, p, kind, stream); });
  };
  std::visit(run, task.geometry);
}

template void run_gather<JAXKNN_ELEMENT>(Family, const AttentionTask&, Stream);

}  // namespace jaxknn::gpu
