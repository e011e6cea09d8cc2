// Where a work tile and its boxes lie. Only the loading warps work this out.
#pragma once

#include "cuda/mma/labels.cuh"
#include "cuda/window_sm90/memory.cuh"

namespace jaxknn::gpu {

JAXKNN_DEVICE int first_plane_of(const Problem& p, const Window& window, Side side,
                                 const Mapped& mapped, int entry) {
  return mapped.array.stored_entry(p.batch, entry) *
         window.lengths[static_cast<int>(side)][0].value();
}

template <class Kernel>
class WorkTiles {
 public:
  JAXKNN_DEVICE WorkTiles(const Problem& p, const Window& window, const TilePlan& plan)
      : p_(p), window_(window), plan_(plan) {}

  // For a whole warp. Calls `body` with each of the block's, in shared memory. Placing one takes as
  // long as a small window's arithmetic, so several lanes each place one.
  template <class Body>
  JAXKNN_DEVICE void for_each(Body body) const {
    WorkTile* const own = M().storage().work_tiles[threadIdx.x / kWarpSize];
    const int lane = threadIdx.x % kWarpSize,
              count = (plan_.work_tiles - 1 - blockIdx.x) / gridDim.x + 1;
#pragma unroll 1
    for (int i = 0; i < count; ++i) {
      WorkTile& work = own[i % M::kWorkTilesAtOnce];
      if (i % M::kWorkTilesAtOnce == 0) {
        sync_warp();
        if (lane < smaller(M::kWorkTilesAtOnce, count - i)) place(number_in(i + lane), own[lane]);
        sync_warp();
      }
      if (M::kIsWindow && window_.narrows) narrow(work);
      body(work);
    }
  }

  // The layers that a consumer meets.
  JAXKNN_DEVICE Interval run_of(const WorkTile& work, int consumer) const {
    const WindowAxis& axis = window_.axes[plan_.stacked];
    const TilePlan::Axis& cut = plan_.axes[plan_.stacked];
    const WorkTile::Axis stack = work.axes[plan_.stacked];
    const int own = stack.begin + (consumer << cut.own_bits);
    const Interval met =
        axis.reach(kSide, {own, own + (1 << cut.own_bits)}, axis.whole(stack.group, stack.count));
    if (met.size() == 0) return {0, 0};
    const auto up_to = [&](int end) {
      return count_tiles(axis, stack.count, cut.tile, {stack.halo.begin, end});
    };
    const int first = clamp(met.begin, stack.halo.begin, stack.halo.end - 1);
    return {up_to(first + 1) - 1, up_to(clamp(met.end, first + 1, stack.halo.end))};
  }

  // Of the tile with this number. The stacked axis advances last.
  JAXKNN_DEVICE Corner corner_of(const WorkTile& work, uint32_t number) const {
    Corner corner = {};
    int digits[kAxes];
#pragma unroll
    for (int a = kAxes - 1; a >= 0; --a) {
      const uint32_t base = a == plan_.stacked ? 1 : work.axes[a].tiles;
      digits[a] = 0;
      if (base > 1) digits[a] = number % base, number /= base;
    }
#pragma unroll
    for (int a = 0; a < kAxes; ++a) {
      const WindowAxis& axis = window_.axes[a];
      const Divisor tile = plan_.axes[a].tile;
      const int count = work.axes[a].count;
      int digit = digits[a] + (a == plan_.stacked) * number, first = work.axes[a].halo.begin;
#pragma unroll 1
      for (int seam = 0; seam < 2 * axis.periodic; ++seam) {
        const int end = larger(seam * count, first);
        const int before = tile.quotient(end - first + tile.value() - 1);
        if (digit >= before) digit -= before, first = end;
      }
      const int wanted = corner.place[a] = first + digit * tile.value();
      if (a > 0 && !axis.periodic) continue;
      const int end =
          axis.period_of(wanted, count) + axis.whole(0, count).real(opposite(kSide)).end;
      corner.place[a] = smaller(wanted, end - tile.value());
      corner.stale |= (wanted - corner.place[a]) << 8 * a;
    }
    if (plan_.is_long && corner.stale == 0 && is_whole(work, corner)) corner.stale = Corner::kWhole;
    return corner;
  }

 private:
  using M = Memory<Kernel>;
  static constexpr Side kSide = Kernel::kSide;

  // In each round the blocks take consecutive work tiles, and a full round rotates them.
  JAXKNN_DEVICE int number_in(uint32_t round) const {
    const uint32_t first = round * gridDim.x;
    const bool is_full = gridDim.x <= plan_.work_tiles - first;
    if (plan_.rotation == 0 || !is_full) return first + blockIdx.x;
    return first + (blockIdx.x + round * plan_.rotation) % gridDim.x;
  }

  JAXKNN_DEVICE bool is_whole(const WorkTile& work, const Corner& corner) const {
    bool found = plan_.tile_volume == Kernel::kWidth;
#pragma unroll
    for (int a = 0; a < kAxes; ++a) {
      if (!(plan_.real_axes >> a & 1)) continue;
      const WindowAxis& axis = window_.axes[a];
      const Line line = axis.whole(work.axes[a].group, work.axes[a].count);
      const int first = work.axes[a].begin, last = first + plan_.axes[a].block - 1;
      found = found && last < line.real(kSide).end &&
              axis.reach(kSide, last, line).begin <= corner.place[a] &&
              axis.reach(kSide, first, line).end - corner.place[a] >= plan_.axes[a].tile.value();
    }
    return found;
  }

  JAXKNN_DEVICE void place(int number, WorkTile& work) const {
    const int fast = plan_.fast.divide(number);
    int box = plan_.boxes.divide(number), entry = number * plan_.fast.value() + fast;
    work.head = plan_.heads.divide(entry), work.entry = entry;
#pragma unroll 1
    for (int i = 0; i < 2; ++i)
      work.planes[i] = first_plane_of(p_, window_, opposite(kSide), plan_.other[i], entry);
    int layer = 1, tiled_axes = 0;
#pragma unroll 1
    for (int a = kAxes - 1; a >= 0; --a) {
      const WindowAxis& axis = window_.axes[a];
      const TilePlan::Axis& cut = plan_.axes[a];
      int run = cut.boxes.divide(box);
      const Line line = axis.line(axis.dilation.divide(run));
      const Interval halo = axis.reach(kSide, {run * cut.block, (run + 1) * cut.block}, line);
      const int tiles = count_tiles(axis, line.count, cut.tile, halo);
      work.axes[a] = {line.group, run * cut.block, halo, tiles, line.count};
      layer *= a == plan_.stacked ? 1 : tiles, tiled_axes |= (tiles > 1) << a;
    }
    work.layer = layer, work.tiled_axes = tiled_axes;
  }

  JAXKNN_DEVICE void narrow(WorkTile& work) const {
    constexpr int a = kAxes - 1;
    WorkTile::Axis along = work.axes[a];
    const Interval own = {along.begin, smaller(along.begin + plan_.axes[a].block, along.count)};
    const Interval met =
        narrowed(window_.axes[a], window_.axes[a].whole(along.group, along.count), kSide,
                 window_.mask(kSide, p_.batch, work.entry), own, along.halo);
    // Rows that meet nothing need a tile too, to store their zeros.
    along.halo = met.size() > 0 ? met : along.halo.within({0, along.halo.begin + 1});
    along.tiles = count_tiles(window_.axes[a], along.count, plan_.axes[a].tile, along.halo);
    sync_warp();
    if (threadIdx.x % kWarpSize == 0) work.axes[a] = along;
    if (threadIdx.x % kWarpSize == 0 && plan_.stacked != a) work.layer = along.tiles;
    sync_warp();
  }

  const Problem& p_;
  const Window& window_;
  const TilePlan& plan_;
};

// Calls `body(offset, at)` for each panel of a box. `first_plane` is where the entry starts on the
// first axis.
template <class Panels, class Body>
JAXKNN_DEVICE void for_each_panel(int first_plane, int head, const int (&index)[kAxes], Body body) {
#pragma unroll
  for (int panel = 0; panel < Panels::kCount; ++panel) {
    const int at[] = {panel * Panels::kColumns, head, index[2], index[1], first_plane + index[0]};
    body(panel * Panels::kPanelBytes, at);
  }
}

}  // namespace jaxknn::gpu
