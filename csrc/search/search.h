// What a search kernel is asked to do, after decoding and validation.
#pragma once

#include "common/choice.h"
#include "common/numeric.h"
#include "common/operand.h"

namespace jaxknn {

struct Search {
  enum class Task { kNeighbors, kSample, kOrder };
  static constexpr int kMaxNeighbors = 2048;  // as in jaxknn/_api/search_checks.py

  Task task;
  DType dtype;    // float32 or float64
  Choice method;  // the same on every device
  bool cosine, exclude_self;
  bool has_queries;
  int point_count, query_count, dim;
  int width;   // neighbors for each query, or samples
  int clouds;  // 1 if the whole batch shares its points, else the batch's size

  Operand points, segment_ids;         // [points, dim], [points]
  Operand queries, query_segment_ids;  // the same for the queries
  Operand box, radius;                 // [dim], []
  // The samples' segments in rising order, and where each run of equal ones starts: [width + 1],
  // padded with `width`. Both are absent if there are no segments.
  Operand sample_segment_ids, run_starts;

  Operand found;      // indices: [queries, width], [width] or [points]
  Operand distances;  // [queries, width]
  Operand counts;     // [queries], with a radius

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
  if (s.dim > 8) return {Family::kBruteForce, "the tree takes up to 8 axes"};
  if (s.point_count > few * (1 << larger(s.dim - 4, 0))) return {Family::kTree};
  return {Family::kBruteForce, "so few points are not worth sorting into a tree"};
}

}  // namespace jaxknn
