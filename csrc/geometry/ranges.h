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
    int low = 0;
    for (int high = tokens - 1; low < high;) {
      const int middle = high - (high - low) / 2;
      if (offsets[middle] <= position) {
        low = middle;
      } else {
        high = middle - 1;
      }
    }
    return low;
  }
};

}  // namespace jaxknn
