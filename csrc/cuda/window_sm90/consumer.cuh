// Takes a consumer through its work tiles, and through each one's tiles.
#pragma once

#include "cuda/window_sm90/task.cuh"

namespace jaxknn::gpu {

template <class Kernel>
class Consumer {
 public:
  JAXKNN_DEVICE Consumer(const Problem& p, const TilePlan& plan, int consumer)
      : p_(p), plan_(plan), consumer_(consumer) {}

  JAXKNN_DEVICE void run() {
    typename M::SharedStorage& storage = memory_.storage();
    const int row = threadIdx.x % kWarpgroupThreads / kWarpSize * 16 + threadIdx.x % kWarpSize / 4;
    if constexpr (Kernel::kCells > 0) Logits<Kernel>::clear_part(plan_);
    uint32_t parity = 0;
#pragma unroll 1
    for (int number = blockIdx.x; number < plan_.work_tiles; number += gridDim.x, parity ^= 1) {
      wait_for_phase(shared_address(&storage.own.full[consumer_]), parity);
      const WorkTileParams params = storage.params[parity][consumer_];
      // The shuffles show that all lanes agree.
      const int tiles = shuffle(params.tiles, 0), after = shuffle(params.after, 0);
      if (tiles == 0) {
        release(storage.own.empty[consumer_]);
      } else {
        const OwnToken* const own = storage.tokens[parity][consumer_] + row;
        const Task task = {p_, params.entry, params.head, {own[0].token, own[8].token}};
        Kernel kernel(task, params.scale, memory_.own(consumer_, 0),
                      storage.own_terms[parity][consumer_] + row);
        Logits<Kernel> logits(p_, plan_, memory_, params, parity, consumer_, row);
        sweep(kernel, logits, {plan_, memory_, own, shuffle(params.tiled_axes, 0)},
              shuffle(params.before, 0), tiles);
        kernel.store(task);
        sync_warp();
      }
      skip(after);
    }
  }

 private:
  using M = Memory<Kernel>;
  using Cursor = typename M::Cursor;

  // When a tile's mask is made. Each kernel has what was fastest on an H100.
  enum class MaskTime { kDuringLastSums, kBeforeDots, kDuringDots };
  static constexpr MaskTime kMaskTime =
      Kernel::kDim == 64 && Kernel::kConsumers > 2 && Kernel::kWidth < 112 ? MaskTime::kBeforeDots
      : Kernel::kDim == 128 && Kernel::kDotsUseSecond && !M::kGathers ? MaskTime::kDuringLastSums
                                                                      : MaskTime::kDuringDots;

  // Consumers with much to weigh fall into step, and leave the tensor cores idle together. So on a
  // long work tile they take turns at one part of each tile.
  enum class Part { kNone, kDots, kWeights };
  static constexpr Part kInTurns = Kernel::kIsBare || Kernel::kDim != 128 ? Part::kNone
                                   : Kernel::kDotsUseSecond               ? Part::kWeights
                                                                          : Part::kDots;

  JAXKNN_DEVICE void sweep(Kernel& kernel, Logits<Kernel>& logits, Masks<Kernel> masks, int before,
                           int tiles) {
    typename M::SharedStorage& storage = memory_.storage();
    int number = 0;
    Mask mask;
    const auto wait_for_dots = [&](Cursor at) {
      wait(at);
      if (Kernel::kDotsUseSecond) at.advance(), wait(at);
    };
    const auto look_at = [&](Cursor at) {
      mask = masks.at(storage, at.stage);
      if constexpr (M::kByKey) at.advance(), kernel.look_at(storage.terms[at.stage]);
    };
    skip(before);
#pragma unroll 1
    do {
      const Cursor first = next(), second = next();
      const StagedTile tile = {memory_.tile(first.stage), memory_.tile(second.stage),
                               shared_address(storage.ones)};
      if (kMaskTime != MaskTime::kDuringLastSums || number == 0) {
        wait_for_dots(first);
        if (kMaskTime != MaskTime::kDuringDots) look_at(first);
      }
      await_turn(Part::kDots);
      begin_products();
      kernel.start_dots(tile.first, tile.second);
      end_products();
      if (kMaskTime == MaskTime::kDuringDots) look_at(first);
      wait_for_products();
      pass_turn(Part::kDots);
      if (!Kernel::kSumsUseFirst) release(first);
      if (!Kernel::kSumsUseSecond) release(second);
      if (number == tiles - 1) release(storage.own.empty[consumer_]);

      await_turn(Part::kWeights);
      kernel.weigh(mask, storage.terms[M::kByKey ? second.stage : 0], logits);
      pass_turn(Part::kWeights);
      if (!Kernel::kDotsUseSecond) wait(second);
      kernel.pin_sums();
      begin_products();
      kernel.start_sums(tile);
      end_products();
      logits.end_tile(mask);
      if (kMaskTime == MaskTime::kDuringLastSums && number < tiles - 1)
        wait_for_dots(cursor_), look_at(cursor_);
      wait_for_products();
      kernel.pin_sums();
      if (Kernel::kSumsUseFirst) release(first);
      if (Kernel::kSumsUseSecond) release(second);
    } while (++number < tiles);
  }

  JAXKNN_DEVICE void await_turn(Part part) {
    if (kInTurns == Part::kNone || part != kInTurns || !plan_.is_long) return;
    wait_for_phase(shared_address(&memory_.storage().turns[consumer_]), turn_ ^ (consumer_ == 0));
    turn_ ^= 1;
  }
  JAXKNN_DEVICE void pass_turn(Part part) const {
    if (kInTurns == Part::kNone || part != kInTurns || !plan_.is_long) return;
    release(memory_.storage().turns[consumer_ == Kernel::kConsumers - 1 ? 0 : consumer_ + 1]);
  }

  JAXKNN_DEVICE Cursor next() {
    const Cursor now = cursor_;
    cursor_.advance();
    return now;
  }

  // A consumer that ran on without waiting could mistake an earlier phase for the one that it
  // wants.
  JAXKNN_DEVICE void skip(int tiles) {
#pragma unroll 1
    for (int left = 2 * tiles; left > 0; --left, cursor_.advance()) {
      wait(cursor_), release(cursor_);
      if (left % 2 == 1) await_turn(kInTurns), pass_turn(kInTurns);
    }
  }

  JAXKNN_DEVICE void wait(const Cursor& at) const {
    wait_for_phase(shared_address(&memory_.storage().pipeline.full[at.stage]), at.parity);
    if (M::kGathers) publish_shared();
  }
  JAXKNN_DEVICE void release(const Cursor& at) const {
    release(memory_.storage().pipeline.empty[at.stage]);
  }
  JAXKNN_DEVICE void release(const uint64_t& barrier) const { arrive(shared_address(&barrier)); }

  const Problem& p_;
  const TilePlan& plan_;
  const int consumer_;
  const M memory_;
  Cursor cursor_;
  uint32_t turn_ = 0;  // its parity
};

}  // namespace jaxknn::gpu
