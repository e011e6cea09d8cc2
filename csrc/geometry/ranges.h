// Rows of any length, as ranges in one sorted list of pairs.
#pragma once

#include "common/portable.h"

namespace jaxknn {

struct Range {
  int begin, size;
};

// Whatever the offsets hold, every range lies inside the list.
struct Ranges {
  const int* offsets;  // [tokens + 1]
  int tokens;
  int pairs;

  JAXKNN_PORTABLE Range of(int token) const {
    const int begin = clamp(offsets[token], 0, pairs);
    return {begin, clamp(offsets[token + 1], begin, pairs) - begin};
  }

  // The last token whose range begins at or before `position`. There must be a token.
  JAXKNN_PORTABLE int owner(int position) const {
    return first_where(0, tokens - 1, [&](int token) { return offsets[token + 1] > position; });
  }
};

}  // namespace jaxknn
