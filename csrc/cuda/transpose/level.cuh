// One level of a stable radix sort, which goes from the highest digit down. Its *segments* are the
// runs of slots that agree in all higher digits, and it cuts each into one run for each digit.
//
// A general sort, such as CUB's, starts at the lowest digit and moves twice the bytes. This way
// neighbors stay close, and the starts of the runs are the table's offsets, so they are kept there.
#pragma once

#include "common/problem.h"
#include "cuda/device/warp.cuh"
#include "cuda/transpose/plan.h"

namespace jaxknn::gpu {

struct Level : SortPlan::Level {
  Transposition t;
  bool is_first;
  Divisor tile, table_pieces;
  const int *keys, *slots;  // [tables, pairs]; the first level counts the slots itself
  int *sorted_keys, *sorted_slots;
  int* counts;  // [tables, table_counts]
  int64_t table_counts;

  JAXKNN_DEVICE int digit_of(int key) const { return key >> shift & (is_first ? -1 : digits - 1); }
  JAXKNN_DEVICE int first_key(int segment) const { return segment * digits << shift; }
  JAXKNN_DEVICE int* offsets(int table) const { return t.offsets + table * t.buckets(); }

  JAXKNN_DEVICE int start(int table, int segment) const {
    return segment == 0 ? 0 : segment == segments ? t.pairs : offsets(table)[first_key(segment)];
  }
};

// A segment has a *piece* for each tile's border that it crosses, and one more. So a hub is shared
// out like any other slots, and the count of all pieces is known beforehand.
struct Segment {
  int begin, size, pieces;
  int first_piece;  // among the table's
  int* counts;      // [pieces, digits], unless it has one piece

  JAXKNN_DEVICE Segment(const Level& level, int table, int number)
      : begin(level.start(table, number)), size(level.start(table, number + 1) - begin) {
    const int first_tile = level.tile.quotient(begin);
    pieces = level.tile.quotient(begin + size) - first_tile + 1;
    first_piece = first_tile + number;
    counts = level.counts + table * level.table_counts + int64_t{2} * first_tile * level.digits;
  }
};

// What one block sorts.
struct Piece {
  int table, number, of_segment;
  Segment segment;
  int begin, size;

  JAXKNN_DEVICE static Piece of_block(const Level& level) {
    int table = blockIdx.x;
    const int index = level.table_pieces.divide(table);
    const int found = warp_first_where(1, level.segments, [&](int segment) {
      return level.tile.quotient(level.start(table, segment)) + segment > index;
    });
    const Segment segment(level, table, found - 1);
    const int number = index - segment.first_piece;
    const int each = segment.size / segment.pieces, longer = segment.size % segment.pieces;
    return {table,
            number,
            found - 1,
            segment,
            segment.begin + number * each + smaller(number, longer),
            each + (number < longer)};
  }

  JAXKNN_DEVICE int64_t first(const Level& level) const {
    return int64_t{table} * level.t.pairs + begin;
  }
  JAXKNN_DEVICE int* counts(const Level& level, int piece) const {
    return segment.counts + int64_t{piece} * level.digits;
  }
};

}  // namespace jaxknn::gpu
