// No row holds an empty edge, so the gather kernels leave its per-pair results to this.
#pragma once

#include "common/problem.h"
#include "geometry/edges.h"

namespace jaxknn {

struct ClearEmptyEdges {
  Edges edges;
  Batch batch;
  Operand results;
  int halves;  // the 16-bit units in one edge's results

  // Calls `body` with one for each per-pair result of a pass.
  template <class Body>
  static void for_each(Pass pass, const Problem& p, const Edges& edges, Body body) {
    const Operand numbers = pass == Pass::kScores ? p.pairs : p.d_bias;
    const Operand dots = p.has_columns() ? p.pair_dots : Operand{};  // for the features' gradients
    for (const Operand& results : {numbers, p.d_pair_key, p.d_pair_value, dots}) {
      if (results)
        body(ClearEmptyEdges{edges, p.batch, results,
                             static_cast<int>(results.entry_bytes / edges.pairs / 2)});
    }
  }

  // For one of `workers` that share a batch entry.
  JAXKNN_PORTABLE void operator()(int entry, int worker, int workers) const {
    edges.for_each_empty(batch, entry, worker, workers, [&](int edge) {
      uint16_t* const row = results.at<uint16_t>(entry) + int64_t{edge} * halves;
      for (int i = 0; i < halves; ++i) row[i] = 0;
    });
  }
};

}  // namespace jaxknn
