// A patch of tokens that meet nearly the same others, one in each lane of a vector.
#pragma once

#include <optional>
#include <variant>

#include "cpu/block_patches.h"
#include "cpu/window_patches.h"

namespace jaxknn::cpu {

using Patching = std::variant<WindowPatching, BlockPatching>;

// One type serves both geometries, so that the kernels are compiled once.
template <class M, Side kSide>
class Patch {
 public:
  using T = typename M::Element;
  using Real = typename M::Real;
  using V = typename M::V;
  static constexpr int kLanes = M::kWidth;

  int token[kLanes];  // negative if the lane has none

  Patch(const Patching& patching, const Batch& batch, int entry, int number) {
    if (const auto* boxes = std::get_if<WindowPatching>(&patching)) {
      window_.emplace(*boxes, batch, entry, number, token);
    } else {
      blocks_.emplace(std::get<BlockPatching>(patching), batch, entry, number, token);
    }
  }

  // Calls `body` on runs of the tokens for which `is_visible` holds. `bias` may be null.
  template <class IsVisible, class Body>
  void for_each_met(const Real* bias, IsVisible is_visible, Body body) const {
    Met<M> met;
    do {
      met.count = 0;
      window_ ? window_->find_more(met, bias, is_visible)
              : blocks_->find_more(met, bias, is_visible);
      if (met.count > 0) body(met);
    } while (met.count == kBlock);
  }

  // The number of a pair's slot is the sum of these two parts.
  typename M::Words own_slot_parts() const {
    return window_ ? window_->own_slot_parts() : blocks_->own_slot_parts();
  }
  uint32_t slot_part(const Met<M>& met, int i) const {
    return window_ ? window_->slot_part(met, i) : blocks_->slot_part(met, i);
  }

  // The lanes' rows as `dim` vectors.
  void read(const Features<T>& array, int head, Real* columns) const {
    const T* rows[kLanes];
    for (int lane = 0; lane < kLanes; ++lane) rows[lane] = array.row(larger(token[lane], 0), head);
    int c = 0;
    for (; c + kLanes <= array.dim; c += kLanes) {
      V square[kLanes];
      JAXKNN_UNROLL_ALL
      for (int lane = 0; lane < kLanes; ++lane) square[lane] = load<kLanes>(rows[lane] + c);
      transpose(square);
      JAXKNN_UNROLL_ALL
      for (int i = 0; i < kLanes; ++i) store<kLanes>(columns + (c + i) * kLanes, square[i]);
    }
    for (; c < array.dim; ++c) {
      for (int lane = 0; lane < kLanes; ++lane) columns[c * kLanes + lane] = widen(rows[lane][c]);
    }
  }

  // Writes the vectors times `factor`, and clears them.
  void flush(const Features<T>& array, int head, V factor, Real* columns) const {
    int c = 0;
    for (; c + kLanes <= array.dim; c += kLanes) {
      V square[kLanes];
      JAXKNN_UNROLL_ALL
      for (int i = 0; i < kLanes; ++i)
        square[i] = factor * load<kLanes>(columns + (c + i) * kLanes);
      transpose(square);
      for (int lane = 0; lane < kLanes; ++lane) {
        if (token[lane] >= 0) store<kLanes>(array.row(token[lane], head) + c, square[lane]);
      }
    }
    for (; c < array.dim; ++c) {
      for (int lane = 0; lane < kLanes; ++lane) {
        if (token[lane] < 0) continue;
        array.row(token[lane], head)[c] = narrow<T>(factor[lane] * columns[c * kLanes + lane]);
      }
    }
    std::fill_n(columns, array.dim * kLanes, 0);
  }

 private:
  std::optional<WindowPatch<M, kSide>> window_;
  std::optional<BlockPatch<M, kSide>> blocks_;
};

}  // namespace jaxknn::cpu
