// Gives the passes of mma/attention.cuh a window's keys or queries.
//
//   +-------------------------+
//   | halo  +-------+-------+ |   the box, in registers: own rows and sums
//   |       |warp 0 |warp 1 | |   the halo, in shared memory: K and V, or by key Q and dO
//   |       +-------+-------+ |
//   +-------------------------+
//
// A block owns a box of tokens on one side, and each warp a *patch* of 16. The *halo* is all that
// the box meets on the other side, and comes in *KV tiles*. A warp lists the part of a KV tile that
// its patch meets, and works through that list 16 tokens at a time.
//
// Listing costs as much as a small window's arithmetic, so a block does the same box for several
// *problems*: pairs of batch entry and head.
//
// Each KV tile has two block barriers: one before `cp.async` overwrites the last, and one after the
// copies land. Summing a bias's gradient adds one.
#pragma once

#include "cuda/window_sm80/kv_tiles.cuh"

namespace jaxknn::gpu {

template <class T, Build kBuild>
struct WindowAssignment : Assignment<T, kBuild> {
  using Base = Assignment<T, kBuild>;
  using Base::dim_split, Base::entry, Base::has, Base::head, Base::hooks, Base::kPlain, Base::p,
      Base::rows;

  static constexpr bool kMayHaveLabels = kBuild == Build::kLabels || !kPlain;

  const Window& window;
  const PatchPlan& plan;
  int part;

  JAXKNN_DEVICE bool biased() const { return kBuild == Build::kBias || has(p.bias); }
  JAXKNN_DEVICE bool has_labels() const {
    return kBuild == Build::kLabels || has(window.labels[0]);
  }
  JAXKNN_DEVICE MaskMod mask(Side side) const { return window.mask<kPlain>(side, p.batch, entry); }
  JAXKNN_DEVICE uint32_t dropout_seed(int query) const {
    return hooks().drops() && query >= 0
               ? this->template number<uint32_t>(p.dropout_seeds, query, head)
               : 0;
  }
  template <class Halo>
  JAXKNN_DEVICE uint32_t slot(const Halo& halo, const Step& step, int i) const {
    return halo.slot(step, i);
  }
  // For a pass by query: applies dropout to a step's numbers.
  template <class Halo>
  JAXKNN_DEVICE void drop(Tile& x, const Site<Side::kQueries>& site, const Halo& halo,
                          const Step& step) const {
    if (!hooks().drops()) return;
    const uint32_t seeds[2] = {dropout_seed(site.token[0]), dropout_seed(site.token[1])};
#pragma unroll
    for (int i = 0; i < Tile::kSize; ++i)
      x[i] *= hooks().dropout(seeds[Tile::row(i)], halo.slot(step, i));
  }
  JAXKNN_DEVICE const float* bias(int at) const {
    return biased() ? p.bias.template at<const float, kPlain>(p.batch, entry) +
                          int64_t{at} * window.offsets
                    : nullptr;
  }

  JAXKNN_DEVICE float* bias_part() const {
    return biased() && p.d_position_bias ? plan.bias_parts.template at<float>(entry, head, part)
                                         : nullptr;
  }
  JAXKNN_DEVICE void clear_bias_part() const {
    for (int i = threadIdx.x; i < window.offsets; i += blockDim.x) bias_part()[i] = 0;
  }

  // A function that adds a step's d_logits to the gradient of the bias, if that is wanted.
  template <class Source>
  JAXKNN_DEVICE auto bias_adder(const Source& source) const {
    const Shared sums = StagedBias<Side::kQueries>::sums_start(plan, dim_split, dim_split.warp()) +
                        threadIdx.x % 4 * 4;
    return [&, sums](const Step& step, const Tile& d_logit) {
      if (source.bias_part && dim_split.index == 0) {
        // The lanes that share a copy have one key and different queries, so different cells. A
        // pair that is not seen has no cell, and a d_logit of 0.
#pragma unroll
        for (int c = 0; c < 4; ++c) {
          const float upper = d_logit[c / 2 * 4 + c % 2], lower = d_logit[c / 2 * 4 + c % 2 + 2];
          const Shared at = kept<Shared>(sums + kBiasCopies * step.cells[c]);
          float &first = shared_at<float>(at),
                &second = shared_at<float>(at + kBiasCopies * step.to_second_row);
          const float totals[2] = {upper != 0 ? first + upper : upper,
                                   lower != 0 ? second + lower : lower};
          if (upper != 0) first = totals[0];
          if (lower != 0) second = totals[1];
          sync_warp();
        }
      }
    };
  }

  template <int kDim, Side kSide>
  JAXKNN_DEVICE void store(const PatchSums<T, kDim>& sums, const Operand& array, int dim,
                           const Site<kSide>& site) const {
    sums.store(rows(array, dim, head), site.token, p.leak_flag);
  }
  JAXKNN_DEVICE float& result(const Operand& array, int query) const {
    return this->number(array, query, head);
  }

  JAXKNN_DEVICE HaloSource<T> keys_and_values(bool is_backward) const {
    const int at = p.group.quotient(head);
    return {rows(p.key, p.dim, at),
            rows(p.value, p.value_dim, at),
            biased(),
            bias(head),
            is_backward ? bias_part() : nullptr,
            has_labels(),
            mask(Side::kQueries),
            {nullptr, 0, 0}};
  }

  JAXKNN_DEVICE HaloSource<T> queries_and_d_outputs(int at) const {
    return {rows(p.query, p.dim, at),
            rows(p.d_output, p.value_dim, at),
            biased(),
            bias(at),
            nullptr,
            has_labels(),
            mask(Side::kKeys),
            {p.row_terms.template at<RowTail>(entry), at, p.row_terms.token_bytes}};
  }
};

}  // namespace jaxknn::gpu
