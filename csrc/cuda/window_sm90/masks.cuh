// Which of a tile's columns a lane's two rows meet.
#pragma once

#include "cuda/window_sm90/products.cuh"

namespace jaxknn::gpu {

// In a wide tile of a small window, a warp meets only some of the lines.
template <int kWidth>
inline constexpr bool kSkipsSteps = kWidth == 112;

struct Mask {
  uint32_t bits[2];
  bool hides;      // anything in the warp
  uint32_t entry;  // the tile's part of a position bias's

  // Without `kept`, a test that is used twice takes three instructions.
  JAXKNN_DEVICE bool sees(int i) const { return kept(bits[Tile::row(i)] & 1u << Tile::column(i)); }

  // For a whole warp. `take(step)` fills in a step of the weights, unless that is left at 0.
  template <class Take, int kWidth, class... T>
  JAXKNN_DEVICE void for_each_step(Take take, PairWeights<T, kWidth>&... weights) const {
    const uint32_t met = kSkipsSteps<kWidth> ? warp_or(bits[0] | bits[1]) : ~0u;
#pragma unroll
    for (int step = 0; step < kWidth / 16; ++step) {
      (weights.clear(step), ...);
      if (met >> 4 * step & 15) take(step);
    }
  }

  // Calls `body(hides)` with a constant, so that a warp that sees all spends nothing on its mask.
  template <int kWidth, class Body>
  JAXKNN_DEVICE void specialized(Body body) const {
    if (kSkipsSteps<kWidth> || hides) return body(true);
    body(false);
  }

  // Both of those, with `take(step, hides)`.
  template <class Take, int kWidth, class... T>
  JAXKNN_DEVICE void for_each_masked_step(Take take, PairWeights<T, kWidth>&... weights) const {
    specialized<kWidth>(
        [&](bool masks) { for_each_step([&](int step) { take(step, masks); }, weights...); });
  }

  // Clears the unseen pairs of a step, two in each instruction.
  template <int kWidth, class... T>
  JAXKNN_DEVICE void hide(int step, PairWeights<T, kWidth>&... weights) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int column = 4 * step + i / 2 * 2;
      const uint32_t row = bits[i % 2];
      const uint32_t seen =
          spread_signs(row << (7 - column % 8), row << (6 - column % 8), column / 8);
      ((weights.words[step][i] &= seen), ...);
    }
  }

  template <int kWidth>
  JAXKNN_DEVICE void hide(PairNumbers<kWidth>& numbers) const {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
#pragma unroll
      for (int column = 0; column < kWidth / 4; ++column) {
        float& number = numbers.at[column / 2][2 * h + column % 2];
        number = bits[h] >> column & 1 ? number : kMinusInfinity<float>;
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
        unknown_axes_(plan.real_axes) {
    constexpr int a = kAxes - 1;
    if (kFindsWhole && plan.real_axes == 1 << a && plan.tile_volume == Kernel::kWidth) {
      first_whole_ = warp_max(larger(own[0].reach[a].begin, own[8].reach[a].begin));
      const int end = -warp_max(-smaller(own[0].reach[a].end, own[8].reach[a].end));
      whole_places_ = larger(end - first_whole_, Kernel::kWidth - 1) - (Kernel::kWidth - 1);
    }
  }

  JAXKNN_DEVICE Mask at(const typename Memory<Kernel>::SharedStorage& storage, int stage) {
    uint32_t bits[2] = {kAll, kAll};
    uint32_t entry = 0;
    if constexpr (Memory<Kernel>::kGathers) {
      from_union(storage.marks[stage], bits);
    } else {
      const Corner corner = storage.corners[stage];
      if (Memory<Kernel>::kIsWindow && plan_.has_labels) from_labels(storage.marks[stage][0], bits);
      if (!is_whole(corner)) from_reach(corner, bits);
      entry = plan_.entry_of(corner.place);
    }
    return {{bits[0], bits[1]}, warp_any((bits[0] & bits[1]) != kAll), entry};
  }

 private:
  // A warp sees all of many tiles of a sequence that its whole work tile does not.
  static constexpr bool kFindsWhole =
      Memory<Kernel>::kIsWindow && Kernel::kDim == 64 && Kernel::kWidth == 64;

  JAXKNN_DEVICE bool is_whole(const Corner& corner) const {
    return corner.stale == Corner::kWhole ||
           (corner.stale == 0 && in_range(corner.place[kAxes - 1] - first_whole_, whole_places_));
  }

  // Lane j takes the j-th column of each lane of a quad. A warp's rows have few different labels.
  JAXKNN_DEVICE void from_labels(const uint32_t* labels, uint32_t (&bits)[2]) const {
    const int lane = threadIdx.x % kWarpSize, own[2] = {own_[0].label, own_[8].label};
    const Words columns =
        reinterpret_cast<const Words*>(labels)[smaller(lane, Kernel::kWidth / 4 - 1)];
    const uint32_t first = labels[0];
    uint32_t differences = (own[0] ^ first) | (own[1] ^ first);
#pragma unroll
    for (uint32_t label : columns.word) differences |= label ^ first;
    if (warp_all(differences == 0)) return;
    uint32_t met[2] = {};
#pragma unroll 1
    for (int label = warp_max(larger(own[0], own[1])); label >= 0;
         label = warp_max(larger(own[0] < label ? own[0] : -1, own[1] < label ? own[1] : -1))) {
      uint32_t found = 0;
#pragma unroll
      for (int t = 0; t < 4; ++t) {
        const uint32_t votes = warp_ballot(static_cast<int>(columns.word[t]) == label);
        found = lane % 4 == t ? votes : found;
      }
#pragma unroll
      for (int h = 0; h < 2; ++h) met[h] = own[h] == label ? found : met[h];
    }
    bits[0] &= met[0], bits[1] &= met[1];
  }

  template <class Marks>
  JAXKNN_DEVICE static void from_union(const Marks& marks, uint32_t (&bits)[2]) {
    const int row =
        (threadIdx.x - kWarpgroupThreads) / kWarpSize * 16 + threadIdx.x % kWarpSize / 4;
    const auto* const masks =
        reinterpret_cast<const WordsOf<8>*>(marks[row / Unions::kWordBits]) + threadIdx.x % 4;
    bits[0] = bits[1] = 0;
#pragma unroll
    for (int first = 0; first < Kernel::kWidth / 4; first += 8) {
      uint32_t both = 0;  // a byte for each row
#pragma unroll
      for (int i = 0; i < 8; ++i)
        both += (masks[(first + i) / 2 * 4].word[i % 2] >> row % Unions::kWordBits & 0x101) << i;
      bits[0] |= (both & 0xff) << first, bits[1] |= both >> 8 << first;
    }
  }

  JAXKNN_DEVICE void from_reach(const Corner corner, uint32_t (&bits)[2]) {
#pragma unroll
    for (int a = 0; a < kAxes; ++a) {
      if (!(unknown_axes_ >> a & 1)) continue;
      const TilePlan::Axis& axis = plan_.axes[a];
      const auto before = [&](int place) {
        return columns_before(a, add_and_clamp(place, -corner.place[a], axis.tile.value()));
      };
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        const Interval reach = own_[8 * h].reach[a];
        const uint32_t along = before(reach.end) & ~before(reach.begin);
        bits[h] &= along;
        if (!(tiled_axes_ >> a & 1)) fixed_[h] &= along;
      }
    }
    unknown_axes_ = tiled_axes_;
    uint32_t stale = 0;
    if (Memory<Kernel>::kIsWindow && corner.stale != 0) {
#pragma unroll
      for (int a = 0; a < kAxes; ++a) stale |= columns_before(a, corner.stale >> 8 * a & 0xff);
    }
    bits[0] &= fixed_[0] & ~stale, bits[1] &= fixed_[1] & ~stale;
  }

  JAXKNN_DEVICE uint32_t columns_before(int a, int offset) const {
    return shared_at<uint32_t>(tables_ +
                               16 * (offset + (a == kAxes - 1 ? 0 : plan_.axes[a].table)));
  }

  static constexpr uint32_t kAll = ~0u >> (32 - Kernel::kWidth / 4);

  const TilePlan& plan_;
  const Shared tables_;
  const OwnToken* const own_;
  const int tiled_axes_;
  int unknown_axes_;
  int first_whole_ = 0, whole_places_ = 0;  // where a tile may start that the warp sees all of
  uint32_t fixed_[2] = {kAll, kAll};        // from the axes that have one tile
};

}  // namespace jaxknn::gpu
