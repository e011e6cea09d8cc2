// A pool's maximum, and the two linear maps of its derivatives, as kernels of the form described in
// attention.cuh. A token has one head.
//
//   pool:  q = the largest k, column by column, and w = the slot that it came from
//   pick:  q = sum of k where w is its slot      pick to keys:  k = sum of q where w is its slot
#pragma once

#include "cuda/gather/links.cuh"
#include "cuda/gather/place.cuh"
#include "cuda/gather/splits.cuh"

namespace jaxknn::gpu {

// One lane's part of a row of winners, in the columns that it has of the features.
template <class L>
struct Winners {
  int slot[L::kSize];

  JAXKNN_DEVICE Winners() {
#pragma unroll
    for (int& own : slot) own = -1;
  }

  JAXKNN_DEVICE Winners(const int* row, int dim, const Lanes& lanes) : Winners() {
    for_each_piece(dim, lanes, [&](int i, int column) {
      if constexpr (L::kPacked) {
        const Words words = load_words(row + column);
#pragma unroll
        for (int w = 0; w < kPiece; ++w) slot[i + w] = words.word[w];
      } else {
        slot[i] = row[column];
      }
    });
  }

  JAXKNN_DEVICE void store(int* row, int dim, const Lanes& lanes) const {
    for_each_piece(dim, lanes, [&](int i, int column) {
      if constexpr (L::kPacked) {
        Words words;
#pragma unroll
        for (int w = 0; w < kPiece; ++w) words.word[w] = slot[i + w];
        store_words(row + column, words);
      } else {
        row[column] = slot[i];
      }
    });
  }

 private:
  static constexpr int kPiece = L::kPacked ? 4 : 1;

  template <class Body>
  JAXKNN_DEVICE static void for_each_piece(int dim, const Lanes& lanes, Body body) {
#pragma unroll
    for (int i = 0; i < L::kSize; i += kPiece) {
      const int chunk = L::first_column(lanes) + i / L::kChunkSize * L::kChunkStride;
      if (chunk < dim) body(i, chunk + i % L::kChunkSize);
    }
  }
};

// One lane's part of a pool's result, as `sign` times it.
template <class L, bool kHasWinners = true>
struct Maxima {
  using Real = typename L::Real;

  Sum<L> best;
  Winners<L> winners;
  int first_slot = -1;  // that counts
  const Real sign;

  JAXKNN_DEVICE explicit Maxima(Real sign) : sign(sign) {
#pragma unroll
    for (Real& x : best.element) x = kMinusInfinity<Real>;
  }

  JAXKNN_DEVICE void take(const Fragment<L>& row, int slot) {
#pragma unroll
    for (int c = 0; c < L::kSize; ++c) {
      // The rule of common/pooling.h in fewer instructions: zeros get one sign, and NaNs one
      // payload.
      const Real x = kHasWinners ? fma(sign, row[c], Real{0}) : sign * row[c];
      const Real found = max_or_nan(best.element[c], x);
      if (kHasWinners && bit_cast<BitsOf<Real>>(found) != bit_cast<BitsOf<Real>>(best.element[c]))
        winners.slot[c] = slot;
      best.element[c] = found;
    }
    if (first_slot < 0) first_slot = slot;
  }

  JAXKNN_DEVICE void finish() {
#pragma unroll
    for (int& slot : winners.slot) slot = slot < 0 ? first_slot : slot;
  }

  // After `finish`.
  template <bool kPlain>
  JAXKNN_DEVICE void store(const Place<L, kPlain>& at, int token) {
    const Problem& p = at.p;
#pragma unroll
    for (Real& x : best.element) x = first_slot < 0 ? 0 : fma(sign, x, Real{0});
    at.rows(p.query, p.dim, 0).store(token, best);
    if (kHasWinners && p.winners)
      winners.store(&at.template column<int>(p.winners, 0)[token], p.dim, at.lanes);
  }
};

template <class L>
struct Pool : OneBuild {
  using Real = typename L::Real;
  static constexpr Side kSide = Side::kQueries;
  static constexpr int kLeanRegisters = 96;

  static RowSums results(const Problem& p) {
    return {{p.query, p.winners}, {p.dim, p.dim}, RowSums::Numbers::kMaximum};
  }

  template <class ForEachJob>
  JAXKNN_DEVICE static void run(const Place<L, false>& at, ForEachJob for_each_job) {
    const Problem& p = at.p;
    const auto keys = at.rows(p.key, p.dim, 0).hot();

    for_each_job([&](int token, const auto& links, const Job<L>& job) {
      Maxima<L> maxima(p.sign);
      links.template for_each<L>([&](const Link& link) {
        Gathered<L> rows(keys);
        gather<L>(link.token, at.lanes, rows);
#pragma unroll
        for (int i = 0; i < L::kInFlight; ++i) {
          const int slot = shuffle_within<L::kInFlight>(link.slot, i);
          if (rows.token[i] >= 0) maxima.take(rows.fragment[i], slot);
        }
      });
      maxima.finish();
      if (!job.active) return;
      if (!job.record) return maxima.store(at, token);
      Sum<L> slots;
#pragma unroll
      for (int c = 0; c < L::kSize; ++c) slots.element[c] = slot_as<Real>(maxima.winners.slot[c]);
      job.write(maxima.best, p.dim), job.write_second(slots, p.dim, p.dim);
    });
  }
};

template <class L, Side kOwnSide>
struct Pick : OneBuild {
  static constexpr Side kSide = kOwnSide;
  static constexpr int kLeanRegisters = 128;
  static constexpr bool kByQuery = kSide == Side::kQueries;

  static RowSums results(const Problem& p) { return {{kByQuery ? p.query : p.key}, {p.dim}}; }

  template <class ForEachJob>
  JAXKNN_DEVICE static void run(const Place<L, false>& at, ForEachJob for_each_job) {
    const Problem& p = at.p;
    const auto others = at.rows(kByQuery ? p.key : p.query, p.dim, 0).hot();
    const auto all_winners = at.template column<int>(p.winners, 0);

    for_each_job([&](int token, const auto& links, const Job<L>& job) {
      Sum<L> sum;
      links.template for_each<L>([&](const Link& link) {
        Gathered<L> rows(others);
        gather<L>(link.token, at.lanes, rows);
#pragma unroll
        for (int i = 0; i < L::kInFlight; ++i) {
          // An empty slot's row is zeros, so any winners serve.
          const int query = kByQuery ? token : larger(rows.token[i], 0);
          const Winners<L> winners(&all_winners[query], p.dim, at.lanes);
          const int slot = shuffle_within<L::kInFlight>(link.slot, i);
#pragma unroll
          for (int c = 0; c < L::kSize; ++c)
            sum.element[c] += winners.slot[c] == slot ? rows.fragment[i][c] : 0;
        }
      });
      if (!job.active) return;
      if (job.record) return job.write(sum, p.dim);
      at.rows(kByQuery ? p.query : p.key, p.dim, 0).store(token, sum);
    });
  }
};

}  // namespace jaxknn::gpu
