// A list of edges, sorted once by receiver (the query) and once by sender (the key).
#pragma once

#include "common/operand.h"
#include "geometry/link.h"
#include "geometry/ranges.h"

namespace jaxknn {

// A link's slot is its edge's place in the caller's list. Edges with either end out of range sort
// after all rows. Every stored number is checked as it is read.
struct Edges {
  struct Sorted {
    Operand offsets;  // [tokens + 1]
    Operand order;    // [edges]: each one's place in the caller's list
    Operand others;   // [edges]: each one's other end
    int tokens;
  };

  Sorted by[2];                // by side
  Operand senders, receivers;  // [edges]: the caller's list
  int pairs;

  template <Side>
  static constexpr bool kRagged = true;

  struct Row {
    const int *others, *order;
    int size, other_tokens, edges;

    JAXKNN_PORTABLE Link fetch(uint32_t position) const {
      return {others[position], order[position]};
    }
    JAXKNN_PORTABLE Link link(const Link& stored, int) const {
      if (!in_range(stored.slot, edges)) return {-1, -1};
      return {in_range(stored.token, other_tokens) ? stored.token : -1, stored.slot};
    }
  };

  JAXKNN_PORTABLE const Sorted& sorted(Side side) const { return by[static_cast<int>(side)]; }

  JAXKNN_PORTABLE Ranges ranges(Side side, const Batch& batch, int entry) const {
    return {sorted(side).offsets.at<const int>(batch, entry), sorted(side).tokens, pairs};
  }

  template <Side kSide>
  JAXKNN_PORTABLE auto rows(const Batch& batch, int entry) const {
    const int* others = sorted(kSide).others.template at<const int>(batch, entry);
    const int* order = sorted(kSide).order.template at<const int>(batch, entry);
    return [this, others, order, all = ranges(kSide, batch, entry)](int token) {
      const Range range = all.of(token);
      return Row{kept(others + range.begin), kept(order + range.begin), range.size,
                 sorted(opposite(kSide)).tokens, pairs};
    };
  }

  JAXKNN_PORTABLE auto keys_of(const Batch& batch, int entry) const {
    return rows<Side::kQueries>(batch, entry);
  }
  JAXKNN_PORTABLE auto queries_of(const Batch& batch, int entry) const {
    return rows<Side::kKeys>(batch, entry);
  }

  // Calls `body` with every `stride`-th of the edges that belong to no row.
  template <class Body>
  JAXKNN_PORTABLE void for_each_empty(const Batch& batch, int entry, int first, int stride,
                                      Body body) const {
    const Ranges all = ranges(Side::kQueries, batch, entry);
    const int* order = sorted(Side::kQueries).order.at<const int>(batch, entry);
    for (int64_t i = int64_t{clamp(all.offsets[all.tokens], 0, pairs)} + first; i < pairs;
         i += stride) {
      if (in_range(order[i], pairs)) body(order[i]);
    }
  }
};

}  // namespace jaxknn
