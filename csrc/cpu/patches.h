// A patch of tokens that meet nearly the same others, one in each lane of a vector.
#pragma once

#include <optional>
#include <variant>

#include "cpu/block_patches.h"
#include "cpu/table_patches.h"
#include "cpu/window_patches.h"

namespace jaxknn::cpu {

// Each has the `count` of a batch entry's patches, and the `slots` of a query.
using Patching = std::variant<WindowPatching, BlockPatching, TablePatching>;

// It may read the problem's heads as tokens.
inline Patching cut_into_patches(const Geometry& geometry, Problem& p, Side side, int lanes) {
  if (const auto* window = std::get_if<Window>(&geometry))
    return WindowPatching(*window, side, lanes);
  if (const auto* blocks = std::get_if<Blocks>(&geometry))
    return BlockPatching(*blocks, p, side, lanes);
  return TablePatching(std::get<Table>(geometry), p, side, lanes);
}

// One type serves all geometries, so that the kernels are compiled once.
template <class M, Side kSide>
class Patch {
 public:
  using Words = typename M::Words;

  int token[M::kWidth];  // negative if the lane has none

  Patch(const Patching& patching, const Batch& batch, int entry, int number) {
    if (const auto* boxes = std::get_if<WindowPatching>(&patching)) {
      window_.emplace(*boxes, batch, entry, number, token);
    } else if (const auto* runs = std::get_if<BlockPatching>(&patching)) {
      blocks_.emplace(*runs, batch, entry, number, token);
    } else {
      table_.emplace(std::get<TablePatching>(patching), batch, entry, number, token);
    }
  }

  // Calls `body` on runs of the tokens for which `is_visible` holds. `bias` may be null.
  template <class IsVisible, class Body>
  void for_each_met(const typename M::Real* bias, IsVisible is_visible, Body body) {
    Met<M> met;
    do {
      met.count = 0;
      visit([&](auto& kind) { kind.find_more(met, bias, is_visible); });
      if (met.count > 0) body(met);
    } while (met.count == kBlock);
  }

  // The number of a pair's slot is the sum of these two parts.
  Words own_slot_parts() {
    return visit([](const auto& kind) { return kind.own_slot_parts(); });
  }
  Words slot_parts(const Met<M>& met, int i) {
    return visit([&](const auto& kind) { return kind.slot_parts(met, i); });
  }

 private:
  // std::visit may call through a table, and so leave the instruction set.
  template <class Body>
  auto visit(Body body) {
    return window_ ? body(*window_) : blocks_ ? body(*blocks_) : body(*table_);
  }

  std::optional<WindowPatch<M, kSide>> window_;
  std::optional<BlockPatch<M, kSide>> blocks_;
  std::optional<TablePatch<M, kSide>> table_;
};

}  // namespace jaxknn::cpu
