// No row holds an empty edge, so the gather kernels leave its per-pair results to this.
#pragma once

#include "common/problem.h"
#include "geometry/edges.h"

namespace jaxknn {

inline const PairOperand* pair_results(Pass pass, const Problem& p) {
  const PairOperand& results = pass == Pass::kScores ? p.pairs : p.d_bias;
  return results ? &results : nullptr;
}

struct ClearEmptyEdges {
  Edges edges;
  Batch batch;
  PairOperand results;
  int halves;  // the 16-bit units in one edge's results

  ClearEmptyEdges(const Problem& p, const Edges& edges, const PairOperand& results)
      : edges(edges),
        batch(p.batch),
        results(results),
        halves(p.heads * (results.narrow ? 2 : larger(size_of(p.dtype), 4)) / 2) {}

  // For one of `workers` that share a batch entry.
  JAXKNN_PORTABLE void operator()(int entry, int worker, int workers) const {
    edges.for_each_empty(batch, entry, worker, workers, [&](int edge) {
      uint16_t* const row = results.at<uint16_t>(entry) + int64_t{edge} * halves;
      for (int i = 0; i < halves; ++i) row[i] = 0;
    });
  }
};

}  // namespace jaxknn
