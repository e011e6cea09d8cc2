// The warps that tell the teams of each item, and bring their own rows.
#pragma once

#include "cuda/window_sm90/work_tile.cuh"

namespace jaxknn::gpu {

template <class Kernel>
__device__ __forceinline__ void load_for_teams(const Problem& p, const Window& window,
                                               const TilePlan& plan, int first_team, int teams) {
  using M = Memory<Kernel>;
  constexpr Side kSide = Kernel::kSide;
  const M memory;
  typename M::Board& board = memory.board();
  const int lane = threadIdx.x % kWarpSize;
  uint32_t parity = 0;
#pragma unroll 1
  for (int number = blockIdx.x; number < plan.items; number += gridDim.x, parity ^= 1) {
    const Item<kSide> item(window, plan, number);
#pragma unroll 1
    for (int team = first_team; team < first_team + teams; ++team) {
      const Shared full = shared_address(&board.own.full[team]);
      int begin[kAxes], layer = M::kByKey ? p.group.value() : 1;
      Brief brief = {item.entry, item.head, *p.scale.at<const float>(p.batch, item.entry)};
#pragma unroll
      for (int a = 0; a < kAxes; ++a) {
        begin[a] = item.begin[a], brief.tiled_axes |= (item.tiles[a] > 1) << a;
        if (a != plan.stacked) {
          layer *= item.tiles[a];
          continue;
        }
        begin[a] += team << plan.axes[a].own_bits;
        const Interval met = item.meets(window, a, begin[a], 1 << plan.axes[a].own_bits);
        if (met.size() > 0) {
          brief.before = plan.axes[a].tile.quotient(met.begin - item.halo[a].begin);
          brief.tiles = item.tiles_up_to(plan, a, met.end) - brief.before;
        }
        brief.after = item.tiles[a] - brief.before - brief.tiles;
      }
      brief.before *= layer, brief.tiles *= layer, brief.after *= layer;

      const auto for_each_box = [&](auto body) {
#pragma unroll 1
        for (int array = 0; array < Kernel::kOwnArrays && brief.tiles > 0; ++array) {
          const Mapped& from = plan.own[array];
          for_each_panel<typename M::Own>(window, item.in,
                                          first_plane_of(p, window, kSide, from, item.entry),
                                          item.head, begin, [&](int offset, const auto& at) {
                                            body(memory.own(team, array) + offset, from.map, at);
                                          });
        }
      };
      for_each_box([](Shared, const TensorMap& map, const auto& at) { prefetch_box(map, at); });
      if (lane == 0) board.briefs[parity][team] = brief;
#pragma unroll 1
      for (int row = lane; row < kTeamTokens && brief.tiles > 0; row += kWarpSize) {
        OwnToken own;
        int place[kAxes];
        bool inside = true;
#pragma unroll
        for (int a = 0; a < kAxes; ++a) {
          const TilePlan::Axis& axis = plan.axes[a];
          const int wanted = begin[a] + (row >> axis.inner_bits & ((1 << axis.own_bits) - 1));
          place[a] = smaller(wanted, item.places(window, a) - 1), inside &= place[a] == wanted;
          own.reach[a] = window.axes[a].reach(kSide, place[a], item.in.count[a]);
        }
        const int token = window.token_at(kSide, item.in, place);
        own.token = inside ? token : -1;
        board.tokens[parity][team][row] = own;
        Kernel::send_own_terms(p, brief, token,
                               shared_address(&board.own_terms[parity][team][row]));
      }
      wait_for_phase(shared_address(&board.own.empty[team]), parity ^ 1);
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
