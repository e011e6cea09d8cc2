// The warp that sends each work tile's tiles through the pipeline.
#pragma once

#include "cuda/device/column.cuh"
#include "cuda/window_sm90/tile_list.cuh"

namespace jaxknn::gpu {

template <class Kernel>
class PipelineLoader {
 public:
  JAXKNN_DEVICE PipelineLoader(const Problem& p, const Window& window, const TilePlan& plan)
      : p_(p), window_(window), plan_(plan) {
#pragma unroll
    for (int run = 0; run < kRuns && M::kByKey; ++run) {
      int rest = run * kWarpSize + threadIdx.x % kWarpSize;
#pragma unroll
      for (int a = kAxes - 1; a >= 0; --a) {
        const int offset = a == 0 ? rest : plan.axes[a].tile.divide(rest);
        offsets_[run] |= offset << 8 * a;
        tokens_[run] += offset * query_step(a) * window.axes[a].dilation.value();
      }
    }
  }

  template <class B>
  JAXKNN_DEVICE void run(const B& blocks) {
#pragma unroll 1
    for (int number = blockIdx.x; number < plan_.work_tiles; number += gridDim.x) {
      const WorkTile<kSide> work(window_, plan_, number);
      const int planes[2] = {first_plane_of(p_, window_, kOther, plan_.other[0], work.entry),
                             first_plane_of(p_, window_, kOther, plan_.other[1], work.entry)};
      const auto send_heads = [&](const Corner& corner) {
        if constexpr (M::kByKey) {
#pragma unroll 1
          for (int member = 0; member < p_.group.value(); ++member)
            send(work, planes, work.head * p_.group.value() + member, corner);
        } else {
          send(work, planes, p_.group.quotient(work.head), corner);
        }
      };
      if constexpr (std::is_same_v<B, Blocks>) {
        TileList<Kernel>(p_, blocks, work).for_each([&](int first) {
          send_heads({{0, 0, first}, 0});
        });
      } else {
        const int last_plane =
            window_.axes[0].count_on(kOther, work.in.count[0]) - plan_.axes[0].tile.value();
        int at[kAxes] = {work.halo[0].begin, work.halo[1].begin, work.halo[2].begin};
#pragma unroll 1
        for (int left = work.tiles[0] * work.tiles[1] * work.tiles[2]; left > 0; --left) {
          send_heads({{smaller(at[0], last_plane), at[1], at[2]}, at[0]});
          move_on(work, at);
        }
      }
    }
    wait_for_copies();
  }

 private:
  using M = Memory<Kernel>;
  static constexpr Side kSide = Kernel::kSide, kOther = opposite(kSide);

  JAXKNN_DEVICE void move_on(const WorkTile<kSide>& work, int (&at)[kAxes]) const {
    bool carries = true;
    const auto step = [&](int a, bool now) {
      const int next = at[a] + plan_.axes[a].tile.value();
      const bool moves = carries && now, wraps = next >= work.halo[a].end;
      at[a] += moves * (plan_.axes[a].tile.value() - wraps * (next - work.halo[a].begin));
      carries = moves ? wraps : carries;
    };
#pragma unroll
    for (int a = kAxes - 1; a >= 0; --a) step(a, a != plan_.stacked);
#pragma unroll
    for (int a = 0; a < kAxes; ++a) step(a, a == plan_.stacked);
  }

  JAXKNN_DEVICE void send(const WorkTile<kSide>& work, const int (&planes)[2], int head,
                          const Corner& corner) {
    auto& barriers = memory_.storage().pipeline;
    const int panel_bytes = plan_.tile_volume * M::Tile::kRowBytes;
#pragma unroll
    for (int array = 0; array < 2; ++array, cursor_.advance()) {
      const Shared stage = memory_.tile(cursor_.stage),
                   full = shared_address(&barriers.full[cursor_.stage]);
      wait_for_phase(shared_address(&barriers.empty[cursor_.stage]), cursor_.parity ^ 1);
      for_each_panel<typename M::Tile>(
          window_, work.in, planes[array], head, corner.place, [&](int offset, const auto& at) {
            copy_box(stage + offset, plan_.other[array].map, at, panel_bytes, full);
          });
      if (array == 0 && threadIdx.x % kWarpSize == 0)
        memory_.storage().corners[cursor_.stage] = corner;
      if constexpr (M::kByKey) {
        if (array == 1) send_terms(work, head, corner, full);
      }
      arrive(full);
    }
  }

  // They lie too far apart for TMA. A column past the tile or the grid gets zeros.
  JAXKNN_DEVICE void send_terms(const WorkTile<kSide>& work, int head, const Corner& corner,
                                Shared full) const {
    uint32_t first = 0, room = 0;  // a byte's top bit gets set by an offset that is too large
#pragma unroll
    for (int a = 0; a < kAxes; ++a) {
      first +=
          (work.in.group[a] + window_.axes[a].dilation.value() * corner.place[a]) * query_step(a);
      room |= (128 - smaller(work.in.count[a] - corner.place[a], plan_.axes[a].tile.value()))
              << 8 * a;
    }
    const Column terms(p_.row_terms.at<TileTerms>(work.entry), head, p_.row_terms.token_bytes);
    auto& staged = memory_.storage().terms[cursor_.stage];
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const int column = run * kWarpSize + threadIdx.x % kWarpSize;
      if (column >= Kernel::kWidth) continue;
      const TileTerms* const from = &terms[first + tokens_[run]];
      const bool exists = ((offsets_[run] + room) & 0x808080) == 0;
      copy_or_clear<8>(shared_address(&staged.exact[column]), &from->logsumexp, exists);
      copy_or_clear<8>(shared_address(&staged.usual[column]), &from->folded, exists);
    }
    expect_own_copies(full);
  }

  JAXKNN_DEVICE uint32_t query_step(int a) const {
    return window_.steps[static_cast<int>(Side::kQueries)][a];
  }

  const Problem& p_;
  const Window& window_;
  const TilePlan& plan_;
  const M memory_;
  typename M::Cursor cursor_;
  // For this lane's columns: a byte of offset along each axis, and that in tokens.
  static constexpr int kRuns = ceil_div(Kernel::kWidth, kWarpSize);
  uint32_t offsets_[kRuns] = {}, tokens_[kRuns] = {};
};

}  // namespace jaxknn::gpu
