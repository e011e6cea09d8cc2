#include <sstream>

#include "cuda/transpose/plan.h"
#include "ffi/decode.h"

namespace jaxknn {
namespace {

// From the metric, the image's rows and columns, the two radii, and the width of the queries' grid
// or 0.
Match decode_geometry(const std::string& text, Problem& p) {
  static const std::map<std::string, Metric> metrics = {
      {"dot", Metric::kDot}, {"l1", Metric::kL1}, {"l2", Metric::kL2}};
  Match m{};
  std::string metric;
  int columns = 0, query_line = 0;
  std::istringstream words(text);
  words >> metric >> m.rows >> columns >> m.radius[0] >> m.radius[1] >> query_line;
  require(words && query_line >= 0 && metrics.count(metric), text, "is not a match's geometry");
  for (int a = 0; a < 2; ++a) {
    const int extent = a == 0 ? m.rows : columns;
    require(extent <= 1 << 24 && in_range(m.radius[a], larger(extent, 0) / 2), "the window",
            "does not fit its image");
    m.lowest[a] = m.radius[a], m.highest[a] = extent - 1 - m.radius[a];
  }
  require(int64_t{m.rows} * columns == p.keys, "the image", "differs from the arrays'");
  p.metric = metrics.at(metric);
  m.columns = Divisor(columns), m.pixels = p.keys;
  m.height = 2 * m.radius[0] + 2, m.width = Divisor(2 * m.radius[1] + 2);
  m.slots = m.height * m.width.value();
  m.heads = Divisor(p.heads), m.key_heads = Divisor(p.key_heads), m.group = p.group;
  m.pairs = to_int(to_int(int64_t{p.queries} * p.heads, "query") * int64_t{m.slots}, "the pairs");
  m.bands[0] = Bands(p.queries * p.heads, query_line, p.heads);
  m.bands[1] = Bands(to_int(int64_t{p.keys} * p.key_heads, "key"), columns, p.key_heads);
  return m;
}

}  // namespace

MatchTask decode_match(const Reader& in, Arena& arena, bool on_gpu) {
  const Pass pass = in.call.operation == "match_forward" ? Pass::kForward : Pass::kBackward;
  Problem p = decode_features(in);
  Match m = decode_geometry(in.call.geometry, p);
  m.centers = in["centers"], m.d_centers = in["d_centers"];
  p.pairs = in.pairs(pass == Pass::kForward ? "weights" : "d_weights", p.queries, m.slots);
  p.make_heads_tokens();

  const auto integers = [&](int64_t count) { return arena.array(p.batch, count, sizeof(int)); };
  if (pass == Pass::kBackward) m.cells = integers(p.queries);
  if (!in.has("d_key")) return {pass, p, m};
  m.cell_order = integers(p.queries), m.sorted_cells = integers(p.queries);
  m.pair_offsets = integers(p.keys + int64_t{1}), m.cell_offsets = integers(p.keys + int64_t{1});
  // First for the sort, and then for the splits of the keys that many queries see.
  const int64_t rows = int64_t{p.batch.size} * p.queries;
  if (on_gpu)
    p.workspace = arena.bytes(
        larger(gpu::SortPlan(p.queries, p.keys).workspace_bytes(p.batch.size, p.queries),
               rows * p.dim * size_of(p.dtype) / 2));

  // The slots' terms may take twice the queries' bytes, and always fit for a radius of 1.
  const int real_bytes = size_of(real_of(p.dtype));
  const int64_t term_bytes = int64_t{2} * real_bytes * m.slots;
  if (on_gpu && (m.slots <= 16 || term_bytes <= int64_t{2} * p.dim * size_of(p.dtype)))
    p.slot_terms = arena.array_if_free(p.batch, p.queries, static_cast<int>(term_bytes));
  if (p.slot_terms) return {pass, p, m};
  p.row_terms = arena.array(p.batch, p.queries, 2 * kCorners * real_bytes);
  p.lse_lo = arena.array(p.batch, p.queries, kCorners * real_bytes);
  return {pass, p, m};
}

}  // namespace jaxknn
