// What a tiled table adds to its indices: for each tile of consecutive tokens, the union of the
// other side's tokens that they meet. jaxknn/_neighborhoods/unions.py builds it, as one array:
//
//   checksums of the indices | by query: offsets, tokens, masks | by key: the same
//
// Each listed token has a bit for each of the tile's. A repeated pair lists its token again.
#pragma once

#include "common/operand.h"
#include "geometry/link.h"
#include "geometry/ranges.h"

namespace jaxknn {

struct Unions {
  static constexpr int kWordBits = 32;

  Operand words;  // absent unless the table is tiled
  int mask_words, pairs;
  int tiles[2];      // by Side
  int64_t start[3];  // of each side, and the end

  static Unions of(int queries, int keys, int pairs, int checksums, int mask_words) {
    const int size = kWordBits * mask_words;
    Unions u = {
        {}, mask_words, pairs, {ceil_div(queries, size), ceil_div(keys, size)}, {checksums}};
    for (int side : {0, 1})
      u.start[side + 1] = u.start[side] + u.tiles[side] + 1 + int64_t{pairs} * (1 + mask_words);
    return u;
  }

  struct OfSide {
    Ranges ranges;
    const int* tokens;  // [pairs], and then as many masks for each word
  };

  JAXKNN_PORTABLE OfSide of(Side side, const Batch& batch, int entry) const {
    const int index = static_cast<int>(side);
    const int* const offsets = words.at<const int>(batch, entry) + start[index];
    return {{offsets, tiles[index], pairs}, offsets + tiles[index] + 1};
  }
};

}  // namespace jaxknn
