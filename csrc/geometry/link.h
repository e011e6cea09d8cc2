#pragma once

namespace jaxknn {

enum class Side { kQueries, kKeys };

// One (query, key) pair, as seen from either of its ends.
struct Link {
  int token;  // the other end; negative for an empty slot
  int slot;   // the pair's place among its query's slots
};

}  // namespace jaxknn
