// Walks a query's window. Both its sides are even, so the links in flight are one or two lines of
// two slots, and every lane knows all their tokens.
#pragma once

#include "cuda/gather/links.cuh"
#include "cuda/gather/place.cuh"
#include "geometry/match.h"

namespace jaxknn::gpu {

template <class L>
struct SlotBlock {
  int number;
  int first, down, right;          // the first token, and the steps to the others
  int slot;                        // of this lane's link
  bool in_rows[2], in_columns[2];  // whether the earlier and the later corners have that

  struct Both {
    Gathered<L> first, second;
  };

  JAXKNN_DEVICE Gathered<L> gather(const Rows<L>& rows, const Lanes& lanes) const {
    Gathered<L> found(rows);
    return fill(lanes, found), found;
  }
  JAXKNN_DEVICE Both gather(const Rows<L>& first, const Rows<L>& second, const Lanes& lanes) const {
    Both found = {Gathered<L>(first), Gathered<L>(second)};
    return fill(lanes, found.first, found.second), found;
  }

  JAXKNN_DEVICE bool is_in(int corner) const {
    return in_rows[corner / 2] & in_columns[corner % 2];
  }

 private:
  template <class... Arrays>
  JAXKNN_DEVICE void fill(const Lanes& lanes, Arrays&... arrays) const {
    const auto token_of = [&](int i) { return first + i / 2 * down + i % 2 * right; };
    if (L::kHasPlain && lanes.fill_rows) return load_rows<L, Guard::kNothing>(token_of, arrays...);
    load_rows<L, Guard::kColumns>(token_of, arrays...);
  }
};

template <class L, class Row, class Body>
JAXKNN_DEVICE void sweep(const Row& row, Body body) {
  const Match& match = *row.match;
  const int right = match.key_heads.value(), down = match.columns.value() * right;
  const int first = row.spot.pixel * right + row.key_head, width = match.width.value();
  int number = 0, line = 0, column = 0;
#pragma unroll 1
  do {
    const int y = line + own_link<L>() / 2, x = column + own_link<L>() % 2;
    body(SlotBlock<L>{number++,
                      first + line * down + column * right,
                      down,
                      right,
                      y * width + x,
                      {y < match.height - 1, y > 0},
                      {x < width - 1, x > 0}});
    if ((column += 2) == width) column = 0, line += L::kInFlight / 2;
  } while (line < match.height);
}

// A thread's numbers for its first blocks, kept from one sweep for the next, which redoes the rest.
template <class L, class Numbers>
struct Recall {
  static constexpr int kBlocks = 256 / sizeof(Numbers);

  static int bytes(int slots) { return smaller(slots / L::kInFlight, kBlocks) * sizeof(Numbers); }

  const Shared first = kept<Shared>(shared_start() + threadIdx.x * sizeof(Numbers));

  template <class Compute>
  JAXKNN_DEVICE Numbers of(const SlotBlock<L>& block, bool is_known, Compute compute) const {
    const Shared own = first + block.number * static_cast<int>(blockDim.x * sizeof(Numbers));
    if (is_known && block.number < kBlocks) return shared_at<Numbers>(own);
    const Numbers found = compute();
    if (block.number < kBlocks) shared_at<Numbers>(own) = found;
    return found;
  }
};

// One query's weights, or their cotangents, from those of the first.
template <class T>
JAXKNN_DEVICE Pairs<T> weights_of(const Pairs<T>& all, const Match& match, int query) {
  const int head = match.heads.divide(query);
  return all.shifted(head).of(query);
}

}  // namespace jaxknn::gpu
