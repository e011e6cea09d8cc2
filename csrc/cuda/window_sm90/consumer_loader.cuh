// The warps that tell the consumers of each work tile, and bring their own rows.
#pragma once

#include "cuda/window_sm90/tile_list.cuh"

namespace jaxknn::gpu {

template <class Kernel, class B>
JAXKNN_DEVICE void load_for_consumers(const Problem& p, const Window& window, const TilePlan& plan,
                                      const B& blocks, int first_consumer, int consumers) {
  using M = Memory<Kernel>;
  constexpr Side kSide = Kernel::kSide;
  const M memory;
  typename M::SharedStorage& storage = memory.storage();
  const int lane = threadIdx.x % kWarpSize;
  uint32_t parity = 0;
#pragma unroll 1
  for (int number = blockIdx.x; number < plan.work_tiles; number += gridDim.x, parity ^= 1) {
    const WorkTile<kSide> work(window, plan, number);
#pragma unroll 1
    for (int consumer = first_consumer; consumer < first_consumer + consumers; ++consumer) {
      const Shared full = shared_address(&storage.own.full[consumer]);
      int begin[kAxes], layer = M::kByKey ? p.group.value() : 1;
      WorkTileParams params = {work.entry, work.head,
                               *p.scale.at<const float>(p.batch, work.entry)};
#pragma unroll
      for (int a = 0; a < kAxes; ++a) {
        begin[a] = work.begin[a], params.tiled_axes |= (work.tiles[a] > 1) << a;
        if (a != plan.stacked) {
          layer *= work.tiles[a];
          continue;
        }
        begin[a] += consumer << plan.axes[a].own_bits;
        const Interval met = work.meets(window, a, begin[a], 1 << plan.axes[a].own_bits);
        if (met.size() > 0) {
          params.before = plan.axes[a].tile.quotient(met.begin - work.halo[a].begin);
          params.tiles = work.tiles_up_to(plan, a, met.end) - params.before;
        }
        params.after = work.tiles[a] - params.before - params.tiles;
      }
      if constexpr (std::is_same_v<B, Blocks>) {
        params.before = params.after = 0, params.tiled_axes = 1 << (kAxes - 1);
        params.tiles = TileList<Kernel>(p, blocks, work).count();
      }
      params.before *= layer, params.tiles *= layer, params.after *= layer;

      const auto for_each_box = [&](auto body) {
#pragma unroll 1
        for (int array = 0; array < Kernel::kOwnArrays && params.tiles > 0; ++array) {
          const Mapped& from = plan.own[array];
          for_each_panel<typename M::Own>(
              window, work.in, first_plane_of(p, window, kSide, from, work.entry), work.head, begin,
              [&](int offset, const auto& at) {
                body(memory.own(consumer, array) + offset, from.map, at);
              });
        }
      };
      for_each_box([](Shared, const TensorMap& map, const auto& at) { prefetch_box(map, at); });
      if (lane == 0) storage.params[parity][consumer] = params;
#pragma unroll 1
      for (int row = lane; row < kConsumerTokens && params.tiles > 0; row += kWarpSize) {
        OwnToken own;
        int place[kAxes];
        bool inside = true;
#pragma unroll
        for (int a = 0; a < kAxes; ++a) {
          const TilePlan::Axis& axis = plan.axes[a];
          const int wanted = begin[a] + (row >> axis.inner_bits & ((1 << axis.own_bits) - 1));
          place[a] = smaller(wanted, work.places(window, a) - 1), inside &= place[a] == wanted;
          own.reach[a] = window.axes[a].reach(kSide, place[a], work.in.count[a]);
        }
        if constexpr (std::is_same_v<B, Blocks>)
          own.reach[kAxes - 1] = TileList<Kernel>(p, blocks, work).reach(place[kAxes - 1]);
        const int token = window.token_at(kSide, work.in, place);
        own.token = inside ? token : -1;
        storage.tokens[parity][consumer][row] = own;
        Kernel::send_own_terms(p, params, token,
                               shared_address(&storage.own_terms[parity][consumer][row]));
      }
      wait_for_phase(shared_address(&storage.own.empty[consumer]), parity ^ 1);
      for_each_box([&](Shared to, const TensorMap& map, const auto& at) {
        copy_box(to, map, at, M::Own::kPanelBytes, full);
      });
      expect_own_copies(full);
      arrive(full);
    }
  }
  wait_for_copies();
}

}  // namespace jaxknn::gpu
