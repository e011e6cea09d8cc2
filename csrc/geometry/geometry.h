// Who sees whom. The gather kernels, CPU and CUDA, are templates over one of these.
//
// A geometry has `keys_of(batch, entry)` and its exact transpose `queries_of(batch, entry)`. Each
// gives a function from a token to its row, which has a `size` and a Link at each position:
// `fetch` reads what is stored there, and `link` makes sense of it, so that reads can run ahead.
// On a side that is `kRagged`, rows have any length, and `ranges` places them among the `pairs`.
#pragma once

#include <variant>

#include "common/problem.h"
#include "common/seal.h"
#include "geometry/blocks.h"
#include "geometry/edges.h"
#include "geometry/table.h"
#include "geometry/unions.h"
#include "geometry/window.h"

namespace jaxknn {

using Geometry = std::variant<Table, Window, Edges, Blocks>;

struct AttentionTask {
  Pass pass;
  Problem problem;
  Geometry geometry;
  Seal seal;
  Unions unions;
  Workspace partials;     // see cuda/table_sm80/plan.h
  int64_t most_partials;  // the bytes that they were planned with

  // As the gather kernels take it: see blocks.h.
  AttentionTask for_gathers() const {
    AttentionTask task = *this;
    if (std::holds_alternative<Blocks>(geometry)) task.problem.split_tokens(problem.key_heads);
    return task;
  }
};

// The token that comes `index`th in the order that suits a GPU's caches.
template <class G>
JAXKNN_PORTABLE int reordered_token(const G&, Side, int index) {
  return index;
}

// The function from a token on the given side to its row.
template <Side kSide, class G>
JAXKNN_PORTABLE auto rows_by(const G& geometry, const Batch& batch, int entry) {
  if constexpr (kSide == Side::kQueries) {
    return geometry.keys_of(batch, entry);
  } else {
    return geometry.queries_of(batch, entry);
  }
}

}  // namespace jaxknn
