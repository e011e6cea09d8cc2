#include "ffi/decode.h"

namespace jaxknn {

// The call's `geometry` lists the options that are on. Tests name a method there too.
Search decode_search(const Reader& in, bool on_gpu) {
  constexpr int kMaxPoints = 1 << 30;  // as in jaxknn/_ops/searches.py
  const auto is_on = [&](const char* option) {
    return in.call.geometry.find(option) != std::string::npos;
  };
  Search s{};
  s.task = in.has("cells")       ? Search::Task::kImages
           : in.has("neighbors") ? Search::Task::kNeighbors
           : in.has("samples")   ? Search::Task::kSample
                                 : Search::Task::kOrder;
  s.cosine = is_on("cosine"), s.dot = is_on("dot"), s.exclude_self = is_on("exclude_self");
  s.batch = in.batch, s.dtype = in.dtype, s.has_queries = in.has("queries");
  s.point_count = in.count("points"), s.dim = in.count("axes");
  s.query_count = s.has_queries ? in.count("queries") : s.point_count;
  s.width = in.count(s.task == Search::Task::kSample ? "samples" : "slots");
  in.expect("queries", s.query_count), in.expect("sample_bounds", s.width + int64_t{1});
  const bool is_shared = in.is_shared("points") && in.is_shared("segment_ids") &&
                         in.is_shared("box") && !in.has("cells") && in.is_shared("last_points");
  s.clouds = is_shared ? 1 : s.batch.size;
  require(s.dtype == DType::kFloat32 || s.dtype == DType::kFloat64, "points",
          "has the wrong dtype");
  require(s.dim > 0, "points", "has no axes");
  require(int64_t{s.clouds} * s.point_count <= kMaxPoints && s.query_count <= kMaxPoints, "points",
          "are too many");
  require(in.count("slots") <= Search::kMaxNeighbors, "k", "is too large");

  s.points = in["points"], s.segment_ids = in["segment_ids"], s.box = in["box"];
  s.queries = in["queries"], s.query_segment_ids = in["query_segment_ids"], s.radius = in["radius"];
  s.run_starts = in["run_starts"], s.distances = in["distances"], s.counts = in["counts"];
  if (s.run_starts) s.sample_segment_ids = in.needed("sample_segment_ids");
  s.found = in[in.has("neighbors") ? "neighbors" : in.results[0]];
  s.last_points = in["last_points"];
  require(!(s.dot && (s.box || s.radius || s.cosine)) && !(s.last_points && s.radius),
          "the options", "do not go together");
  s.cells = in["cells"], s.periodic = in["periodic"], s.shifts = in["shifts"];
  s.vectors = in["vectors"], s.cell_count = in.count("cells");
  s.narrow = is_on("narrow") || s.dtype == DType::kFloat32;
  in.expect("cell_rows", s.dim);
  require(!in.has("cells") || s.dim <= 3, "cells", "have more than 3 axes");
  const int few = s.task == Search::Task::kSample ? 4096 : 512;
  s.method = choose_method(s, is_on("tree")                             ? -1
                              : is_on("brute_force") || is_on("filter") ? kMaxPoints
                                                                        : few);
  if (on_gpu && s.task == Search::Task::kNeighbors && !s.use_tree() && !is_on("brute_force")) {
    const char* const reason = against_filter(s, is_on("filter"));
    s.filters = !reason;
    if (reason && (s.dot || s.dim > 8)) s.method.reason = reason;
  }
  require(!s.groups_segments() || s.use_tree() ||
              int64_t{s.batch.size} * s.query_count <= INT32_MAX || !s.has_queries,
          "queries", "are too many");
  return s;
}

}  // namespace jaxknn
