// What a kernel is asked to do, after decoding and validation.
#pragma once

#include <cstdint>
#include <initializer_list>

#include "common/feature_columns.h"
#include "common/hooks.h"
#include "common/operand.h"
#include "common/row_statistics.h"

namespace jaxknn {

enum class Pass {
  kForward,          // query, key, value, scale, bias -> output, logsumexp, lse_lo
  kBackward,         // all of those, d_output, d_logsumexp -> d_*
  kScores,           // query, key -> pairs
  kAggregate,        // pairs, key -> query
  kAggregateToKeys,  // pairs, query -> key
  kPool,             // key -> query, winners
  kPick,             // key, winners -> query
  kPickToKeys        // query, winners -> key
};

inline bool is_fused(Pass pass) { return pass == Pass::kForward || pass == Pass::kBackward; }

inline bool is_pooling(Pass pass) { return pass >= Pass::kPool; }
inline bool is_to_keys(Pass pass) {
  return pass == Pass::kAggregateToKeys || pass == Pass::kPickToKeys;
}

enum class Metric { kDot, kL1, kL2 };

// What a call has beyond the buffers that every build of a kernel reads: nothing, one option, or
// anything. The CUDA kernels have leaner builds for all but the last.
enum class Options { kNone, kBias, kDropout, kPairTerms, kAll };

inline Options operator|(Options a, Options b) {
  return a == Options::kNone ? b : b == Options::kNone || a == b ? a : Options::kAll;
}

struct Problem {
  DType dtype;
  int queries, keys;
  int heads, key_heads;
  Divisor group;  // query heads for each key head
  int dim, value_dim;
  Metric metric;  // only a match has any but the dot product
  Options options;
  int alignment;  // the largest power of two, up to 16, that every row of features starts at

  Operand query, d_query;           // [queries, heads, dim]
  Operand key, d_key;               // [keys, key_heads, dim]
  Operand value, d_value;           // [keys, key_heads, value_dim]
  Operand output, d_output;         // [queries, heads, value_dim]
  Operand scale;                    // []
  PairOperand bias, d_bias, pairs;  // a position bias is a `bias` that all queries share
  Operand d_position_bias;          // [heads, offsets]

  // [queries, heads]
  Operand logsumexp, d_logsumexp;
  Operand lse_lo;  // a forward pass writes it only for a backward one
  Operand d_scale;
  // If a softmax has keys outside the call: their d_logits' sum less d_logsumexp, and that with the
  // call's own d_logits added.
  Operand prior_excess, excess;
  Operand row_terms;      // workspace of RowTerms or TileTerms
  Operand slot_terms;     // workspace, if there is room: what each slot leaves for the pass by key
  Operand own_logsumexp;  // workspace: that of the call's keys alone

  int* leak_flag;  // see cuda/gather/leaks.h

  Operand reordering;  // [reordering_words]: room for an order of the tokens
  int reordering_words;
  Workspace workspace;
  Batch batch;

  Mods mods;
  Operand dropout_seeds;  // [queries, heads]

  // [pairs, heads, dim or value_dim]. One array may be both, and then has one gradient.
  Operand pair_key, pair_value, d_pair_key, d_pair_value;
  int pair_stride;   // a pair's place is query * pair_stride + slot
  Operand vector;    // [heads, dim]: of an additive score
  Operand d_vector;  // [keys, heads, dim]: each key's share
  Setting negative_slope;
  FeatureColumns key_columns, value_columns;
  Operand pair_dots;  // workspace: [pairs, heads] of PairDots

  Operand winners;  // [queries, heads, dim]: the slot that a pool took each number from, or -1
  float sign;       // a pool takes the largest of sign * value

  // Then the key has as many heads as the query.
  JAXKNN_PORTABLE bool has_pair_terms() const { return pair_key || pair_value || vector; }
  // Then it has no other pair terms.
  JAXKNN_PORTABLE bool has_columns() const { return key_columns.count + value_columns.count > 0; }

  // The arrays with a row or a number for each (query, head), pair terms aside.
  template <class Body>
  void for_each_query_array(Body body) {
    for (Operand* array : {&query, &d_query, &output, &d_output, &logsumexp, &d_logsumexp, &lse_lo,
                           &d_scale, &prior_excess, &excess, &row_terms, &dropout_seeds})
      body(*array);
  }

  // Reads each token as `parts` tokens, which share its heads out.
  void split_tokens(int parts) {
    const auto split = [&](Operand& array) { array.token_bytes /= parts; };
    for_each_query_array(split);
    for (Operand* array : {&key, &d_key, &value, &d_value}) split(*array);
    queries *= parts, keys *= parts, heads /= parts, key_heads /= parts;
  }

  // Reads each (token, head) as a token of its own.
  void make_heads_tokens() {
    for_each_query_array([&](Operand& array) { array.token_bytes /= heads; });
    for (Operand* array : {&key, &d_key, &value, &d_value}) array->token_bytes /= key_heads;
    queries *= heads, keys *= key_heads;
    heads = key_heads = 1, group = Divisor(1);
  }

  // Calls `body` with the function that gives a column's ScoreTerm.
  template <class Real, class Body>
  JAXKNN_PORTABLE void with_score(Body body) const {
    vector ? body(AdditiveScore<Real>{negative_slope.as<Real>()}) : body(DotScore{});
  }
};

// Adds what a row's excess has beside the call's d_logits. An empty row's cotangent means nothing.
template <class Real, class Sum>
JAXKNN_PORTABLE void complete_excess(const Problem& p, int entry, int query, int head,
                                     Real logsumexp, Sum& excess) {
  if (!(p.prior_excess || p.d_logsumexp) || logsumexp == kMinusInfinity<Real>) return;
  const int64_t row = int64_t{query} * p.heads + head;
  if (p.prior_excess) {
    excess += p.prior_excess.at<const Real>(p.batch, entry)[row];
  } else {
    excess -= p.d_logsumexp.at<const Real>(p.batch, entry)[row];
  }
}

// Writes the results that follow from a row's complete sums. A plain problem has no d_scale.
template <class Real, bool kPlain = false, class Sum>
JAXKNN_PORTABLE void save_sums(const Problem& p, int entry, int query, int head,
                               const LogitSums<Sum>& sums) {
  const int64_t row = int64_t{query} * p.heads + head;
  if (p.excess) p.excess.at<Real>(entry)[row] = sums.excess;
  if (!kPlain && p.d_scale) p.d_scale.at<Real>(entry)[row] = sums.d_scale();
}

// Sorting each table's slots by the key that they name. Nothing in it is shared.
struct Transposition {
  int tables;
  int pairs;  // slots in one table
  int keys;
  const int* indices;  // [tables, pairs]
  int* offsets;        // [tables, keys + 1]
  int* order;          // [tables, pairs]: stable, with the empty slots last
  Workspace workspace;

  JAXKNN_PORTABLE int64_t buckets() const { return int64_t{keys} + 1; }
};

// Empty slots sort as one more key, after the real ones.
JAXKNN_PORTABLE int sort_key(int index, int keys) { return in_range(index, keys) ? index : keys; }

}  // namespace jaxknn
