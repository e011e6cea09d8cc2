// Shares the tokens of a problem out among threads, and runs the kernels of a pass on them.
#pragma once

#include <algorithm>
#include <vector>

#include "common/bias_parts.h"
#include "cpu/attention.h"
#include "cpu/rows.h"
#include "cpu/steps.h"
#include "cpu/workers.h"

namespace jaxknn::cpu {

// Asks for the rows that a token will gather. Without this, a cloud in no order waits for memory.
template <class Kernel, class Row>
void prefetch(const Kernel& kernel, const Row& row) {
  constexpr int kLine = 64, kMaxBytes = 1024;
  for (int position = 0; position < smaller(row.size, kBlock); ++position) {
    const int token = link_at(row, position).token;
    if (token < 0) continue;
    kernel.gathered([&](const auto& array) {
      const char* first = reinterpret_cast<const char*>(array.row(token, 0));
      const int64_t bytes = smaller<int64_t>(array.stride * sizeof(*array.data), kMaxBytes);
      for (int at = 0; at < bytes; at += kLine) __builtin_prefetch(first + at, 0, 2);
    });
  }
}

// Tokens [begin, end), counted through the whole batch. `prepare` gets each kernel first.
template <class Kernel, class G, class Prepare>
void run_tokens(const Problem& p, const G& geometry, int64_t begin, int64_t end, Prepare prepare) {
  constexpr Side kSide = Kernel::kSide;
  const int tokens = kSide == Side::kQueries ? p.queries : p.keys;
  const int heads = kSide == Side::kQueries ? p.heads : p.key_heads;
  std::vector<typename Kernel::Real> sums(p.dim + p.value_dim);
  for (int entry = static_cast<int>(begin / tokens); int64_t{entry} * tokens < end; ++entry) {
    Kernel kernel(p, entry);
    prepare(kernel);
    const auto row_of = rows_by<kSide>(geometry, p.batch, entry);
    const int64_t offset = int64_t{entry} * tokens;
    const int last = static_cast<int>(smaller<int64_t>(end - offset, tokens));
    for (int token = static_cast<int>(larger<int64_t>(begin - offset, 0)); token < last; ++token) {
      if (!std::is_same_v<G, Window> && token + 1 < last) prefetch(kernel, row_of(token + 1));
      const auto row = row_of(token);
      for (int head = 0; head < heads; ++head) kernel.run(row, token, head, sums.data());
    }
  }
}

inline int tokens_per_task(const Problem& p) { return ceil_div(1 << 14, p.heads * larger(p.dim, 16)); }

// `Target::run` compiles a function, and all that it calls, for one instruction set.
template <class Target, class Kernel, class G>
void run_kernel(const Problem& p, const G& geometry, const Workers& workers) {
  const int64_t tokens =
      int64_t{p.batch.size} * (Kernel::kSide == Side::kQueries ? p.queries : p.keys);
  const int64_t per_task = tokens_per_task(p);
  workers.run(ceil_div(tokens, per_task), [&](int64_t task) {
    const int64_t end = smaller((task + 1) * per_task, tokens);
    Target::run([&] { run_tokens<Kernel>(p, geometry, task * per_task, end, [](Kernel&) {}); });
  });
}

// The pass by query for a position bias's gradient: each task sums a part of its own.
template <class Target, class Kernel>
void run_with_bias_parts(const Problem& p, const Window& window, const Workers& workers) {
  using Real = typename Kernel::Real;
  const int parts = BiasParts(p, window.offsets, (p.queries - 1) / tokens_per_task(p) + 1).count;
  const int64_t size = int64_t{p.heads} * window.offsets;
  Real* const sums = reinterpret_cast<Real*>(p.workspace.data);
  workers.run(int64_t{p.batch.size} * parts, [&](int64_t task) {
    const auto bound = [&](int64_t at) { return at / parts * p.queries + at % parts * p.queries / parts; };
    std::fill_n(sums + task * size, size, 0);
    const auto prepare = [&](Kernel& kernel) { kernel.bias_sums = sums + task * size; };
    Target::run([&] { run_tokens<Kernel>(p, window, bound(task), bound(task + 1), prepare); });
  });
  workers.run(p.batch.size, [&](int64_t entry) {
    std::vector<double> total(size);
    for (int64_t task = entry * parts; task < (entry + 1) * parts; ++task) {
      for (int64_t i = 0; i < size; ++i) total[i] += sums[task * size + i];
    }
    std::copy(total.begin(), total.end(), p.d_position_bias.at<Real>(static_cast<int>(entry)));
  });
}

template <class Target, class Kernel, class G>
void run_by_query(const Problem& p, const G& geometry, const Workers& workers) {
  if constexpr (std::is_same_v<G, Window>) {
    if (p.d_position_bias) return run_with_bias_parts<Target, Kernel>(p, geometry, workers);
  }
  run_kernel<Target, Kernel>(p, geometry, workers);
}

template <class Target, class T, class G>
void run_pass(Pass pass, const Problem& p, const G& geometry, const Workers& workers) {
  using M = RowMath<T, Target::kVectorBytes>;
  switch (pass) {
    case Pass::kForward:
      return run_kernel<Target, Forward<M>>(p, geometry, workers);
    case Pass::kBackward:
      run_by_query<Target, BackwardByQuery<M>>(p, geometry, workers);
      return run_kernel<Target, BackwardByKey<M>>(p, geometry, workers);
    case Pass::kScores:
      return run_kernel<Target, Scores<M>>(p, geometry, workers);
    case Pass::kAggregate:
      return run_kernel<Target, Aggregate<M, Side::kQueries>>(p, geometry, workers);
    case Pass::kAggregateToKeys:
      return run_kernel<Target, Aggregate<M, Side::kKeys>>(p, geometry, workers);
  }
}

}  // namespace jaxknn::cpu
