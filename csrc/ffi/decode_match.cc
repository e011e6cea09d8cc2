#include <sstream>

#include "ffi/decode.h"
#include "ffi/reader.h"

namespace jaxknn {
namespace {

constexpr auto kMayShare = Reader::kMayShare;
constexpr auto kWhole = Reader::kWhole;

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

void make_heads_tokens(Problem& p) {
  for (Operand* array : {&p.query, &p.d_query, &p.output, &p.d_output}) {
    array->token_bytes /= p.heads;
  }
  for (Operand* array : {&p.key, &p.d_key, &p.value, &p.d_value}) array->token_bytes /= p.key_heads;
  p.queries *= p.heads, p.keys *= p.key_heads;
  p.heads = p.key_heads = 1, p.group = Divisor(1);
}

}  // namespace

MatchTask decode_match(const Call& call) {
  const Reader in(call);
  const Pass pass = call.operation == "match_forward" ? Pass::kForward : Pass::kBackward;
  Problem p = decode_features(in, pass);
  Match m = decode_geometry(call.geometry, p);
  const int keys = p.keys * p.key_heads;
  const DType real = real_of(p.dtype);
  const Reader::Shape rows = {p.queries, p.heads}, centers = {p.queries, p.heads, 2};
  const Reader::Shape outputs = {p.queries, p.heads, p.value_dim};
  const Reader::Shape values = {p.keys, p.key_heads, p.value_dim};
  const Reader::Shape pairs = {p.queries, m.slots, p.heads};
  p.value = in.operand("value", p.dtype, values, kMayShare);
  p.scale = in.operand("scale", real, {}, kMayShare);
  m.centers = in.operand("centers", real, centers, kMayShare);
  if (pass == Pass::kForward) {
    p.output = in.operand("output", p.dtype, outputs, kWhole);
    if (in.has("pairs")) p.pairs = in.pairs("pairs", p.dtype, pairs, kWhole);
  } else {
    p.d_output = in.operand("d_output", p.dtype, outputs, kMayShare);
    if (in.has("d_pairs")) p.pairs = in.pairs("d_pairs", p.dtype, pairs, kMayShare);
    p.d_query = in.operand("d_query", p.dtype, {p.queries, p.heads, p.dim}, kWhole);
    p.d_scale = in.optional("d_scale", real, {p.queries, p.heads, 3}, kWhole);
    p.row_terms = in.operand("row_terms", real, {p.queries, p.heads, 2 * kCorners}, kWhole);
    m.d_centers = in.operand("d_centers", real, centers, kWhole);
    m.cells = in.operand("cells", DType::kInt32, rows, kWhole);
  }
  if (in.has("d_key")) {
    p.d_key = in.operand("d_key", p.dtype, {p.keys, p.key_heads, p.dim}, kWhole);
    p.d_value = in.operand("d_value", p.dtype, values, kWhole);
    m.cell_order = in.operand("cell_order", DType::kInt32, rows, kWhole);
    m.sorted_cells = in.operand("sorted_cells", DType::kInt32, rows, kWhole);
    m.pair_offsets = in.operand("pair_offsets", DType::kInt32, {keys + int64_t{1}}, kWhole);
    m.cell_offsets = in.operand("cell_offsets", DType::kInt32, {keys + int64_t{1}}, kWhole);
  }
  make_heads_tokens(p);
  return {pass, p, m};
}

}  // namespace jaxknn
