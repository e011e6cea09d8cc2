#include "ffi/decode.h"

#include <sstream>

#include "cuda/transpose/plan.h"

namespace jaxknn {
namespace {

// As in jaxknn/_base/checks.py.
constexpr int64_t kMaxFeatures = 1 << 22;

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

// `rows_name` is the array that gets the further columns: the query or the output.
FeatureColumns decode_columns(const Reader& in, const Problem& p, const std::string& side,
                              const std::string& rows_name, int rows, int slots) {
  const std::string name = side + "_features", own = rows_name + "_columns";
  const bool is_backward = in.has("d_query"), is_key = side == "key";
  const auto goes_with_features = [&](const std::string& other, bool is_used) {
    require(in.has(other) == (is_used && in.has(name)), other, "comes with its features");
  };
  goes_with_features(own, is_key || !is_backward), goes_with_features("d_" + own, is_backward);
  goes_with_features(rows_name + "_kernel", is_key == is_backward);
  require(!in.has("d_" + name) || (in.has(name) && in.has("d_key")), "d_" + name,
          "comes with its features and d_key");
  if (!in.has(name)) return {};
  const int count = in.count(side + "_f");
  require(0 < count && count <= FeatureColumns::kMost && !p.has_pair_terms() &&
              larger(p.dim, p.value_dim) <= FeatureColumns::kMostDim && size_of(p.dtype) <= 4,
          name, "do not fit the fused kernels");
  return {count,
          in.pair_rows(name, rows, slots),
          in.pair_rows("d_" + name, rows, slots),
          in[own],
          in["d_" + own],
          in[rows_name + "_kernel"]};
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
  std::istringstream words(in.call.geometry);
  std::string kind;
  words >> kind;
  require(kind == "window" ? !in.has("bias")
                           : !in.has("position_bias") && !in.has("key_labels") && !in.has("frames"),
          kind, "does not go with that bias or mask");

  const Geometry geometry = decode_geometry(in, p, kind, by_key, words);
  const Edges* const edges = std::get_if<Edges>(&geometry);
  const Window* const window = std::get_if<Window>(&geometry);
  const int rows = edges ? 1 : p.queries;
  const int slots = edges ? edges->pairs : window ? window->slots : in.count("slots");
  if (is_fused(pass)) decode_settings(words, p), decode_pair_terms(in, rows, slots, p);
  p.key_columns = decode_columns(in, p, "key", "query", rows, slots);
  p.value_columns = decode_columns(in, p, "value", "output", rows, slots);
  const bool is_listed = kind == "table" || kind == "edges";
  require(is_listed || !(p.has_pair_terms() || p.has_columns()), kind,
          "takes no pair features or additive score");
  p.dropout_seeds = in["dropout_seeds"];
  require(p.mods.weight.applies == in.has("dropout_seeds"), "dropout_seeds", "go with a rate");
  if (p.mods.score.applies) p.options = Options::kAll;
  p.pairs = in.pairs("pairs", rows, slots);
  p.bias = in.pairs("bias", rows, slots), p.d_bias = in.pairs("d_bias", rows, slots);
  require(pass != Pass::kScores || !p.pairs.narrow, "pairs", "has the wrong dtype");
  if (in.has("position_bias")) p.bias = {in["position_bias"], 0, 1, in.count("offsets")};
  p.d_position_bias = in["d_position_bias"];

  AttentionTask task = {pass, p, geometry, {}, {}, {}, 0};
  decode_seals(in, task);
  take_workspace(in, task, int64_t{rows} * slots, arena, on_gpu);
  return task;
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
  if (on_gpu)
    t.workspace = arena.bytes(gpu::SortPlan(t.pairs, t.keys).workspace_bytes(t.tables, t.pairs));
  return t;
}

}  // namespace jaxknn
