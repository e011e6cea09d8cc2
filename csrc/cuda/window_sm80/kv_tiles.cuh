// Brings a block's halo through shared memory, and hands each warp its part in steps.
#pragma once

#include "cuda/mma/assignment.cuh"
#include "cuda/window_sm80/shared_tiles.cuh"

namespace jaxknn::gpu {

// What the KV tiles are filled from.
template <class T>
struct HaloSource {
  HeadRows<T> first, second;
  bool biased;
  const float* bias;  // one head's
  float* bias_part;   // where the block sums the bias's gradient, or null
  bool has_labels;
  MaskMod mask;
  Column<RowTail> tails;  // by key
};

// 16 tokens of a warp's list.
struct Step {
  StepRows rows;
  int plane;  // their place along the first axis
  uint32_t row_bits[2];
  uint32_t entries[4];  // for this lane's four tokens
  int cells[4];         // of those tokens and its first row
  int to_second_row;    // from there, which is the same for all lanes
  Tile bias;            // of the pairs that meet; by key, -inf for the others

  JAXKNN_DEVICE bool meets(int i) const {
    return entries[Tile::column(i)] & row_bits[Tile::row(i)];
  }
  JAXKNN_DEVICE bool sees(int i) const { return meets(i) && bias[i] != kMinusInfinity<float>; }
  JAXKNN_DEVICE int cell(int i) const {
    return cells[Tile::column(i)] + Tile::row(i) * to_second_row;
  }
};

template <class T, int kDim, Side kSide, bool kMaySettle>
class KvTiles {
 public:
  using Row = KvRow<T, kDim>;

  JAXKNN_DEVICE KvTiles(const Window& window, const PatchPlan& plan, const Site<kSide>& site)
      : window_(window), plan_(plan), site_(site), shared_tile_(window, plan, site) {
#pragma unroll
    for (int a = 0; a < kAxes; ++a) kv_tile_.along[a] = kv_tile_from(a, site.halo.along[a].begin);
  }

  // Sends for the first KV tile. `finish` must follow, and then another pass may start.
  template <class Source>
  JAXKNN_DEVICE void start(const Source& source) {
    if (!is_settled_) select(source.biased);
    sync_block();
    for_each_plane([&](int first_token, Shared plane) { load(source, first_token, plane); });
    if (source.biased && source.bias != staged_bias_) bias().load(source.bias);
    staged_bias_ = source.bias;
#pragma unroll
    for (int h = 0; h < 2 && source.has_labels; ++h)
      labels_[h] = source.mask.own[larger(site_.token[h], 0)];
    // Without it, the assembler stops using uniform registers.
    sync_warp();
  }

  // Calls `body` on every step of the halo. This lane's row h meets nothing unless `wanted[h]`.
  template <class Source, class Body>
  JAXKNN_DEVICE void finish(const Source& source, const bool (&wanted)[2], Body body) {
#pragma unroll 1
    for (;;) {
      wait_for_copies();
      sync_block();
      walk(wanted, source.biased, source.has_labels, body);
      if (source.bias_part) {
        sync_block();
        if (site_.dim_split.index == 0) bias().flush(source.bias_part);
      }
      if (is_settled_ || !move_on()) return;
      start(source);
    }
  }

  // The number of the slot of a step's pair i.
  JAXKNN_DEVICE uint32_t slot(const Step& step, int i) const {
    int place[kAxes] = {step.plane};
    shared_tile_.locate(step.entries[Tile::column(i)], place[1], place[2]);
    place[1] += kv_tile_.along[1].begin, place[2] += kv_tile_.along[2].begin;
    return window_.slot_part(kSide, site_.in, site_.place[Tile::row(i)]) +
           window_.slot_part(opposite(kSide), site_.in, place);
  }

 private:
  JAXKNN_DEVICE StagedBias<kSide> bias() const { return {window_, plan_, site_, kv_tile_}; }

  // Turns to the KV tile's lists, and makes them if need be.
  JAXKNN_DEVICE void select(bool biased) {
    // Shared-memory tiles past the last slot share it.
    const int slot = smaller(number_, plan_.shared_tiles - 1);
    if (number_ != selected_) shared_tile_.select(slot, kv_tile_);
    if (slot == listed_ || (slot == plan_.shared_tiles - 1 && number_ != in_last_slot_)) {
      shared_tile_.list(kv_tile_, bias(), biased);
      listed_ = larger(listed_, slot + 1);
      if (slot == plan_.shared_tiles - 1) in_last_slot_ = number_;
    }
    selected_ = number_;
    is_settled_ = kMaySettle;
#pragma unroll
    for (int a = 0; a < kAxes; ++a) is_settled_ &= spans_halo(a);
  }

  JAXKNN_DEVICE bool spans_halo(int a) const {
    return kv_tile_.along[a].size() == site_.halo.along[a].size();
  }

  JAXKNN_DEVICE Interval kv_tile_from(int a, int begin) const {
    return {begin, smaller(begin + plan_.axes[a].kv_tile, site_.halo.along[a].end)};
  }

  // The first axis runs fastest, since its planes share their lists.
  JAXKNN_DEVICE bool move_on() {
#pragma unroll
    for (int a = 0; a < kAxes; ++a) {
      const Interval &all = site_.halo.along[a], old = kv_tile_.along[a];
      if (spans_halo(a)) continue;
      staged_bias_ = nullptr;
      kv_tile_.along[a] = kv_tile_from(a, old.end < all.end ? old.end : all.begin);
      if (old.end < all.end) return number_ += a > 0, true;
    }
    return number_ = 0, false;
  }

  JAXKNN_DEVICE Shared plane_at(int place) const {
    return site_.dim_split.memory + (place - kv_tile_.along[0].begin) * plan_.axes[0].pitch;
  }

  template <class Body>
  JAXKNN_DEVICE void for_each_plane(Body body) const {
#pragma unroll 1
    for (int place = kv_tile_.along[0].begin; place < kv_tile_.along[0].end; ++place) {
      body(window_.flat ? 0 : window_.token_part(opposite(kSide), site_.in, 0, place),
           plane_at(place));
    }
  }

  template <class Source>
  JAXKNN_DEVICE void load(const Source& source, int first_token, Shared plane) const {
    constexpr int kRowLanes = Row::kSecond % 128 == 0 ? 8 : 4,
                  kRuns = Row::kSecond / kRowLanes / 16;
    const int column = threadIdx.x % kRowLanes * 16;
    char* const first = kept(source.first.row(first_token) + column);
    char* const second = kept(source.second.row(first_token) + column);
    const int first_left = kept(source.first.bytes - column),
              second_left = kept(source.second.bytes - column);
    const Shared rows = kept(plane + column);
    shared_tile_.template for_each_row<kRowLanes>([&](const SharedTileRow& row) {
      const char* const from_first = advance(first, row.token, source.first.stride);
      const char* const from_second = advance(second, row.token, source.second.stride);
#pragma unroll
      for (int at = 0; at < kRuns * kRowLanes * 16; at += kRowLanes * 16) {
        copy_or_clear(rows + row.offset + at, from_first + at, at < first_left);
        copy_or_clear(rows + row.offset + Row::kSecond + at, from_second + at, at < second_left);
      }
    });
    if (kSide == Side::kQueries && !source.has_labels) return;
    shared_tile_.template for_each_row<1>([&](const SharedTileRow& row) {
      const int token = first_token + row.token;
      if (kSide == Side::kKeys)
        copy_async<sizeof(RowTail)>(plane + row.offset + Row::kTail, &source.tails[token]);
      if (source.has_labels)
        copy_async<sizeof(int)>(label_of(plane + row.offset), source.mask.others + token);
    });
  }

  // A key's tail is free. The queries' labels lie apart, at a fraction of their rows' offsets.
  JAXKNN_DEVICE Shared label_of(Shared row) const {
    if (kSide == Side::kQueries) return row + Row::kTail;
    const Shared start = site_.dim_split.memory;
    return start + plan_.labels_start + (row - start) / kBytesForLabel * sizeof(int);
  }

  template <class Body>
  JAXKNN_DEVICE void walk(const bool (&wanted)[2], bool biased, bool has_labels, Body body) const {
    const int lane = threadIdx.x % kWarpSize;
    const Interval planes = site_.reach.along[0].within(kv_tile_.along[0]);
#pragma unroll 1
    for (int place = planes.begin; place < planes.end; ++place) {
      const uint32_t meeting = site_.rows_meeting(window_, plan_, 0, place);
      Step step = {};
      step.plane = place;
      int row_cells[2] = {};
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        step.row_bits[h] = kept(wanted[h] ? meeting & 1u << (lane / 4 + 8 * h) : 0);
        if (!biased) continue;
        row_cells[h] = shared_tile_.row_cell(lane / 4 + 8 * h) +
                       bias().plane_part(place - kv_tile_.along[0].begin);
        if (!window_.flat) row_cells[h] += bias().row_part(h, 0);
      }
      if (biased) step.to_second_row = shuffle(row_cells[1] - row_cells[0], 0);
      const Shared plane = kept(plane_at(place));
      shared_tile_.for_each_step(plane, step.rows, step.entries, [&](Shared cells) {
        if (has_labels) {
#pragma unroll
          for (int c = 0; c < 4; ++c) {
            const int label = shared_at<int>(label_of(step.rows.columns[c]));
            if (label != labels_[0]) step.entries[c] &= ~0xffu;
            if (label != labels_[1]) step.entries[c] &= ~0xff00u;
          }
        }
        if (biased) {
          shared_tile_.read_for_columns(cells, step.cells);
#pragma unroll
          for (int& cell : step.cells) cell = kept(cell + row_cells[0]);
#pragma unroll
          for (int i = 0; i < Tile::kSize; ++i) {
            if (kSide == Side::kKeys) step.bias[i] = kMinusInfinity<float>;
            if (step.meets(i)) step.bias[i] = shared_at<float>(step.cell(i));
          }
        }
        body(step);
      });
    }
  }

  const Window& window_;
  const PatchPlan& plan_;
  const Site<kSide>& site_;
  SharedTile<kSide> shared_tile_;
  Box kv_tile_;
  int number_ = 0;  // of the shared-memory tile
  int selected_ = -1, in_last_slot_ = -1;
  bool is_settled_ = false;  // whether one KV tile is the whole halo, and has its lists
  int listed_ = 0;           // slots that hold lists
  const float* staged_bias_ = nullptr;
  int labels_[2] = {};  // of this lane's rows
};

}  // namespace jaxknn::gpu
