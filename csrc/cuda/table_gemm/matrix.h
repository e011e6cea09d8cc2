// The matrices of table_gemm. Each (batch entry, query, key head) of a chunk is a *problem*.
#pragma once

#include "cuda/table_sm80/partials.h"

namespace jaxknn::gpu {

struct GemmProblem {
  int entry, query, head;
  int place;  // of the query, among all those of the chunk
  const int* indices;
  int keys;  // that it may see

  JAXKNN_PORTABLE GemmProblem(const Chunk& chunk, int number) {
    const Blocks& b = chunk.listing.blocks;
    head = chunk.key_heads.divide(number), place = number;
    query = chunk.first_block + chunk.blocks.divide(number), entry = chunk.first_entry + number;
    indices =
        b.table.indices.at<const int>(chunk.batch, entry) + chunk.listing.first_pair(query, head);
    const int last = Blocks::last_key(b.last_keys.at<const int>(chunk.batch, entry), query);
    keys = clamp(last, -1, b.keys - 1) + 1;
  }
};

// Some rows of an array, for each problem.
struct Matrix {
  enum class Rows {
    kHeads,       // the query's heads in a group
    kKeys,        // the key in each slot, or zeros
    kChunkHeads,  // in the workspace: a number for each slot, in a row for each head
    kChunkSlots   // in the workspace: a partial gradient for each slot
  };

  Operand array;
  Rows kind;
  int rows;

  JAXKNN_PORTABLE char* start(const Chunk& chunk, const GemmProblem& own) const {
    return kind >= Rows::kChunkHeads ? array.data : array.at<char>(chunk.batch, own.entry);
  }

  // These two find a row in the array, or give -1. The first only starts a load.
  JAXKNN_PORTABLE int fetch(const GemmProblem& own, int row) const {
    return row >= rows ? -1 : kind == Rows::kKeys ? own.indices[row] : row;
  }
  JAXKNN_PORTABLE int locate(const Chunk& chunk, const GemmProblem& own, int fetched) const {
    const int heads = chunk.key_heads.value();
    if (!in_range(fetched, kind == Rows::kKeys ? own.keys : rows)) return -1;
    if (kind == Rows::kKeys) return fetched * heads + own.head;
    if (kind == Rows::kChunkSlots) return (own.place * rows + fetched) * heads + own.head;
    return ((kind == Rows::kHeads ? own.query : own.place) * heads + own.head) * rows + fetched;
  }
};

}  // namespace jaxknn::gpu
