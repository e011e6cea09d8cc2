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

  JAXKNN_DEVICE void sweep(Kernel& kernel, Logits<Kernel>& logits, Masks<Kernel> masks, int before,
                           int tiles) {
    typename M::SharedStorage& storage = memory_.storage();
    int number = 0;
    skip(before);
    // Two consumers in step would leave the tensor cores idle together, so on a long work tile the
    // second starts late. Only wide kernels with much to weigh gain from that.
    bool staggers =
        (Kernel::kDotsUseSecond || !Kernel::kIsBare) && Kernel::kDim == 128 && plan_.is_long;
#pragma unroll 1
    do {
      const typename M::Cursor first = next(), second = next();
      wait(first);
      if (Kernel::kDotsUseSecond) wait(second);
      if (staggers && consumer_ == 1) wait_for_phase(shared_address(&storage.head_start), 0);
      begin_products();
      kernel.start_dots(memory_.tile(first.stage), memory_.tile(second.stage));
      end_products();
      const Mask mask = masks.at(storage, first.stage);
      const auto& terms = storage.terms[M::kByKey ? second.stage : 0];
      if constexpr (M::kByKey) kernel.look_at(terms);
      wait_for_products();
      if (staggers && consumer_ == 0) release(storage.head_start);
      staggers = false;
      if (!Kernel::kSumsUseFirst) release(first);
      if (!Kernel::kSumsUseSecond) release(second);
      if (number == tiles - 1) release(storage.own.empty[consumer_]);

      kernel.weigh(mask, terms, logits);
      if (!Kernel::kDotsUseSecond) wait(second);
      kernel.pin_sums();
      begin_products();
      kernel.start_sums(memory_.tile(first.stage), memory_.tile(second.stage));
      end_products();
      logits.end_tile(mask);
      wait_for_products();
      kernel.pin_sums();
      if (Kernel::kSumsUseFirst) release(first);
      if (Kernel::kSumsUseSecond) release(second);
    } while (++number < tiles);
  }

  JAXKNN_DEVICE typename M::Cursor next() {
    const typename M::Cursor now = cursor_;
    cursor_.advance();
    return now;
  }

  // A consumer that ran on without waiting could mistake an earlier phase for the one that it
  // wants.
  JAXKNN_DEVICE void skip(int tiles) {
#pragma unroll 1
    for (int left = 2 * tiles; left > 0; --left, cursor_.advance()) wait(cursor_), release(cursor_);
  }

  JAXKNN_DEVICE void wait(const typename M::Cursor& at) const {
    wait_for_phase(shared_address(&memory_.storage().pipeline.full[at.stage]), at.parity);
    if (M::kGathers) publish_shared();
  }
  JAXKNN_DEVICE void release(const typename M::Cursor& at) const {
    release(memory_.storage().pipeline.empty[at.stage]);
  }
  JAXKNN_DEVICE void release(const uint64_t& barrier) const { arrive(shared_address(&barrier)); }

  const Problem& p_;
  const TilePlan& plan_;
  const int consumer_;
  const M memory_;
  typename M::Cursor cursor_;
};

}  // namespace jaxknn::gpu
