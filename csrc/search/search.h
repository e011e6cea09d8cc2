// What a search kernel is asked to do, after decoding and validation.
#pragma once

#include "common/choice.h"
#include "common/numeric.h"
#include "common/operand.h"

namespace jaxknn {

struct Search {
  enum class Task { kNeighbors, kImages, kSample, kOrder };
  static constexpr int kMaxNeighbors = 2048;  // as in jaxknn/_api/search_checks.py

  Task task;
  DType dtype;    // float32 or float64
  Choice method;  // the same on every device
  bool cosine, dot, exclude_self;
  bool filters;  // whether brute force begins with filter.h
  bool has_queries;
  int point_count, query_count, dim;
  int width;   // neighbors for each query, or samples
  int clouds;  // 1 if the whole batch shares its points, else the batch's size

  Operand points, segment_ids;         // [points, dim], [points]
  Operand queries, query_segment_ids;  // the same for the queries
  Operand box, radius;                 // [dim], []
  Operand last_points;                 // [queries]: if causal, the last index that each sees
  // The samples' segments in rising order, and where each run of equal ones starts: [width + 1],
  // padded with `width`. Both are absent if there are no segments.
  Operand sample_segment_ids, run_starts;

  Operand found;      // indices: [queries, width], [width] or [points]
  Operand distances;  // [queries, width]
  Operand counts;     // [queries], with a radius

  // See images.h.
  Operand cells, periodic;  // [cell_count, dim, dim], [cell_count, dim]
  Operand shifts, vectors;  // [points, width, dim]; either may be absent
  int cell_count;
  bool narrow;  // whether distances end up as float32

  Batch batch;

  JAXKNN_PORTABLE bool use_tree() const { return method.family == Family::kTree; }
  // Whether brute force sorts by segment first, so that each query looks only at its own.
  JAXKNN_PORTABLE bool groups_segments() const { return segment_ids && point_count > 256; }
  JAXKNN_PORTABLE int cloud_of(int entry) const { return clouds == 1 ? 0 : entry; }
  JAXKNN_PORTABLE int queries_of(int entry) const { return has_queries ? entry : cloud_of(entry); }
};

// Up to `few` points, looking at them all takes no longer than sorting them. The tree's advantage
// shrinks with each axis.
inline Choice choose_method(const Search& s, int64_t few) {
  if (s.task == Search::Task::kOrder) return {Family::kMergeSort};
  if (s.task == Search::Task::kImages) return {Family::kTree};
  if (s.dot) return {Family::kBruteForce, "the tree takes no inner products"};
  if (s.dim > 8) return {Family::kBruteForce, "the tree takes up to 8 axes"};
  if (s.point_count > few * (1 << larger(s.dim - 4, 0))) return {Family::kTree};
  return {Family::kBruteForce, "so few points are not worth sorting into a tree"};
}

// What keeps a GPU's brute force from its filter, or null.
inline const char* against_filter(const Search& s, bool is_forced) {
  if (s.box) return "tensor_filter takes no box";
  if (s.counts) return "tensor_filter does not count";
  if (s.width == 0 || s.query_count == 0 || s.point_count <= 256)
    return "so few points are not worth a filter";
  if (is_forced) return nullptr;
  if (s.dim < 32 && (s.width <= 32 || s.dim <= 8)) return "so few axes are not worth a filter";
  return s.point_count < larger(1024, 6 * s.width) ? "a filter would let most points pass"
                                                   : nullptr;
}

}  // namespace jaxknn
