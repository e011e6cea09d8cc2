// The warps that tell the consumers of each work tile, and bring their own rows.
#pragma once

#include "cuda/window_sm90/tile_list.cuh"

namespace jaxknn::gpu {

template <class Kernel>
class ConsumerLoader {
 public:
  JAXKNN_DEVICE ConsumerLoader(const Problem& p, const Window& window, const TilePlan& plan,
                               const typename Kernel::List& list)
      : p_(p), window_(window), plan_(plan), list_(list), all_(p, window, plan) {}

  JAXKNN_DEVICE void run(int first_consumer, int consumers) {
    all_.for_each([&](const WorkTile& work) {
#pragma unroll 1
      for (consumer_ = first_consumer; consumer_ < first_consumer + consumers; ++consumer_)
        load(work);
      parity_ ^= 1;
    });
    wait_for_copies();
  }

 private:
  using M = Memory<Kernel>;
  static constexpr Side kSide = Kernel::kSide;

  JAXKNN_DEVICE void load(const WorkTile& work) const {
    auto& barriers = memory_.storage().own;
    const Shared full = shared_address(&barriers.full[consumer_]);
    const bool works = send_params(work);
    if (works) {
      for_each_box(work,
                   [](Shared, const TensorMap& map, const auto& at) { prefetch_box(map, at); });
#pragma unroll 1
      for (int first = 0; first < kConsumerTokens; first += kWarpSize)
        send_row(work, first + threadIdx.x % kWarpSize);
    }
    wait_for_phase(shared_address(&barriers.empty[consumer_]), parity_ ^ 1);
    if (works) {
      for_each_box(work, [&](Shared to, const TensorMap& map, const auto& at) {
        copy_box(to, map, at, M::Own::kPanelBytes, full);
      });
    }
    expect_own_copies(full);
    arrive(full);
  }

  // Returns whether the consumer has any rows.
  JAXKNN_DEVICE bool send_params(const WorkTile& work) const {
    const float scale = *p_.scale.at<const float>(p_.batch, work.entry);
    Interval run = {};
    int layer = M::kByKey ? p_.group.value() : 1, after = 0, tiled_axes = 1 << (kAxes - 1);
    if constexpr (M::kIsWindow) {
      run = all_.run_of(work, consumer_), after = work.axes[plan_.stacked].tiles - run.end;
      layer *= work.layer, tiled_axes = work.tiled_axes;
    } else {
      run.end = TileList<Kernel>(p_, list_, work).count();
    }
    if (threadIdx.x % kWarpSize == 0) {
      memory_.storage().params[parity_][consumer_] = {
          work.entry,         work.head,     scale,     run.begin * layer,
          run.size() * layer, after * layer, tiled_axes};
    }
    return warp_any(run.size() > 0);  // shows that all lanes agree
  }

  JAXKNN_DEVICE int first_place(const WorkTile& work, int a) const {
    return work.axes[a].begin + (a == plan_.stacked ? consumer_ << plan_.axes[a].own_bits : 0);
  }

  template <class Body>
  JAXKNN_DEVICE void for_each_box(const WorkTile& work, Body body) const {
    int index[kAxes];
#pragma unroll
    for (int a = 0; a < kAxes; ++a)
      index[a] = window_.axes[a].index(kSide, {work.axes[a].group}, first_place(work, a));
#pragma unroll 1
    for (int array = 0; array < Kernel::kOwnArrays; ++array) {
      const Mapped& from = plan_.own[array];
      for_each_panel<typename M::Own>(first_plane_of(p_, window_, kSide, from, work.entry),
                                      work.head, index, [&](int offset, const auto& at) {
                                        body(memory_.own(consumer_, array) + offset, from.map, at);
                                      });
    }
  }

  // A row past the grid's end is a copy of the last, unless it would add to a bias's gradient.
  JAXKNN_DEVICE void send_row(const WorkTile& work, int row) const {
    auto& storage = memory_.storage();
    OwnToken& own = storage.tokens[parity_][consumer_][row];
    uint32_t token = 0, entry = plan_.center_entry;
    bool inside = true;
#pragma unroll
    for (int a = 0; a < kAxes; ++a) {
      const WindowAxis& axis = window_.axes[a];
      const TilePlan::Axis& cut = plan_.axes[a];
      const Line line = axis.whole(work.axes[a].group, work.axes[a].count);
      const int wanted = first_place(work, a) + (row >> cut.inner_bits & ((1 << cut.own_bits) - 1));
      const int place = smaller(wanted, line.real(kSide).end - 1);
      inside &= place == wanted, entry -= static_cast<uint32_t>(wanted) * plan_.entry_steps[a];
      token += window_.stored_part(kSide, line, a, place);
      if constexpr (std::is_same_v<typename Kernel::List, Blocks>) {
        if (a == kAxes - 1) own.reach[a] = TileList<Kernel>(p_, list_, work).reach(place);
      } else if (plan_.real_axes >> a & 1) {
        own.reach[a] = axis.reach(kSide, place, line);
      }
    }
    own.token = inside ? static_cast<int>(token) : -1;
    if constexpr (Kernel::kHasBias) {
      if (!inside) own.reach[kAxes - 1] = {};
      storage.bias.own_entries[parity_][consumer_][row] = entry;
    }
    if (M::kIsWindow && plan_.has_labels)
      copy_async<4>(shared_address(&own.label),
                    window_.mask(kSide, p_.batch, work.entry).own + token);
    Kernel::send_own_terms(p_, work, token,
                           shared_address(&storage.own_terms[parity_][consumer_][row]));
  }

  const Problem& p_;
  const Window& window_;
  const TilePlan& plan_;
  const typename Kernel::List& list_;
  const WorkTiles<Kernel> all_;
  const M memory_;
  uint32_t parity_ = 0;
  int consumer_;
};

}  // namespace jaxknn::gpu
