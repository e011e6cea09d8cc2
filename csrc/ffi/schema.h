// The one declaration of every operation's buffers. The handler checks each call against it, and
// Python takes from it the results' shapes and which axes can be sharded.
#pragma once

#include <map>
#include <string>
#include <tuple>

namespace jaxknn {

// An exported function holds calls, with their workspaces' sizes. Raise this with any change to
// what a call means, so that the handler refuses the old ones.
inline constexpr int kCallFormat = 9;

// A buffer's dtype, the option that it belongs to, and its axes after the batch.
//
// `feature` is the features' dtype, `real` that of their sums, `pair` either, and `column` that of
// ColumnOf. Axes of one name are equally long
// throughout a call.
using BufferSpec = std::tuple<std::string, std::string, std::string>;

// The gradient `d_x` is declared like `x`, unless it stands here.
inline const std::map<std::string, BufferSpec> kBuffers = {
    {"query", {"feature", "", "queries heads dim"}},
    {"key", {"feature", "", "keys key_heads dim"}},
    {"value", {"feature", "", "keys key_heads value_dim"}},
    {"output", {"feature", "", "queries heads value_dim"}},
    {"scale", {"real", "", ""}},
    {"d_scale", {"real", "other", "queries heads"}},  // each row's share
    {"logsumexp", {"real", "", "queries heads"}},
    {"lse_lo", {"real", "", "queries heads"}},
    {"prior_excess", {"real", "", "queries heads"}},
    {"excess", {"real", "", "queries heads"}},
    {"position_bias", {"real", "bias", "heads offsets"}},
    {"dropout_seeds", {"int32", "dropout", "queries heads"}},
    {"winners", {"int32", "", "queries heads dim"}},
    {"vector", {"real", "pair_terms", "heads dim"}},
    {"d_vector", {"feature", "pair_terms", "keys key_heads dim"}},  // each key's share
    {"centers", {"real", "", "queries heads 2"}},
    // Per-pair arrays. For edges they are [1, edges, heads], and an operand's axes may broadcast.
    {"bias", {"pair", "bias", "queries slots heads"}},
    {"pairs", {"pair", "", "queries slots heads"}},
    {"weights", {"feature", "", "queries slots heads"}},
    {"pair_key", {"feature", "pair_terms", "queries slots heads dim"}},
    {"pair_value", {"feature", "pair_terms", "queries slots heads value_dim"}},
    {"pair_both", {"feature", "pair_terms", "queries slots heads dim"}},  // one array as the two
    // See FeatureColumns.
    {"key_features", {"real", "pair_terms", "queries slots key_f"}},
    {"value_features", {"real", "pair_terms", "queries slots value_f"}},
    {"query_columns", {"column", "pair_terms", "heads queries key_f"}},
    {"output_columns", {"column", "pair_terms", "heads queries value_f"}},
    {"query_kernel", {"column", "pair_terms", "key_f heads dim"}},
    {"output_kernel", {"column", "pair_terms", "value_f heads value_dim"}},
    // Neighborhoods.
    {"query_labels", {"int32", "", "queries"}},
    {"key_labels", {"int32", "", "keys"}},
    {"frames", {"int32", "", "2 3"}},
    {"indices", {"int32", "", "queries slots"}},
    {"senders", {"int32", "", "pairs"}},
    {"receivers", {"int32", "", "pairs"}},
    {"query_offsets", {"int32", "", "query_bounds"}},
    {"query_order", {"int32", "", "pairs"}},
    {"sorted_senders", {"int32", "", "pairs"}},
    {"query_seal", {"int32", "", "5 chunks"}},
    {"key_offsets", {"int32", "", "key_bounds"}},
    {"key_order", {"int32", "", "pairs"}},
    {"sorted_receivers", {"int32", "", "pairs"}},
    {"key_seal", {"int32", "", "3 chunks"}},
    {"unions", {"int32", "", "union_words"}},
    {"block_indices", {"int32", "", "query_blocks key_heads slots"}},
    {"last_keys", {"int32", "", "query_blocks"}},
    // Search.
    {"points", {"feature", "", "points axes"}},
    {"queries", {"feature", "", "queries axes"}},
    {"box", {"feature", "", "axes"}},
    {"radius", {"feature", "", ""}},
    {"segment_ids", {"int32", "", "points"}},
    {"query_segment_ids", {"int32", "", "queries"}},
    {"last_points", {"int32", "", "queries"}},
    {"cells", {"feature", "", "cells cell_rows axes"}},
    {"periodic", {"int32", "", "cells axes"}},
    {"shifts", {"int32", "", "queries slots axes"}},
    {"vectors", {"feature", "", "queries slots axes"}},
    {"sample_segment_ids", {"int32", "", "samples"}},
    {"run_starts", {"int32", "", "sample_bounds"}},
    {"distances", {"feature", "", "queries slots"}},
    {"neighbors", {"int32", "", "queries slots"}},
    {"counts", {"int32", "", "queries"}},
    {"samples", {"int32", "", "samples"}},
    {"order", {"int32", "", "points"}},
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
      " query_labels? key_labels? frames? indices? senders? receivers? query_offsets? query_order? "
      "sorted_senders? "
      "query_seal?";
  const std::string by_key = by_query + " key_offsets? key_order? sorted_receivers? key_seal?";
  const std::string fused =
      "query key value scale bias? position_bias? dropout_seeds? pair_key? pair_value? pair_both? "
      "vector? key_features? query_columns? value_features? unions? block_indices? last_keys?";
  const std::string pair_dots =
      " + 8 queries slots heads indices key_features + 8 pairs heads senders key_features"
      " + 8 queries slots heads indices value_features + 8 pairs heads senders value_features";
  const std::string match = "query key value centers scale";
  const std::string gather = "4 queries slots indices + 4 pairs senders";
  const std::string tree = "300 points + 8 points axes + 600 axes + 16384";
  return std::map<std::string, OperationSpec>{
      {"transpose", {"indices", "key_offsets key_order", "16 queries slots"}},
      {"attention_forward",
       {fused + " output_kernel?" + by_query, "output logsumexp lse_lo? output_columns?", gather}},
      {"attention_backward",
       {fused +
            " output logsumexp lse_lo d_output d_logsumexp? prior_excess? query_kernel? "
            "d_output_columns?" +
            by_key,
        "d_query d_key? d_value? d_scale? d_bias? d_position_bias? excess? d_pair_key? "
        "d_pair_value? d_pair_both? d_vector? d_query_columns? d_key_features? d_value_features?",
        gather + pair_dots +
            " + 20 queries heads + 8 queries heads dim position_bias + 8 heads offsets"}},
      {"scores", {"query key" + by_query, "pairs", gather}},
      {"aggregate", {"pairs key" + by_query, "query", gather}},
      {"aggregate_to_keys", {"pairs query" + by_key, "key", gather}},
      {"pool_max", {"key" + by_query, "query winners?", gather}},
      {"pool_min", {"key" + by_query, "query winners?", gather}},
      {"pick", {"key winners" + by_query, "query", gather}},
      {"pick_to_keys", {"query winners" + by_key, "key", gather}},
      {"match_forward", {match, "output weights?", "0"}},
      {"match_backward",
       {match + " d_output d_weights?", "d_query? d_centers d_key? d_value? d_scale?",
        "128 queries heads + 8 queries heads dim + 8 keys key_heads + 8"}},
      {"neighbors",
       {"points segment_ids? queries? query_segment_ids? box? radius? last_points?",
        "distances neighbors counts?", tree + " + 112 queries + 8 queries axes"}},
      {"images",
       {"points segment_ids? cells periodic radius", "distances neighbors counts? shifts? vectors?",
        tree + " + 64 points + 192 cells"}},
      {"sample",
       {"points segment_ids? sample_segment_ids? run_starts?", "samples", tree + " + 32 samples"}},
      {"order", {"points segment_ids?", "order", tree}},
  };
}();

}  // namespace jaxknn
