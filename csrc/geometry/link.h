#pragma once

#include "common/portable.h"

namespace jaxknn {

enum class Side { kQueries, kKeys };

JAXKNN_PORTABLE constexpr Side opposite(Side side) {
  return side == Side::kQueries ? Side::kKeys : Side::kQueries;
}

// One (query, key) pair, as seen from either of its ends.
struct Link {
  int token;          // the other end; negative for an empty slot
  int slot;           // the pair's place among its query's slots, or its entry in a position bias
  int number = slot;  // the former in either case
};

template <class Row>
JAXKNN_PORTABLE Link link_at(const Row& row, int position) {
  return row.link(row.fetch(position), position);
}

}  // namespace jaxknn
