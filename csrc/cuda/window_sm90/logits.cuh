// A tile's logits under a soft cap or a position bias, and the bias's gradient.
//
// A pair's entry in the bias is the sum of a part from its row, one from its tile and one from its
// column. The bias itself is read through L1. A tile's lines have an even length, so two adjacent
// columns share an address.
//
// For the gradient, a warp writes its d_logits to shared memory askew, so that the pairs at one
// distance share a *cell*. The places that no pair has stay 0.
//
//          cell 0  1  2  3  4
//   row 0       .  .  a  b  c
//   row 1       .  d  e  f  .
//   row 2       g  h  i  .  .
//
// Each lane then adds up a cell, and adds that to the warp's own part of the gradient. No other
// warp writes there, so the order is fixed.
#pragma once

#include "cuda/mma/softmax.cuh"
#include "cuda/window_sm90/masks.cuh"

namespace jaxknn::gpu {

// Its error is far less than the rounding of the weights to 16 bits.
struct QuickMath : Math {
  __device__ static float tanh(float x) { return quick_tanh(x); }
};

// A pair's logit is `magnitude` times its number. The general path has a magnitude of 1, and
// suffices for huge logits and for the scale's gradient.
enum class Path { kBias, kCap, kGeneral };

template <class Kernel>
class Logits {
 public:
  // `row` is the lane's first among the consumer's.
  JAXKNN_DEVICE Logits(const Problem& p, const TilePlan& plan, const Memory<Kernel>& memory,
                       const WorkTileParams& params, uint32_t parity, int consumer, int row)
      : p_(p), plan_(plan), tables_(memory.storage().bias), scale_(params.scale) {
    if constexpr (Kernel::kHasBias) {
      const uint32_t* const entries = tables_.own_entries[parity][consumer];
      const int head = params.head * (M::kByKey ? p.group.value() : 1);
      bias_ = p.bias.at<const float>(p.batch, params.entry) + int64_t{head} * p.bias.head_stride;
      entries_[0] = entries[row], entries_[1] = entries[row + 8];
      if constexpr (Kernel::kCells > 0) {
        warp_entry_ = entries[row / 16 * 16];
        part_ = own_part(plan, params.entry, params.head);
#pragma unroll
        for (int h = 0; h < 2; ++h)
          rows_[h] = cells() + start_of(row % 16 + 8 * h) + tables_.row_cells[row % 16 + 8 * h];
      }
    }
  }

  // For each warp, before its first work tile. All those of a block have one entry and head.
  JAXKNN_DEVICE static void clear_part(const TilePlan& plan) {
    int entry = blockIdx.x % plan.fast.value();
    const int head = plan.heads.divide(entry);
    float* const part = own_part(plan, entry, head);
    for (int i = threadIdx.x % kWarpSize; i < plan.bias_parts.offsets; i += kWarpSize) part[i] = 0;
    sync_warp();
  }

  // That of every path that a forward pass takes.
  JAXKNN_DEVICE static float magnitude(const Problem& p, float scale) {
    return folds(p, scale) ? p.mods.score.cap.as<float>() : 1;
  }

  // Calls `body(i, seen, number, slope, path)` for each of the lane's pairs with a tile, which
  // returns the pair's d_logit if the bias's gradient is summed. The path is a constant. On that of
  // a bias, an unseen pair's number is -inf unless its score is not finite.
  template <class Body>
  JAXKNN_DEVICE void for_each(PairNumbers<Kernel::kWidth>& scores, const Mask& mask,
                              bool needs_general, Body body) {
    const ScoreMod& given = p_.mods.score;
    Hooks<QuickMath, float> hooks = {{{true, given.cap, given.inverse}, {}}, scale_};
    if constexpr (Kernel::kHasBias) {
      const BareHooks bare = {{}, scale_};
      if (!given.applies && !needs_general) {
        return with_biases(mask, [&](int i, float bias) {
          return body(i, bias != kMinusInfinity<float>, bare.logit(scores[i], bias), 1.0f,
                      Path::kBias);
        });
      }
      with_biases(mask, [&](int i, float bias) {
        const float logit =
            select(given.applies, hooks.logit(scores[i], bias), bare.logit(scores[i], bias));
        const float slope = select(given.applies, hooks.slope(scores[i])(1.0f), 1);
        return body(i, bias != kMinusInfinity<float>, logit, slope, Path::kGeneral);
      });
    } else {
      if (folds(p_, scale_)) {
        // For the general path too, so that both round alike.
        hooks.scale *= given.inverse.as<float>(), hooks.mods.score.inverse = Setting(1);
        const auto capped = [&](bool hides) {
#pragma unroll
          for (int i = 0; i < scores.kSize; ++i) {
            const float x = product(hooks.scale, scores[i]);
            body(i, !hides || mask.sees(i), ScoreMod::unit_value<QuickMath>(x),
                 ScoreMod::unit_slope<QuickMath>(x), Path::kCap);
          }
        };
        if (!needs_general) return mask.specialized<Kernel::kWidth>(capped);
      }
#pragma unroll
      for (int i = 0; i < scores.kSize; ++i)
        body(i, mask.sees(i), hooks.logit(scores[i]), hooks.slope(scores[i])(1.0f), Path::kGeneral);
    }
  }

  // In a backward pass. `row` has the query's terms.
  JAXKNN_DEVICE float weight(float number, Path path, const TileTerms::Exact& row,
                             float folded) const {
    if (path == Path::kGeneral) return BareHooks::weight(number, row.logsumexp, row.lse_lo);
    const float magnitude = path == Path::kCap ? p_.mods.score.cap.as<float>() : 1;
    return BareHooks::folded_weight(number, magnitude * kLog2E, folded);
  }

  JAXKNN_DEVICE void end_tile(const Mask& mask) {
    if (M::kByKey && ++member_ == p_.group.value()) member_ = 0;
    if constexpr (Kernel::kCells > 0) {
      sync_warp();
#pragma unroll 2
      for (int cell = threadIdx.x % kWarpSize; cell < plan_.cells; cell += kWarpSize) {
        float sums[4] = {};
#pragma unroll
        for (int row = 0; row < 16; ++row)
          sums[row % 4] += shared_at<float>(cells() + start_of(row) + cell * sizeof(float));
        const float sum = (sums[0] + sums[1]) + (sums[2] + sums[3]);
        // A cell outside the bias has no pair that meets.
        if (sum != 0)
          add_later(part_ + (warp_entry_ + mask.entry + tables_.cell_entries[cell]), sum);
      }
      sync_warp();
    }
  }

 private:
  using M = Memory<Kernel>;

  // Whether one factor can stand for the scale and the cap's inverse.
  JAXKNN_DEVICE static bool folds(const Problem& p, float scale) {
    const float both = fabs(scale * p.mods.score.inverse.as<float>());
    return !Kernel::kHasBias && FLT_MIN <= both && both <= FLT_MAX;
  }

  JAXKNN_DEVICE static int warp() { return (threadIdx.x - kWarpgroupThreads) / kWarpSize; }
  JAXKNN_DEVICE Shared cells() const { return shared_address(tables_.cells[warp()]); }
  // Keeps 8 rows by 4 columns in different banks.
  JAXKNN_DEVICE static int start_of(int row) {
    return (row * (Kernel::kCells + 1) + row / 4 % 2) * sizeof(float);
  }

  JAXKNN_DEVICE static float* own_part(const TilePlan& plan, int entry, int head) {
    const int block = plan.fast.quotient(blockIdx.x);
    return plan.bias_parts.at<float>(entry, head, block * kSm90BiasParts + warp());
  }

  // Calls `body(i, bias)`, where a pair that does not meet has -inf. The loads run ahead as far as
  // there are registers.
  template <class Body>
  JAXKNN_DEVICE void with_biases(const Mask& mask, Body body) const {
    constexpr int kSize = Kernel::kWidth / 2;
    constexpr bool kHasRoom = Kernel::kConsumers == 2 && (Kernel::kDim == 64 || Kernel::kCells > 0);
    constexpr int kAhead = kHasRoom ? kSize : 8;
    const float* const table = bias_ + int64_t{member_} * p_.bias.head_stride;
    const float* const rows[2] = {kept(table + static_cast<int>(entries_[0] + mask.entry)),
                                  kept(table + static_cast<int>(entries_[1] + mask.entry))};
#pragma unroll
    for (int first = 0; first < kSize; first += kAhead) {
      float numbers[kAhead];
      const float* at;
      for_each_column<kAhead, 2>(tables_.column_entries, first, [&](int i, int entry) {
        at = i % 2 == 0 ? kept(rows[Tile::row(i)] + entry) : at + (M::kByKey ? -1 : 1);
        numbers[i] = kMinusInfinity<float>;
        if (mask.sees(first + i)) numbers[i] = load_float(at);
      });
#pragma unroll
      for (int i = 0; i < kAhead; ++i) numbers[i] = body(first + i, numbers[i]);
      if constexpr (Kernel::kCells > 0) {
        for_each_column<kAhead, 1>(tables_.column_cells, first, [&](int i, int cell) {
          shared_at<float>(rows_[Tile::row(i)] + cell) = numbers[i];
        });
      }
    }
  }

  // Calls `body(i, its column's number)` for so many pairs from `first` on. It uses that of every
  // kStep-th.
  template <int kCount, int kStep, class Body>
  JAXKNN_DEVICE static void for_each_column(const Words (&table)[4][Kernel::kWidth / 16], int first,
                                            Body body) {
    Words own[kCount / 8];
#pragma unroll
    for (int i = 0; i < kCount / 8; ++i) own[i] = table[threadIdx.x % 4][first / 8 + i];
    // Or the compiler would load each where it is used.
#pragma unroll
    for (int i = 0; i < kCount / 2; i += kStep) pin(own[i / 4].word[i % 4]);
#pragma unroll
    for (int i = 0; i < kCount; ++i) body(i, own[Tile::column(i) / 4].word[Tile::column(i) % 4]);
  }

  const Problem& p_;
  const TilePlan& plan_;
  const decltype(M::SharedStorage::bias)& tables_;
  const float scale_;
  const float* bias_ = nullptr;
  int member_ = 0;  // by key: which of a group's heads the tile has
  uint32_t entries_[2] = {}, warp_entry_;
  Shared rows_[2];
  float* part_;
};

}  // namespace jaxknn::gpu
