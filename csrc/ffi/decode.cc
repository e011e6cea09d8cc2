#include "ffi/decode.h"

#include <numeric>
#include <sstream>

#include "ffi/reader.h"

namespace jaxknn {
namespace {

constexpr auto kMayShare = Reader::kMayShare;
constexpr auto kWhole = Reader::kWhole;
// As in jaxknn/_checks.py.
constexpr int64_t kMaxFeatures = 1 << 22, kMaxAxis = 1 << 30, kMaxSlots = 1 << 24;

Pass decode_pass(const std::string& operation) {
  static const std::map<std::string, Pass> passes = {{"attention_forward", Pass::kForward},
                                                     {"attention_backward", Pass::kBackward},
                                                     {"scores", Pass::kScores},
                                                     {"aggregate", Pass::kAggregate},
                                                     {"aggregate_to_keys", Pass::kAggregateToKeys}};
  require(passes.count(operation), operation, "is not an operation");
  return passes.at(operation);
}

Table decode_table(const Reader& in, const Problem& p, bool transposed) {
  Table table{};
  const int slots = in.extent("indices", 1);
  table.slots = Divisor(slots);
  table.keys = p.keys;
  table.pairs = to_int(int64_t{p.queries} * slots, "the table");
  table.indices = in.operand("indices", DType::kInt32, {p.queries, slots}, kMayShare);
  if (transposed) {
    table.key_offsets = in.operand("key_offsets", DType::kInt32, {p.keys + int64_t{1}}, kMayShare);
    table.key_order = in.operand("key_order", DType::kInt32, {table.pairs}, kMayShare);
  }
  return table;
}

Edges decode_edges(const Reader& in, const Problem& p, bool by_key) {
  Edges edges{};
  edges.pairs = in.extent("receivers", 0);
  const auto sorted = [&](const std::string& side, const char* others, int tokens) {
    return Edges::Sorted{
        in.operand(side + "_offsets", DType::kInt32, {tokens + int64_t{1}}, kMayShare),
        in.operand(side + "_order", DType::kInt32, {edges.pairs}, kMayShare),
        in.operand(others, DType::kInt32, {edges.pairs}, kMayShare), tokens};
  };
  edges.senders = in.operand("senders", DType::kInt32, {edges.pairs}, kMayShare);
  edges.receivers = in.operand("receivers", DType::kInt32, {edges.pairs}, kMayShare);
  edges.by[0] = sorted("query", "sorted_senders", p.queries);
  edges.by[1] =
      by_key ? sorted("key", "sorted_receivers", p.keys) : Edges::Sorted{{}, {}, {}, p.keys};
  return edges;
}

// From "window" and, for each axis, its queries, keys, size, dilation, stride, causal and periodic.
Window decode_window(const Reader& in, const Problem& p, std::istream& words) {
  Window window{};
  int64_t queries = 1, keys = 1, slots = 1;
  for (WindowAxis& axis : window.axes) {
    int length = 0, key_length = 0, size = 0, dilation = 0, stride = 0, causal = 0, periodic = 0;
    words >> length >> key_length >> size >> dilation >> stride >> causal >> periodic;
    const bool is_dense =
        size == key_length && dilation == 1 && stride == 1 && !causal && !periodic;
    const bool fits =
        0 < stride && stride <= size && 0 < dilation && int64_t{size} * dilation <= key_length;
    require(words && fits && 0 < length && length <= kMaxAxis &&
                (length == key_length || is_dense) &&
                !(periodic && (causal || length % (stride * dilation) != 0)) &&
                (slots *= size) <= kMaxSlots,
            "the window", "does not fit its grid");
    queries = to_int(queries * length, "the grid"), keys = to_int(keys * key_length, "the grid");
    axis = WindowAxis(length, key_length, size, dilation, stride, causal, periodic);
  }
  require(queries == p.queries && keys == p.keys, "the grid", "differs from the arrays'");
  window.key_mask = in.optional("key_mask", DType::kBool, {p.keys}, kMayShare);
  window.relative = in.has("position_bias");
  window.complete();
  return window;
}

void decode_position_bias(const Reader& in, const Window& window, Problem& p) {
  const Reader::Shape shape = {p.heads, window.offsets};
  p.bias = {in.operand("position_bias", real_of(p.dtype), shape, kMayShare), 0, 1, window.offsets};
  p.d_position_bias = in.optional("d_position_bias", real_of(p.dtype), shape, kWhole);
}

// The geometry's last word is their number.
void decode_extra_keys(const Reader& in, Pass pass, std::istream& words, Problem& p) {
  ExtraKeys& extra = p.extra;
  const int rows = in.extent("extra_key", 0);
  require(words >> extra.keys && 0 < extra.keys &&
              extra.keys <= smaller<int64_t>(rows, kMaxSlots) && rows % extra.keys == 0 &&
              p.queries % (extra.runs = rows / extra.keys) == 0,
          "extra_key", "does not fit the queries");
  const Reader::Shape keys = {rows, p.key_heads, p.dim}, values = {rows, p.key_heads, p.value_dim};
  extra.key = in.operand("extra_key", p.dtype, keys, kMayShare);
  extra.value = in.operand("extra_value", p.dtype, values, kMayShare);
  if (pass == Pass::kForward) return;
  extra.d_key = in.operand("d_extra_key", p.dtype, keys, kWhole);
  extra.d_value = in.operand("d_extra_value", p.dtype, values, kWhole);
}

// Weights, a bias and its gradient are stored either like the features or like their sums.
PairOperand decode_pairs(const Reader& in, const std::string& name, const Problem& p,
                         const Reader::Shape& pairs, Reader::Sharing sharing) {
  if (!in.has(name)) return {};
  const DType dtype = in.buffer(name).dtype == p.dtype ? p.dtype : real_of(p.dtype);
  return in.pairs(name, dtype, pairs, sharing);
}

void decode_fused(const Reader& in, Pass pass, const Reader::Shape& pairs, Problem& p) {
  const DType real = real_of(p.dtype);
  const Reader::Shape rows = {p.queries, p.heads};
  const Reader::Shape outputs = {p.queries, p.heads, p.value_dim};
  const Reader::Shape values = {p.keys, p.key_heads, p.value_dim};
  // The backward pass may be batched over cotangents alone, as in a Jacobian.
  const auto saved = pass == Pass::kForward ? kWhole : kMayShare;
  p.value = in.operand("value", p.dtype, values, kMayShare);
  p.scale = in.operand("scale", real, {}, kMayShare);
  p.bias = decode_pairs(in, "bias", p, pairs, kMayShare);
  p.output = in.operand("output", p.dtype, outputs, saved);
  p.logsumexp = in.operand("logsumexp", real, rows, saved);
  if (in.has("bias") || in.has("position_bias"))
    p.residue = in.operand("residue", real, rows, saved);
  if (pass == Pass::kForward) return;

  p.d_output = in.operand("d_output", p.dtype, outputs, kMayShare);
  p.d_logsumexp = in.optional("d_logsumexp", real, rows, kMayShare);
  p.d_query = in.operand("d_query", p.dtype, {p.queries, p.heads, p.dim}, kWhole);
  p.d_key = in.operand("d_key", p.dtype, {p.keys, p.key_heads, p.dim}, kWhole);
  p.d_value = in.operand("d_value", p.dtype, values, kWhole);
  p.d_scale = in.optional("d_scale", real, {p.queries, p.heads, 3}, kWhole);
  p.d_bias = decode_pairs(in, "d_bias", p, pairs, kWhole);
  p.row_terms = in.operand("row_terms", real, {p.queries, p.heads, 2}, kWhole);
}

std::vector<Operand> results_of(Pass pass, const Problem& p) {
  if (pass == Pass::kForward) return {p.output, p.logsumexp, p.residue};
  if (pass == Pass::kBackward) return {p.d_query, p.d_key, p.d_value, p.d_scale, p.d_bias};
  return {pass == Pass::kScores ? p.pairs : pass == Pass::kAggregate ? p.query : p.key};
}

// The arrays under each seal, in the order of its rows: as in jaxknn/_table.py and _edges.py.
using Sealed = std::map<std::string, std::vector<std::string>>;
const Sealed kSealedInTable = {{"key_seal", {"indices", "key_offsets", "key_order"}}};
const Sealed kSealedInEdges = {
    {"query_seal", {"senders", "receivers", "query_offsets", "query_order", "sorted_senders"}},
    {"key_seal", {"key_offsets", "key_order", "sorted_receivers"}}};

Seal decode_seal(const Reader& in, const Sealed& sealed, const std::vector<Operand>& results) {
  Seal seal{};
  seal.batch = in.batch();
  for (const auto& [name, rows] : sealed) {
    if (!in.has(name)) continue;
    if (seal.chunks == 0) seal.chunks = clamp(in.extent(name, 1), 1, 4096);
    const int count = static_cast<int>(rows.size());
    const Operand checksums = in.operand(name, DType::kInt32, {count, seal.chunks}, kMayShare);
    for (int row = 0; row < count; ++row) {
      const Reader::Shape shape = in.core_shape(rows[row]);
      const int64_t words =
          std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies());
      seal.arrays[seal.array_count++] = {in.operand(rows[row], DType::kInt32, shape, kMayShare),
                                         checksums, static_cast<uint32_t>(words), row};
    }
  }
  for (const Operand& result : results) {
    if (result) seal.results[seal.result_count++] = result;
  }
  return seal;
}

}  // namespace

Problem decode_features(const Reader& in, Pass pass) {
  Problem p{};
  p.batch = in.batch();
  p.workspace = in.workspace();
  p.dtype = in.buffer("query").dtype;
  p.queries = in.extent("query", 0);
  p.heads = in.extent("query", 1);
  p.dim = in.extent("query", 2);
  p.keys = in.extent("key", 0);
  p.key_heads = in.extent("key", 1);
  p.value_dim = in.has("value") ? in.extent("value", 2) : p.dim;
  require(p.heads > 0 && p.key_heads > 0 && p.heads % p.key_heads == 0, "key",
          "must have heads that divide the query's");
  require(p.dim > 0 && p.value_dim > 0, "dim", "must be positive");
  require(int64_t{p.heads} * larger(p.dim, p.value_dim) <= kMaxFeatures, "heads * dim",
          "is too large");
  p.group = Divisor(p.heads / p.key_heads);
  p.query = in.operand("query", p.dtype, {p.queries, p.heads, p.dim},
                       pass == Pass::kAggregate ? kWhole : kMayShare);
  p.key = in.operand("key", p.dtype, {p.keys, p.key_heads, p.dim},
                     pass == Pass::kAggregateToKeys ? kWhole : kMayShare);
  return p;
}

AttentionTask decode_attention(const Call& call) {
  const Reader in(call);
  const Pass pass = decode_pass(call.operation);
  Problem p = decode_features(in, pass);
  std::istringstream words(call.geometry);
  std::string kind;
  words >> kind;

  Geometry geometry;
  Reader::Shape pairs = {p.queries, 0, p.heads};
  const bool by_key = pass == Pass::kBackward || pass == Pass::kAggregateToKeys;
  if (kind == "edges") {
    pairs = {1, geometry.emplace<Edges>(decode_edges(in, p, by_key)).pairs, p.heads};
  } else if (kind == "table") {
    pairs[1] = geometry.emplace<Table>(decode_table(in, p, by_key)).slots.value();
  } else {
    require(kind == "window", kind, "is not a geometry");
    pairs[1] = geometry.emplace<Window>(decode_window(in, p, words)).slots;
  }

  if (in.has("turns")) {
    p.turn_words = in.extent("turns", 0);
    p.turns = in.operand("turns", DType::kInt32, {p.turn_words}, kWhole);
  }
  if (is_fused(pass)) {
    decode_fused(in, pass, pairs, p);
  } else if (pass == Pass::kScores) {
    p.pairs = in.pairs("pairs", real_of(p.dtype), pairs, kWhole);
  } else {
    require(in.has("pairs"), "pairs", "is missing");
    p.pairs = decode_pairs(in, "pairs", p, pairs, kMayShare);
  }
  if (const Window* window = std::get_if<Window>(&geometry)) {
    require(!in.has("bias"), "bias", "does not go with a window");
    if (window->relative) decode_position_bias(in, *window, p);
    if (in.has("extra_key")) decode_extra_keys(in, pass, words, p);
  }
  const Sealed& sealed = kind == "edges" ? kSealedInEdges : kSealedInTable;
  return {pass, p, geometry, decode_seal(in, sealed, results_of(pass, p))};
}

Transposition decode_transposition(const Call& call) {
  const Reader in(call);
  const int queries = in.extent("indices", 0), slots = in.extent("indices", 1);
  Transposition t{};
  t.tables = in.batch().size;
  t.pairs = to_int(int64_t{queries} * slots, "the table");
  const Reader::Shape offsets = in.core_shape("key_offsets");
  t.keys = to_int(offsets.empty() ? -1 : offsets[0] - 1, "key_offsets");
  require(t.keys >= 0, "key_offsets", "is empty");
  t.indices = in.operand("indices", DType::kInt32, {queries, slots}, kWhole).at<const int>(0);
  t.offsets = in.operand("key_offsets", DType::kInt32, {t.buckets()}, kWhole).at<int>(0);
  t.order = in.operand("key_order", DType::kInt32, {t.pairs}, kWhole).at<int>(0);
  t.workspace = in.workspace();
  return t;
}

}  // namespace jaxknn
