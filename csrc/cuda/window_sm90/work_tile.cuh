// Where a work tile and its boxes lie. Only the loading warps work this out.
#pragma once

#include "cuda/window_sm90/memory.cuh"

namespace jaxknn::gpu {

template <Side kSide>
struct WorkTile {
  int entry, head;
  Window::Sublattice in;
  int begin[kAxes];
  Interval halo[kAxes];
  int tiles[kAxes];

  JAXKNN_DEVICE WorkTile(const Window& window, const TilePlan& plan, int number) : entry(number) {
    if (plan.heads_first) head = plan.heads.divide(entry);
    int box = plan.boxes.divide(entry);
    if (!plan.heads_first) head = plan.heads.divide(entry);
#pragma unroll
    for (int a = kAxes - 1; a >= 0; --a) {
      const WindowAxis& axis = window.axes[a];
      int run = plan.axes[a].boxes.divide(box);
      in.group[a] = axis.dilation.divide(run), in.count[a] = axis.count(in.group[a]);
      begin[a] = run * plan.axes[a].block;
      halo[a] = meets(window, a, begin[a], plan.axes[a].block);
      tiles[a] = tiles_up_to(plan, a, halo[a].end);
    }
  }

  JAXKNN_DEVICE int places(const Window& window, int a) const {
    return window.axes[a].count_on(kSide, in.count[a]);
  }

  JAXKNN_DEVICE Interval meets(const Window& window, int a, int first, int extent) const {
    const Interval own = {first, smaller(first + extent, places(window, a))};
    return own.size() > 0 ? window.axes[a].reach(kSide, own, in.count[a]) : Interval{0, 0};
  }

  JAXKNN_DEVICE int tiles_up_to(const TilePlan& plan, int a, int end) const {
    return plan.axes[a].tile.quotient(end - halo[a].begin + plan.axes[a].tile.value() - 1);
  }
};

// Calls `body(offset, at)` for each panel of a box. `first_plane` is where the entry starts on the
// first axis.
template <class Panels, class Body>
JAXKNN_DEVICE void for_each_panel(const Window& window, const Window::Sublattice& in,
                                  int first_plane, int head, const int (&place)[kAxes], Body body) {
  const auto index = [&](int a) {
    return in.group[a] + window.axes[a].dilation.value() * place[a];
  };
#pragma unroll
  for (int panel = 0; panel < Panels::kCount; ++panel) {
    const int at[] = {panel * Panels::kColumns, head, index(2), index(1), first_plane + index(0)};
    body(panel * Panels::kPanelBytes, at);
  }
}

JAXKNN_DEVICE int first_plane_of(const Problem& p, const Window& window, Side side,
                                 const Mapped& mapped, int entry) {
  return mapped.array.stored_entry(p.batch, entry) *
         window.lengths[static_cast<int>(side)][0].value();
}

}  // namespace jaxknn::gpu
