// Takes a team through its items, and through each one's tiles.
#pragma once

#include "cuda/window_sm90/attention.cuh"

namespace jaxknn::gpu {

template <class Kernel>
class Team {
 public:
  __device__ __forceinline__ Team(const Problem& p, const TilePlan& plan, int team)
      : p_(p), plan_(plan), team_(team) {}

  __device__ __forceinline__ void run() {
    typename M::Board& board = memory_.board();
    const int row = threadIdx.x % kTeamThreads / kWarpSize * 16 + threadIdx.x % kWarpSize / 4;
    uint32_t parity = 0;
#pragma unroll 1
    for (int number = blockIdx.x; number < plan_.items; number += gridDim.x, parity ^= 1) {
      wait_for_phase(shared_address(&board.own.full[team_]), parity);
      const Brief brief = board.briefs[parity][team_];
      // The shuffles show that all lanes agree.
      const int tiles = shuffle(brief.tiles, 0), after = shuffle(brief.after, 0);
      if (tiles == 0) {
        release(board.own.empty[team_]);
      } else {
        const OwnToken* const own = board.tokens[parity][team_] + row;
        const Task task = {p_, brief.entry, brief.head, {own[0].token, own[8].token}};
        Kernel kernel(task, brief.scale, memory_.own(team_, 0),
                      board.own_terms[parity][team_] + row);
        sweep(kernel, {plan_, memory_, own, shuffle(brief.tiled_axes, 0)}, shuffle(brief.before, 0),
              tiles);
        kernel.store(task);
        sync_warp();
      }
      skip(after);
    }
  }

 private:
  using M = Memory<Kernel>;

  __device__ __forceinline__ void sweep(Kernel& kernel, Masks<Kernel> masks, int before,
                                        int tiles) {
    typename M::Board& board = memory_.board();
    int number = 0;
    skip(before);
    // Two teams in step would leave the tensor cores idle together, so on a long item the second
    // starts late. Only the widest backward kernels gain from that.
    bool staggers = Kernel::kDotsUseSecond && Kernel::kDim == 128 && !plan_.heads_first;
#pragma unroll 1
    do {
      const typename M::Cursor first = next(), second = next();
      wait(first);
      if (Kernel::kDotsUseSecond) wait(second);
      if (staggers && team_ == 1) wait_for_phase(shared_address(&board.head_start), 0);
      begin_products();
      kernel.start_dots(memory_.tile(first.slot), memory_.tile(second.slot));
      end_products();
      const Mask mask = masks.at(board.corners[first.slot]);
      wait_for_products();
      if (staggers && team_ == 0) release(board.head_start);
      staggers = false;
      if (!Kernel::kSumsUseFirst) release(first);
      if (!Kernel::kSumsUseSecond) release(second);
      if (number == tiles - 1) release(board.own.empty[team_]);

      kernel.weigh(mask, board.terms[M::kByKey ? second.slot : 0]);
      if (!Kernel::kDotsUseSecond) wait(second);
      kernel.pin_sums();
      begin_products();
      kernel.start_sums(memory_.tile(first.slot), memory_.tile(second.slot));
      end_products();
      wait_for_products();
      kernel.pin_sums();
      if (Kernel::kSumsUseFirst) release(first);
      if (Kernel::kSumsUseSecond) release(second);
    } while (++number < tiles);
  }

  __device__ __forceinline__ typename M::Cursor next() {
    const typename M::Cursor now = cursor_;
    cursor_.advance();
    return now;
  }

  // A team that ran on without waiting could mistake an earlier phase for the one that it wants.
  __device__ __forceinline__ void skip(int tiles) {
#pragma unroll 1
    for (int left = 2 * tiles; left > 0; --left, cursor_.advance()) wait(cursor_), release(cursor_);
  }

  __device__ __forceinline__ void wait(const typename M::Cursor& at) const {
    wait_for_phase(shared_address(&memory_.board().ring.full[at.slot]), at.parity);
  }
  __device__ __forceinline__ void release(const typename M::Cursor& at) const {
    release(memory_.board().ring.empty[at.slot]);
  }
  __device__ __forceinline__ void release(const uint64_t& barrier) const {
    arrive(shared_address(&barrier));
  }

  const Problem& p_;
  const TilePlan& plan_;
  const int team_;
  const M memory_;
  typename M::Cursor cursor_;
};

}  // namespace jaxknn::gpu
