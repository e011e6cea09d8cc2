#include "ffi/decode.h"
#include "ffi/reader.h"

namespace jaxknn {

// The call's `geometry` lists the options that are on.
Search decode_search(const Call& call) {
  constexpr auto kMayShare = Reader::kMayShare, kWhole = Reader::kWhole;
  constexpr int kMaxPoints = 1 << 30;  // as in jaxknn/_search_checks.py
  const Reader in(call);
  const auto is_on = [&](const char* option) {
    return call.geometry.find(option) != std::string::npos;
  };
  Search s{};
  s.task = call.operation == "neighbors" ? Search::Task::kNeighbors
           : call.operation == "sample"  ? Search::Task::kSample
                                         : Search::Task::kOrder;
  s.use_tree = is_on("tree"), s.cosine = is_on("cosine"), s.exclude_self = is_on("exclude_self");
  s.batch = in.batch(), s.workspace = in.workspace();
  s.dtype = in.buffer("points").dtype;
  require(s.dtype == DType::kFloat32 || s.dtype == DType::kFloat64, "points",
          "has the wrong dtype");
  s.point_count = in.extent("points", 0), s.dim = in.extent("points", 1);
  require(s.dim > 0 && (!s.use_tree || s.dim <= 8), "points", "has the wrong number of axes");
  s.points = in.operand("points", s.dtype, {s.point_count, s.dim}, kMayShare);
  s.segment_ids = in.optional("segment_ids", DType::kInt32, {s.point_count}, kMayShare);
  s.box = in.optional("box", s.dtype, {s.dim}, kMayShare);
  s.clouds = in.is_shared("points") && in.is_shared("segment_ids") && in.is_shared("box")
                 ? 1
                 : s.batch.size;
  s.has_queries = in.has("queries");
  s.query_count = s.has_queries ? in.extent("queries", 0) : s.point_count;
  require(int64_t{s.clouds} * s.point_count <= kMaxPoints && s.query_count <= kMaxPoints, "points",
          "are too many");

  if (s.task == Search::Task::kOrder) {
    s.found = in.operand("order", DType::kInt32, {s.point_count}, kWhole);
  } else if (s.task == Search::Task::kSample) {
    s.width = in.extent("samples", 0);
    s.found = in.operand("samples", DType::kInt32, {s.width}, kWhole);
    if (in.has("run_starts")) {
      s.run_starts = in.operand("run_starts", DType::kInt32, {s.width + 1}, kMayShare);
      s.sample_segment_ids = in.operand("sample_segment_ids", DType::kInt32, {s.width}, kMayShare);
    }
  } else {
    s.width = in.extent("neighbors", 1);
    require(s.width <= Search::kMaxNeighbors, "k", "is too large");
    s.queries = in.optional("queries", s.dtype, {s.query_count, s.dim}, kMayShare);
    s.query_segment_ids =
        in.optional("query_segment_ids", DType::kInt32, {s.query_count}, kMayShare);
    s.radius = in.optional("radius", s.dtype, {}, kMayShare);
    s.found = in.operand("neighbors", DType::kInt32, {s.query_count, s.width}, kWhole);
    s.distances = in.operand("distances", s.dtype, {s.query_count, s.width}, kWhole);
    s.counts = in.optional("counts", DType::kInt32, {s.query_count}, kWhole);
  }
  return s;
}

}  // namespace jaxknn
