// Which of a tile's columns a lane's two rows meet.
#pragma once

#include "cuda/window_sm90/products.cuh"

namespace jaxknn::gpu {

struct Mask {
  uint32_t bits[2];
  bool hides;  // anything in the warp

  JAXKNN_DEVICE bool sees(int i) const { return bits[Tile::row(i)] >> Tile::column(i) & 1; }

  template <int kWidth>
  JAXKNN_DEVICE void hide(PairNumbers<kWidth>& numbers, float with) const {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
#pragma unroll
      for (int column = 0; column < kWidth / 4; ++column) {
        float& number = numbers.at[column / 2][2 * h + column % 2];
        number = bits[h] >> column & 1 ? number : with;
      }
    }
  }
};

// The masks of one work tile. A window is a product of axes, so a mask is that of theirs.
template <class Kernel>
class Masks {
 public:
  // `own` is the lane's first row.
  JAXKNN_DEVICE Masks(const TilePlan& plan, const Memory<Kernel>& memory, const OwnToken* own,
                      int tiled_axes)
      : plan_(plan),
        tables_(shared_address(&memory.storage().columns_before[0][threadIdx.x % 4])),
        own_(own),
        tiled_axes_(tiled_axes),
        unknown_axes_(plan.real_axes) {}

  JAXKNN_DEVICE Mask at(const Corner corner) {
    uint32_t bits[2] = {kAll, kAll};
#pragma unroll
    for (int a = 0; a < kAxes; ++a) {
      if (!(unknown_axes_ >> a & 1)) continue;
      const TilePlan::Axis& axis = plan_.axes[a];
      const Shared table = tables_ + (a == kAxes - 1 ? 0 : 16 * axis.table);
      const auto before = [&](int place) {
        const int offset = add_and_clamp(place, -corner.place[a], axis.tile.value());
        return shared_at<uint32_t>(table + 16 * offset);
      };
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        const Interval reach = own_[8 * h].reach[a];
        const uint32_t along =
            before(reach.end) & ~before(a == 0 ? larger(reach.begin, corner.fresh) : reach.begin);
        bits[h] &= along;
        if (!(tiled_axes_ >> a & 1)) fixed_[h] &= along;
      }
    }
    unknown_axes_ = tiled_axes_;
    bits[0] &= fixed_[0], bits[1] &= fixed_[1];
    return {{bits[0], bits[1]}, warp_any((bits[0] & bits[1]) != kAll)};
  }

 private:
  static constexpr uint32_t kAll = ~0u >> (32 - Kernel::kWidth / 4);

  const TilePlan& plan_;
  const Shared tables_;
  const OwnToken* const own_;
  const int tiled_axes_;
  int unknown_axes_;
  uint32_t fixed_[2] = {kAll, kAll};  // from the axes that have one tile
};

}  // namespace jaxknn::gpu
