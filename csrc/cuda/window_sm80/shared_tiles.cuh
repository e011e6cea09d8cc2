// The lists that describe a *shared-memory tile*: one plane of a KV tile, along the last two axes.
//
// They hold for every plane along the first axis, for every head and for every batch entry, so a
// block makes them once if it has room for all its shared-memory tiles.
#pragma once

#include "cuda/window_sm80/bias.cuh"

namespace jaxknn::gpu {

// Both count from the start of a plane.
struct alignas(8) SharedTileRow {
  uint32_t token;
  int offset;
};

template <Side kSide>
class SharedTile {
 public:
  JAXKNN_DEVICE SharedTile(const Window& window, const PatchPlan& plan, const Site<kSide>& site)
      : window_(window), plan_(plan), site_(site) {}

  // Turns to the lists in a slot of shared memory.
  JAXKNN_DEVICE void select(int slot, const Box& kv_tile) {
    const Box box = site_.reach.within(kv_tile);
    start_ = site_.dim_split.memory + slot * plan_.shared_tile_bytes;
    rows_ = kv_tile.along[1].size() * kv_tile.along[2].size();
    const uint32_t count = box.along[1].size() * box.along[2].size();
    steps_ = shuffle(ceil_div<uint32_t>(count, kStepTokens), 0);  // shows that all lanes agree
  }

  JAXKNN_DEVICE int row_cell(int row) const {
    return shared_at<int>(own_list() + plan_.row_cells_start + 4 * row);
  }

  // Fills the selected slot. A barrier must follow.
  JAXKNN_DEVICE void list(const Box& kv_tile, const StagedBias<kSide>& bias, bool biased) const {
    sync_warp();  // other lanes may still be reading the slot's old lists
    if (biased && threadIdx.x % 4 == 0) {
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        shared_at<int>(own_list() + plan_.row_cells_start + threadIdx.x % kWarpSize + 32 * h) =
            bias.row_part(h, 1) + bias.row_part(h, 2);
      }
    }
    list_rows(kv_tile);
    list_steps(kv_tile, bias, biased);
  }

  // Shares the shared-memory tile's rows out among the head-dim split, kLanes threads to each.
  template <int kLanes, class Body>
  JAXKNN_DEVICE void for_each_row(Body body) const {
    const Shared first = start_ + plan_.rows_start, end = first + rows_ * sizeof(SharedTileRow);
    const int stride = site_.dim_split.threads / kLanes * sizeof(SharedTileRow);
    Shared at = first + site_.dim_split.thread / kLanes * sizeof(SharedTileRow);
    const auto row_at = [](Shared address) { return shared_at<SharedTileRow>(address); };
#pragma unroll 1
    for (; kLanes > 1 && at + stride < end; at += 2 * stride) {
      const SharedTileRow one = row_at(at), other = row_at(at + stride);
      body(one), body(other);
    }
    if (kLanes > 1 && at < end) return body(row_at(at));
#pragma unroll 1
    for (; kLanes == 1 && at < end; at += stride) body(row_at(at));
  }

  // Fills `rows` and `entries` for each of this warp's steps, and calls `body` with the address of
  // the step's cells. An entry has a bit for each of the patch's rows that meets its token.
  template <class Body>
  JAXKNN_DEVICE void for_each_step(Shared plane, StepRows& rows, uint32_t (&entries)[4],
                                   Body body) const {
    const int lane = threadIdx.x % kWarpSize;
    const Shared dots_half = kept(plane + lane / 8 % 2 * 16),
                 sums_half = kept(plane + lane / 16 * 16);
    const Shared dots = kept(own_list() + (lane / 16 * 8 + lane % 8) * 4 + 2);
    const Shared sums = kept(own_list() + lane % 16 * 4 + 2),
                 first = kept(own_list() + lane % 4 * 8);
    const int end = steps_ * 4 * kStepTokens;
#pragma unroll 1
    for (int at = 0; at < end; at += 4 * kStepTokens) {
      const Shared columns = first + at;
      rows.for_dots = dots_half + shared_at<uint16_t>(dots + at) * 16;
      rows.for_sums = sums_half + shared_at<uint16_t>(sums + at) * 16;
      read_for_columns(columns, entries);
#pragma unroll
      for (int c = 0; c < 4; ++c) rows.columns[c] = plane + (entries[c] >> kRowBits) * 16;
      body(columns + plan_.cells_start);
    }
  }

  template <class Number>
  JAXKNN_DEVICE static void read_for_columns(Shared address, Number (&numbers)[4]) {
    struct alignas(8) Two {
      Number first, second;
    };
#pragma unroll
    for (int n = 0; n < 2; ++n) {
      const Two two = shared_at<Two>(address + 32 * n);
      numbers[2 * n] = two.first, numbers[2 * n + 1] = two.second;
    }
  }

  // Where an entry's token lies in its KV tile.
  JAXKNN_DEVICE void locate(uint32_t entry, int& line, int& column) const {
    line = entry >> kRowBits;
    column = SmallDivisor(plan_.axes[1].pitch / 16).divide(line);
    SmallDivisor(plan_.axes[2].pitch / 16).divide(column);
  }

 private:
  // Above them, an entry has its row's offset in units of 16 bytes.
  static constexpr int kRowBits = kPatchTokens;

  JAXKNN_DEVICE Shared own_list() const {
    return start_ + plan_.warp_start + site_.dim_split.warp() * plan_.warp_bytes;
  }

  JAXKNN_DEVICE int offset_of(int line, int column) const {
    return line * plan_.axes[1].pitch + column * plan_.axes[2].pitch;
  }

  JAXKNN_DEVICE void list_rows(const Box& kv_tile) const {
    const SmallDivisor width(kv_tile.along[2].size());
#pragma unroll 1
    for (int i = site_.dim_split.thread; i < rows_; i += site_.dim_split.threads) {
      int line = i;
      const int column = width.divide(line);
      const auto part = [&](int a, int at) {
        return window_.token_part(opposite(kSide), site_.in, a, kv_tile.along[a].begin + at);
      };
      shared_at<SharedTileRow>(start_ + plan_.rows_start + i * sizeof(SharedTileRow)) = {
          part(1, line) + part(2, column), offset_of(line, column)};
    }
  }

  // Lists the tokens that this warp meets, and pads the last step with repeats that meet no row.
  JAXKNN_DEVICE void list_steps(const Box& kv_tile, const StagedBias<kSide>& bias,
                                bool biased) const {
    const Box box = site_.reach.within(kv_tile);
    const int lane = threadIdx.x % kWarpSize, count = box.along[1].size() * box.along[2].size();
    const auto mask_at = [&](int a, int i) -> uint16_t& {
      return shared_at<uint16_t>(own_list() + plan_.axes[a].masks + 2 * i);
    };
#pragma unroll
    for (int a = 1; a < kAxes; ++a) {
#pragma unroll 1
      for (int i = lane; i < box.along[a].size(); i += kWarpSize) {
        mask_at(a, i) = site_.rows_meeting(window_, plan_, a, box.along[a].begin + i);
      }
    }
    sync_warp();
    const SmallDivisor width(box.along[2].size());
#pragma unroll 1
    for (int i = lane; i < steps_ * kStepTokens; i += kWarpSize) {
      int line = smaller(i, count - 1), column = width.divide(line);
      const uint32_t mask = i < count ? mask_at(1, line) & mask_at(2, column) : 0;
      line += box.along[1].begin - kv_tile.along[1].begin;
      column += box.along[2].begin - kv_tile.along[2].begin;
      shared_at<uint32_t>(own_list() + 4 * i) =
          static_cast<uint32_t>(offset_of(line, column)) << (kRowBits - 4) | mask;
      if (biased)
        shared_at<int>(own_list() + plan_.cells_start + 4 * i) = bias.column_part(line, column);
    }
  }

  const Window& window_;
  const PatchPlan& plan_;
  const Site<kSide>& site_;
  Shared start_;
  int rows_, steps_;
};

}  // namespace jaxknn::gpu
