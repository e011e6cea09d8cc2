// The one declaration of every operation's buffers. The handler checks each call against it, and
// Python takes from it the results' shapes and which axes can be sharded.
#pragma once

#include <map>
#include <string>
#include <tuple>

namespace jaxknn {

// An exported function holds calls, with their workspaces' sizes. Raise this with any change to
// what a call means, so that the handler refuses the old ones.
inline constexpr int kCallFormat = 4;

// A buffer's dtype, whether it is an option, and its axes after the batch.
//
// `feature` is the features' dtype, `real` that of their sums, and `pair` either. The leaner builds
// of the kernels never see an option. Axes of one name are equally long throughout a call.
using BufferSpec = std::tuple<std::string, bool, std::string>;

// The gradient `d_x` is declared like `x`, unless it stands here.
inline const std::map<std::string, BufferSpec> kBuffers = {
    {"query", {"feature", false, "queries heads dim"}},
    {"key", {"feature", false, "keys key_heads dim"}},
    {"value", {"feature", false, "keys key_heads value_dim"}},
    {"output", {"feature", false, "queries heads value_dim"}},
    {"scale", {"real", false, ""}},
    {"d_scale", {"real", true, "queries heads"}},  // each row's share
    {"logsumexp", {"real", false, "queries heads"}},
    {"lse_lo", {"real", false, "queries heads"}},
    {"prior_excess", {"real", false, "queries heads"}},
    {"excess", {"real", false, "queries heads"}},
    {"position_bias", {"real", true, "heads offsets"}},
    {"dropout_seeds", {"int32", true, "queries heads"}},
    {"winners", {"int32", false, "queries heads dim"}},
    {"vector", {"real", true, "heads dim"}},
    {"d_vector", {"feature", true, "keys key_heads dim"}},  // each key's share
    {"centers", {"real", false, "queries heads 2"}},
    // Per-pair arrays. For edges they are [1, edges, heads], and an operand's axes may broadcast.
    {"bias", {"pair", true, "queries slots heads"}},
    {"pairs", {"pair", false, "queries slots heads"}},
    {"weights", {"feature", false, "queries slots heads"}},
    {"pair_key", {"feature", true, "queries slots heads dim"}},
    {"pair_value", {"feature", true, "queries slots heads value_dim"}},
    {"pair_both", {"feature", true, "queries slots heads dim"}},  // one array as the two
    // Neighborhoods.
    {"key_mask", {"bool", false, "keys"}},
    {"indices", {"int32", false, "queries slots"}},
    {"senders", {"int32", false, "pairs"}},
    {"receivers", {"int32", false, "pairs"}},
    {"query_offsets", {"int32", false, "query_bounds"}},
    {"query_order", {"int32", false, "pairs"}},
    {"sorted_senders", {"int32", false, "pairs"}},
    {"query_seal", {"int32", false, "5 chunks"}},
    {"key_offsets", {"int32", false, "key_bounds"}},
    {"key_order", {"int32", false, "pairs"}},
    {"sorted_receivers", {"int32", false, "pairs"}},
    {"key_seal", {"int32", false, "3 chunks"}},
    // Search.
    {"points", {"feature", false, "points axes"}},
    {"queries", {"feature", false, "queries axes"}},
    {"box", {"feature", false, "axes"}},
    {"radius", {"feature", false, ""}},
    {"segment_ids", {"int32", false, "points"}},
    {"query_segment_ids", {"int32", false, "queries"}},
    {"sample_segment_ids", {"int32", false, "samples"}},
    {"run_starts", {"int32", false, "sample_bounds"}},
    {"distances", {"feature", false, "queries slots"}},
    {"neighbors", {"int32", false, "queries slots"}},
    {"counts", {"int32", false, "queries"}},
    {"samples", {"int32", false, "samples"}},
    {"order", {"int32", false, "points"}},
};

// An operation's operands and results, with "?" after the optional ones, and a bound on its
// workspace for when the shapes are symbolic.
//
// The bound is in bytes for each batch entry, beside kFixedWorkspace. It is a sum of products of
// numbers, axes and buffers, where a buffer counts as 1 and whatever the call lacks as 0.
using OperationSpec = std::tuple<std::string, std::string, std::string>;

inline constexpr int kFixedWorkspace = (1 << 22) + (1 << 16);

inline const std::map<std::string, OperationSpec> kOperations = [] {
  const std::string by_query =
      " key_mask? indices? senders? receivers? query_offsets? query_order? sorted_senders? "
      "query_seal?";
  const std::string by_key = by_query + " key_offsets? key_order? sorted_receivers? key_seal?";
  const std::string fused =
      "query key value scale bias? position_bias? dropout_seeds? pair_key? pair_value? pair_both? "
      "vector?";
  const std::string match = "query key value centers scale";
  const std::string gather = "4 queries slots indices + 4 pairs senders";
  const std::string tree = "300 points + 8 points axes + 600 axes + 16384";
  return std::map<std::string, OperationSpec>{
      {"transpose", {"indices", "key_offsets key_order", "13 queries slots"}},
      {"attention_forward", {fused + by_query, "output logsumexp lse_lo?", gather}},
      {"attention_backward",
       {fused + " output logsumexp lse_lo d_output d_logsumexp? prior_excess?" + by_key,
        "d_query d_key? d_value? d_scale? d_bias? d_position_bias? excess? d_pair_key? "
        "d_pair_value? d_pair_both? d_vector?",
        gather + " + 20 queries heads + 8 queries heads dim position_bias + 8 heads offsets"}},
      {"scores", {"query key" + by_query, "pairs", gather}},
      {"aggregate", {"pairs key" + by_query, "query", gather}},
      {"aggregate_to_keys", {"pairs query" + by_key, "key", gather}},
      {"pool_max", {"key" + by_query, "query winners?", gather}},
      {"pool_min", {"key" + by_query, "query winners?", gather}},
      {"pick", {"key winners" + by_query, "query", gather}},
      {"pick_to_keys", {"query winners" + by_key, "key", gather}},
      {"match_forward", {match, "output weights?", "0"}},
      {"match_backward",
       {match + " d_output d_weights?", "d_query d_centers d_key? d_value? d_scale?",
        "122 queries heads + 8 queries heads dim + 8 keys key_heads + 8"}},
      {"neighbors",
       {"points segment_ids? queries? query_segment_ids? box? radius?",
        "distances neighbors counts?", tree + " + 112 queries + 8 queries axes"}},
      {"sample",
       {"points segment_ids? sample_segment_ids? run_starts?", "samples", tree + " + 32 samples"}},
      {"order", {"points segment_ids?", "order", tree}},
  };
}();

}  // namespace jaxknn
