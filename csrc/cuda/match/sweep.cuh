// Walks a query's window. Both its sides are even, so the links in flight are one or two lines of
// two slots, and every lane knows all their tokens.
#pragma once

#include "cuda/gather/links.cuh"
#include "geometry/match.h"

namespace jaxknn::gpu {

template <class L>
struct SlotBlock {
  int number;
  int first, down, right;  // the first token, and the steps to the others
  int slot, corners;       // of this lane's link

  JAXKNN_DEVICE Gathered<L> gather(const Rows<L>& rows) const {
    Gathered<L> found(rows);
#pragma unroll
    for (int i = 0; i < L::kInFlight; ++i) {
      found.token[i] = first + i / 2 * down + i % 2 * right;
      found.fragment[i] = rows.template load<false>(found.token[i]);
    }
    return found;
  }

  JAXKNN_DEVICE bool is_in(int corner) const { return corners >> corner & 1; }
};

template <class L, class Row, class Body>
JAXKNN_DEVICE void sweep(const Row& row, Body body) {
  const Match& match = *row.match;
  const int right = match.key_heads.value(), down = match.columns.value() * right;
  const int first = row.spot.pixel * right + row.key_head, width = match.width.value();
  int number = 0;
#pragma unroll 1
  for (int line = 0; line < match.height; line += L::kInFlight / 2) {
#pragma unroll 1
    for (int column = 0; column < width; column += 2) {
      const int y = line + own_link<L>() / 2, x = column + own_link<L>() % 2;
      body(SlotBlock<L>{number++, first + line * down + column * right, down, right, y * width + x,
                        match.corners_at(y, x)});
    }
  }
}

// A thread's numbers for its first blocks, kept from one sweep for the next, which redoes the rest.
template <class L, class Numbers>
struct Recall {
  static constexpr int kBlocks = 256 / sizeof(Numbers);

  static int bytes(int slots) { return smaller(slots / L::kInFlight, kBlocks) * sizeof(Numbers); }

  JAXKNN_DEVICE static bool has(int block) { return block < kBlocks; }
  JAXKNN_DEVICE static Numbers& at(int block) {
    return shared_memory<Numbers>()[block * blockDim.x + threadIdx.x];
  }
};

}  // namespace jaxknn::gpu
