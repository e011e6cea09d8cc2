#include "ffi/decode.h"

#include "ffi/reader.h"

namespace jaxknn {
namespace {

constexpr auto kMayShare = Reader::kMayShare;
constexpr auto kWhole = Reader::kWhole;
constexpr int64_t kMaxFeatures = 1 << 22;  // heads * dim, as in jaxknn/_checks.py

Pass decode_pass(const std::string& operation) {
  static const std::map<std::string, Pass> passes = {
      {"attention_forward", Pass::kForward},
      {"attention_backward", Pass::kBackward},
      {"scores", Pass::kScores},
      {"aggregate", Pass::kAggregate},
      {"aggregate_to_keys", Pass::kAggregateToKeys}};
  require(passes.count(operation), operation, "is not an operation");
  return passes.at(operation);
}

DType real_of(DType dtype) { return dtype == DType::kFloat64 ? dtype : DType::kFloat32; }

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

Table decode_table(const Reader& in, const Problem& p, bool transposed) {
  Table table{};
  const int slots = in.extent("indices", 1);
  table.slots = Divisor(slots);
  table.keys = p.keys;
  table.pairs = to_int(int64_t{p.queries} * slots, "the table");
  table.indices = in.operand("indices", DType::kInt32, {p.queries, slots}, kMayShare);
  if (transposed) {
    table.key_offsets = in.operand("key_offsets", DType::kInt32, {p.keys + 1}, kMayShare);
    table.key_order = in.operand("key_order", DType::kInt32, {table.pairs}, kMayShare);
  }
  return table;
}

// A bias and its gradient are stored either like the features or like their sums.
PairOperand decode_bias(const Reader& in, const std::string& name, const Problem& p, int slots,
                        Reader::Sharing sharing) {
  if (!in.has(name)) return {};
  const DType dtype = in.buffer(name).dtype == p.dtype ? p.dtype : real_of(p.dtype);
  return in.pairs(name, dtype, {p.queries, slots, p.heads}, sharing);
}

void decode_attention(const Reader& in, Pass pass, int slots, Problem& p) {
  const DType real = real_of(p.dtype);
  const Reader::Shape rows = {p.queries, p.heads};
  const Reader::Shape outputs = {p.queries, p.heads, p.value_dim};
  const Reader::Shape values = {p.keys, p.key_heads, p.value_dim};
  // The backward pass may be batched over cotangents alone, as in a Jacobian.
  const auto saved = pass == Pass::kForward ? kWhole : kMayShare;
  p.value = in.operand("value", p.dtype, values, kMayShare);
  p.scale = in.operand("scale", real, {}, kMayShare);
  p.bias = decode_bias(in, "bias", p, slots, kMayShare);
  p.output = in.operand("output", p.dtype, outputs, saved);
  p.logsumexp = in.operand("logsumexp", real, rows, saved);
  if (in.has("bias")) p.residue = in.operand("residue", real, rows, saved);
  if (pass == Pass::kForward) return;

  p.d_output = in.operand("d_output", p.dtype, outputs, kMayShare);
  p.d_logsumexp = in.optional("d_logsumexp", real, rows, kMayShare);
  p.d_query = in.operand("d_query", p.dtype, {p.queries, p.heads, p.dim}, kWhole);
  p.d_key = in.operand("d_key", p.dtype, {p.keys, p.key_heads, p.dim}, kWhole);
  p.d_value = in.operand("d_value", p.dtype, values, kWhole);
  p.d_scale = in.optional("d_scale", real, rows, kWhole);
  p.d_bias = decode_bias(in, "d_bias", p, slots, kWhole);
  p.row_terms = in.operand("row_terms", real, {p.queries, p.heads, 2}, kWhole);
}

}  // namespace

Gather decode_gather(const Call& call) {
  const Reader in(call);
  const Pass pass = decode_pass(call.operation);
  Problem p = decode_features(in, pass);
  require(call.geometry == "table", call.geometry, "is not a geometry");
  const Table table =
      decode_table(in, p, pass == Pass::kBackward || pass == Pass::kAggregateToKeys);
  const int slots = table.slots.value();
  if (pass == Pass::kForward || pass == Pass::kBackward) {
    decode_attention(in, pass, slots, p);
  } else {
    p.pairs = in.pairs("pairs", real_of(p.dtype), {p.queries, slots, p.heads},
                       pass == Pass::kScores ? kWhole : kMayShare);
  }
  return {pass, p, table};
}

Transposition decode_transposition(const Call& call) {
  const Reader in(call);
  const int queries = in.extent("indices", 0), slots = in.extent("indices", 1);
  Transposition t{};
  t.tables = in.batch().size;
  t.pairs = to_int(int64_t{queries} * slots, "the table");
  t.keys = in.extent("key_offsets", 0) - 1;
  require(t.keys >= 0, "key_offsets", "is empty");
  t.indices = in.operand("indices", DType::kInt32, {queries, slots}, kWhole).at<const int>(0);
  t.offsets = in.operand("key_offsets", DType::kInt32, {t.keys + 1}, kWhole).at<int>(0);
  t.order = in.operand("key_order", DType::kInt32, {t.pairs}, kWhole).at<int>(0);
  t.workspace = in.workspace();
  return t;
}

}  // namespace jaxknn
