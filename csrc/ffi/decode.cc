#include "ffi/decode.h"

#include <sstream>

#include "cuda/choice.h"
#include "cuda/device/sort.h"
#include "cuda/gather/reordering.h"

namespace jaxknn {
namespace {

// As in jaxknn/_base/checks.py.
constexpr int64_t kMaxFeatures = 1 << 22, kMaxAxis = 1 << 30, kMaxSlots = 1 << 24;

Table decode_table(const Reader& in, const Problem& p, bool by_key) {
  const int slots = in.count("slots"), pairs = to_int(int64_t{p.queries} * slots, "the table");
  in.expect("pairs", pairs);
  Table table = {in.needed("indices"), {}, {}, Divisor(slots), p.keys, pairs};
  if (by_key)
    table.key_offsets = in.needed("key_offsets"), table.key_order = in.needed("key_order");
  return table;
}

Edges decode_edges(const Reader& in, const Problem& p, bool by_key) {
  const auto sorted = [&](const std::string& side, const char* others, int tokens) {
    return Edges::Sorted{in.needed(side + "_offsets"), in.needed(side + "_order"),
                         in.needed(others), tokens};
  };
  return {{sorted("query", "sorted_senders", p.queries),
           by_key ? sorted("key", "sorted_receivers", p.keys) : Edges::Sorted{{}, {}, {}, p.keys}},
          in.needed("senders"),
          in.needed("receivers"),
          in.count("pairs")};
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
  window.key_mask = in["key_mask"];
  window.relative = in.has("position_bias");
  window.complete();
  in.expect("offsets", window.offsets);
  return window;
}

// From what follows the geometry: pairs of a name and a number, as in jaxknn/reference/hooks.py.
void decode_settings(std::istream& words, Problem& p) {
  for (std::string name; words >> name;) {
    double number = 0;
    words >> number;
    if (name == "soft_cap" && number > 0) {
      p.mods.score = ScoreMod::of(number);
    } else if (name == "dropout_rate" && 0 < number && number < 1) {
      p.mods.weight = WeightMod::of(number);
    } else {
      require(name == "negative_slope", name, "is not a valid setting");
      p.negative_slope = Setting(number);
    }
  }
}

void decode_pair_terms(const Reader& in, int rows, int slots, Problem& p) {
  const auto rows_of = [&](const std::string& prefix, const char* side) {
    return in.pair_rows(prefix + (in.has("pair_both") ? "both" : side), rows, slots);
  };
  p.pair_key = rows_of("pair_", "key"), p.d_pair_key = rows_of("d_pair_", "key");
  p.pair_value = rows_of("pair_", "value"), p.d_pair_value = rows_of("d_pair_", "value");
  p.pair_stride = rows == 1 ? 0 : slots;
  p.vector = in["vector"], p.d_vector = in["d_vector"];
  require(!in.has("pair_both") || p.dim == p.value_dim, "pair_both", "does not fit the value");
  require(in.has("d_key") || !(p.d_vector || p.d_pair_key || p.d_pair_value), "d_key",
          "must come with the gradients of pair terms");
  require(!p.has_pair_terms() || p.heads == p.key_heads, "key", "must have the query's heads");
}

// `own` is the buffer with the further columns of the query or the output.
FeatureColumns decode_columns(const Reader& in, const Problem& p, const std::string& side,
                              const std::string& own, int rows, int slots) {
  const std::string name = side + "_features";
  const bool is_backward = in.has("d_query");
  require(in.has(own) == in.has(name) && in.has("d_" + own) == (is_backward && in.has(name)), own,
          "comes with its features");
  require(!in.has("d_" + name) || (in.has(name) && in.has("d_key")), "d_" + name,
          "comes with its features and d_key");
  if (!in.has(name)) return {};
  const int count = in.count(side + "_f");
  require(0 < count && count <= FeatureColumns::kMost && !p.has_pair_terms() &&
              larger(p.dim, p.value_dim) <= FeatureColumns::kMostDim && size_of(p.dtype) <= 4,
          name, "do not fit the fused kernels");
  return {count, in.pair_rows(name, rows, slots), in.pair_rows("d_" + name, rows, slots), in[own],
          in["d_" + own]};
}

// The arrays under each seal, in the order of its rows: as in jaxknn/_neighborhoods/.
using Sealed = std::map<std::string, std::vector<std::string>>;
const Sealed kSealedInTable = {{"key_seal", {"indices", "key_offsets", "key_order"}}};
const Sealed kSealedInEdges = {
    {"query_seal", {"senders", "receivers", "query_offsets", "query_order", "sorted_senders"}},
    {"key_seal", {"key_offsets", "key_order", "sorted_receivers"}}};

// For a pass that reads no order by query.
const Sealed kSealedInEdgesByKey = {{"query_seal", {"senders", "receivers"}},
                                    {"key_seal", kSealedInEdges.at("key_seal")}};

Seal decode_seal(const Reader& in, const Sealed& sealed) {
  Seal seal{};
  seal.batch = in.batch, seal.chunks = in.count("chunks");
  for (const auto& [name, rows] : sealed) {
    for (int row = 0; in.has(name) && row < static_cast<int>(rows.size()); ++row) {
      uint32_t words = 1;
      const Operand array = in.needed(rows[row]);
      for (int64_t length : in.core_shape(rows[row])) words *= length;
      seal.arrays[seal.array_count++] = {array, in[name], words, row};
    }
  }
  for (const std::string& name : in.results) {
    if (const Operand result = in[name]) seal.results[seal.result_count++] = result;
  }
  return seal;
}

// Room for partial sums of a position bias's gradient: no more than the query takes, but one at
// least.
int64_t bias_parts_bytes(const Problem& p, int64_t offsets) {
  const int64_t part = offsets * size_of(real_of(p.dtype)), row = p.dim * size_of(p.dtype);
  return int64_t{p.batch.size} * p.heads * part *
         larger<int64_t>(p.queries * row / larger(part, 8 * row), 1);
}

// Room for the CUDA gathers to reorder the tokens, and to sum long rows in splits.
void take_gather_scratch(Problem& p, int64_t pairs, bool has_long_rows, Arena& arena) {
  // With fewer pairs than that, reordering never pays.
  p.reordering_words =
      static_cast<int>(smaller(gpu::Reordering::words_for(larger(p.queries, p.keys)), pairs));
  p.reordering = arena.array(p.batch, p.reordering_words, sizeof(int));
  if (has_long_rows) p.workspace = arena.bytes(smaller<int64_t>(p.batch.size * pairs, 1 << 19) * 8);
}

}  // namespace

Problem decode_features(const Reader& in) {
  Problem p{};
  p.batch = in.batch, p.dtype = in.dtype, p.options = in.options, p.alignment = in.alignment;
  p.queries = in.count("queries"), p.heads = in.count("heads"), p.dim = in.count("dim");
  p.keys = in.count("keys"), p.key_heads = in.count("key_heads");
  p.value_dim = in.has("value") ? in.count("value_dim") : p.dim;
  require(p.heads > 0 && p.key_heads > 0 && p.heads % p.key_heads == 0, "key",
          "must have heads that divide the query's");
  require(p.dim > 0 && p.value_dim > 0, "dim", "must be positive");
  require(int64_t{p.heads} * larger(p.dim, p.value_dim) <= kMaxFeatures, "heads * dim",
          "is too large");
  p.group = Divisor(p.heads / p.key_heads);
  p.query = in["query"], p.key = in["key"], p.value = in["value"], p.output = in["output"];
  p.d_query = in["d_query"], p.d_key = in["d_key"], p.d_value = in["d_value"];
  p.d_output = in["d_output"], p.scale = in["scale"], p.d_scale = in["d_scale"];
  p.logsumexp = in["logsumexp"], p.d_logsumexp = in["d_logsumexp"];
  require(in.has("d_key") == in.has("d_value"), "d_key", "comes with d_value");
  p.lse_lo = in["lse_lo"], p.prior_excess = in["prior_excess"], p.excess = in["excess"];
  require(!in.has("excess") || in.has("d_scale") || size_of(p.dtype) == 2, "excess",
          "is summed only for d_scale or 16-bit features");
  return p;
}

AttentionTask decode_attention(const Reader& in, Arena& arena, bool on_gpu) {
  static const std::map<std::string, Pass> passes = {{"attention_forward", Pass::kForward},
                                                     {"attention_backward", Pass::kBackward},
                                                     {"scores", Pass::kScores},
                                                     {"aggregate", Pass::kAggregate},
                                                     {"aggregate_to_keys", Pass::kAggregateToKeys},
                                                     {"pool_max", Pass::kPool},
                                                     {"pool_min", Pass::kPool},
                                                     {"pick", Pass::kPick},
                                                     {"pick_to_keys", Pass::kPickToKeys}};
  const Pass pass = passes.at(in.call.operation);
  const bool by_key = in.has("d_key") || is_to_keys(pass);
  Problem p = decode_features(in);
  if (is_pooling(pass)) {  // every column is on its own, so a token is one row
    require(p.heads == p.key_heads, "key", "must have the result's heads");
    p.dim = p.value_dim = p.heads * p.dim, p.heads = p.key_heads = 1;
    p.winners = in["winners"], p.sign = in.call.operation == "pool_min" ? -1 : 1;
  }
  in.expect("query_bounds", p.queries + int64_t{1}), in.expect("key_bounds", p.keys + int64_t{1});
  std::istringstream words(in.call.geometry);
  std::string kind;
  words >> kind;
  require(kind == "window" ? !in.has("bias") : !in.has("position_bias") && !in.has("key_mask"),
          kind, "does not go with that bias or mask");

  Geometry geometry;
  int rows = p.queries, slots;
  if (kind == "edges") {
    rows = 1, slots = geometry.emplace<Edges>(decode_edges(in, p, by_key)).pairs;
  } else if (kind == "table") {
    slots = geometry.emplace<Table>(decode_table(in, p, by_key)).slots.value();
  } else {
    require(kind == "window", kind, "is not a geometry");
    slots = geometry.emplace<Window>(decode_window(in, p, words)).slots;
  }
  if (is_fused(pass)) decode_settings(words, p), decode_pair_terms(in, rows, slots, p);
  p.key_columns = decode_columns(in, p, "key", "query_columns", rows, slots);
  p.value_columns = decode_columns(in, p, "value", "output_columns", rows, slots);
  require(kind != "window" || !(p.has_pair_terms() || p.has_columns()), kind,
          "takes no pair features or additive score");
  p.dropout_seeds = in["dropout_seeds"];
  require(p.mods.weight.applies == in.has("dropout_seeds"), "dropout_seeds", "go with a rate");
  if (p.mods.score.applies) p.options = Options::kAll;
  p.pairs = in.pairs("pairs", rows, slots);
  p.bias = in.pairs("bias", rows, slots), p.d_bias = in.pairs("d_bias", rows, slots);
  require(pass != Pass::kScores || !p.pairs.narrow, "pairs", "has the wrong dtype");
  if (in.has("position_bias")) p.bias = {in["position_bias"], 0, 1, in.count("offsets")};
  p.d_position_bias = in["d_position_bias"];

  const bool may_tile = on_gpu && kind == "window" && is_fused(pass);
  if (may_tile) p.leak_flag = arena.take<int>(1);
  if (pass == Pass::kBackward) {
    const int bytes = may_tile ? sizeof(TileTerms) : 2 * size_of(real_of(p.dtype));
    p.row_terms = arena.array(p.batch, p.queries, p.heads * bytes);
    if (p.has_columns())
      p.pair_dots = arena.array(p.batch, rows * slots, p.heads * sizeof(PairDots));
    if (may_tile && larger(p.dim, p.value_dim) > gpu::kSm90MaxDimForTwoSums)
      p.own_logsumexp = arena.array(p.batch, p.queries, p.heads * sizeof(float));
  }
  if (p.d_position_bias) p.workspace = arena.bytes(bias_parts_bytes(p, in.extent("offsets")));
  if (on_gpu && kind != "window")
    take_gather_scratch(p, int64_t{rows} * slots, by_key || kind == "edges", arena);
  const Sealed& in_edges = is_to_keys(pass) ? kSealedInEdgesByKey : kSealedInEdges;
  return {pass, p, geometry, decode_seal(in, kind == "edges" ? in_edges : kSealedInTable)};
}

Transposition decode_transposition(const Reader& in, Arena& arena, bool on_gpu) {
  Transposition t = {in.batch.size,
                     to_int(in.count("queries") * in.extent("slots"), "the table"),
                     to_int(in.extent("key_bounds") - 1, "key_offsets"),
                     in["indices"].at<const int>(0),
                     in["key_offsets"].at<int>(0),
                     in["key_order"].at<int>(0),
                     {}};
  require(t.keys >= 0 && (t.tables == 1 || !in.is_shared("indices")), "indices",
          "do not fit their orders");
  in.expect("pairs", t.pairs);
  if (on_gpu) t.workspace = arena.bytes(gpu::Sort::workspace_bytes(int64_t{t.tables} * t.pairs));
  return t;
}

}  // namespace jaxknn
