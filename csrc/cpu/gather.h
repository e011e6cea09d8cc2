// Shares the tokens of a problem out among threads, and runs the kernels of a pass on them.
#pragma once

#include <cstdlib>
#include <vector>

#include "cpu/any_geometry.h"
#include "cpu/attention.h"
#include "cpu/pool.h"
#include "cpu/rows.h"
#include "cpu/steps.h"
#include "cpu/workers.h"

namespace jaxknn::cpu {

// Asks for the rows that a token will gather. Without this, a cloud in no order waits for memory.
template <Side kSide, class T, class Row>
void prefetch(const Problem& p, const AllFeatures<T>& all, const Row& row) {
  constexpr int kLine = 64, kMaxBytes = 1024, kSmall = 8 << 20, kNear = 1 << 19;
  constexpr bool kByQuery = kSide == Side::kQueries;
  const Features<T>& one = kByQuery ? all.key : all.query;
  const Features<T>& two = kByQuery ? all.value : all.d_output;
  // A small array is in the cache already, and so are links that lie close together.
  const int64_t width = larger(one.stride, two.stride) * sizeof(T);
  if (row.size == 0 || (kByQuery ? p.keys : p.queries) * width < kSmall) return;
  if (std::abs(int64_t{link_at(row, 0).token} - link_at(row, row.size / 2).token) * width < kNear)
    return;
  for (int position = 0; position < smaller(row.size, kBlock); ++position) {
    const int token = link_at(row, position).token;
    const auto fetch = [&](const Features<T>& array) {
      if (token < 0 || !array.data) return;
      const char* first = reinterpret_cast<const char*>(array.row(token, 0));
      const int64_t bytes = smaller<int64_t>(array.stride * sizeof(T), kMaxBytes);
      for (int at = 0; at < bytes; at += kLine) __builtin_prefetch(first + at, 0, 2);
      asm volatile("");  // or GCC removes the whole function as having no effect
    };
    fetch(one), fetch(two);
  }
}

// Tokens [begin, end), counted through the whole batch.
template <class Kernel, class G>
void run_tokens(const Problem& p, const G& geometry, int64_t begin, int64_t end) {
  constexpr Side kSide = Kernel::kSide;
  const int tokens = kSide == Side::kQueries ? p.queries : p.keys;
  const int heads = kSide == Side::kQueries ? p.heads : p.key_heads;
  std::vector<typename Kernel::Real> sums(2 * p.dim + larger(p.dim, p.value_dim) +
                                          2 * FeatureColumns::kMost);
  for (int entry = static_cast<int>(begin / tokens); int64_t{entry} * tokens < end; ++entry) {
    const Kernel kernel(p, entry);
    const AllFeatures<typename Kernel::T> features(p, entry);
    const auto row_of = rows_by<kSide>(geometry, p.batch, entry);
    const int64_t offset = int64_t{entry} * tokens;
    const int last = static_cast<int>(smaller<int64_t>(end - offset, tokens));
    for (int token = static_cast<int>(larger<int64_t>(begin - offset, 0)); token < last; ++token) {
      if constexpr (std::is_same_v<G, Table> || std::is_same_v<G, Edges> ||
                    std::is_same_v<G, AnyGeometry>) {
        if (token + 1 < last) prefetch<kSide>(p, features, row_of(token + 1));
      }
      const auto row = row_of(token);
      for (int head = 0; head < heads; ++head) kernel.run(row, token, head, sums.data());
    }
  }
}

// `Target::run` compiles a function, and all that it calls, for one instruction set.
template <class Target, class Kernel, class G>
void run_kernel(const Problem& p, const G& geometry, const Workers& workers) {
  constexpr int kFeaturesPerTask = 1 << 14;
  const int64_t tokens =
      int64_t{p.batch.size} * (Kernel::kSide == Side::kQueries ? p.queries : p.keys);
  const int64_t per_task = ceil_div(kFeaturesPerTask, p.heads * larger(p.dim, 16));
  workers.run(ceil_div(tokens, per_task), [&](int64_t task) {
    Target::run([&] {
      run_tokens<Kernel>(p, geometry, task * per_task, smaller((task + 1) * per_task, tokens));
    });
  });
}

template <class Target, class M, bool kBare, class G>
void run_fused(Pass pass, const Problem& p, const G& geometry, const Workers& workers) {
  if (pass == Pass::kForward) return run_kernel<Target, Forward<M, kBare>>(p, geometry, workers);
  run_kernel<Target, BackwardByQuery<M, kBare>>(p, geometry, workers);
  if (p.d_key) run_kernel<Target, BackwardByKey<M, kBare>>(p, geometry, workers);
}

template <class Target, class T, class G>
void run_pass(Pass pass, const Problem& p, const G& geometry, const Workers& workers) {
  using M = RowMath<T, Target::kVectorBytes>;
  if (pass == Pass::kScores) run_kernel<Target, Scores<M>>(p, geometry, workers);
  if (pass == Pass::kAggregate)
    run_kernel<Target, Aggregate<M, Side::kQueries>>(p, geometry, workers);
  if (pass == Pass::kAggregateToKeys)
    run_kernel<Target, Aggregate<M, Side::kKeys>>(p, geometry, workers);
  // A window's fused passes run on patches.
  if constexpr (!std::is_same_v<G, Window>) {
    if (is_fused(pass)) run_fused<Target, M, true>(pass, p, geometry, workers);
  }
}

// The kernels that are not worth a build for each geometry.
inline bool is_rare(Pass pass, const Problem& p) {
  return is_pooling(pass) || p.mods.apply() || p.has_pair_terms() || p.has_columns();
}

template <class Target, class T>
void run_rare_pass(Pass pass, const Problem& p, const AnyGeometry& geometry,
                   const Workers& workers) {
  using M = RowMath<T, Target::kVectorBytes>;
  if (pass == Pass::kPool) run_kernel<Target, Pool<M>>(p, geometry, workers);
  if (pass == Pass::kPick) run_kernel<Target, Pick<M, Side::kQueries>>(p, geometry, workers);
  if (pass == Pass::kPickToKeys) run_kernel<Target, Pick<M, Side::kKeys>>(p, geometry, workers);
  if (is_fused(pass)) run_fused<Target, M, false>(pass, p, geometry, workers);
}

}  // namespace jaxknn::cpu
