// A block's shared memory, and the pipeline of tiles in it.
#pragma once

#include <cstddef>

#include "cuda/device/hopper_ptx.cuh"
#include "cuda/mma/fragments.cuh"
#include "cuda/window_sm90/plan.h"

namespace jaxknn::gpu {

// Rows of features in shared memory, as panels of 64 columns.
template <int kDim, int kRows>
struct Panels {
  static constexpr int kColumns = MapShape::kRowElements, kCount = kDim / kColumns;
  static constexpr int kRowBytes = 2 * kColumns, kPanelBytes = kRows * kRowBytes;
  static constexpr int kBytes = kCount * kPanelBytes;

  // From the start to the 16 columns with this number, before the swizzle.
  __device__ static constexpr int step_offset(int step) {
    return step / (kColumns / 16) * kPanelBytes + step % (kColumns / 16) * 32;
  }
};

// Where a work tile lies: see work_tile.cuh.
struct alignas(16) WorkTile {
  int entry, head;
  int planes[2];  // where the entry starts on the first axis, in the other side's arrays
  struct alignas(8) Axis {
    int group, begin;
    Interval halo;
    int tiles, count;  // the latter is the line's
  } axes[kAxes];
  int layer;       // the tiles along all axes but the stacked one
  int tiled_axes;  // a bit for each axis with more than one tile
};

// What a consumer is told about a work tile.
struct alignas(16) WorkTileParams {
  int entry, head;
  float scale;
  int before, tiles, after;  // the consumer's run among the work tile's tiles
  int tiled_axes;
};

struct alignas(16) OwnToken {
  Interval reach[kAxes];
  int token;  // negative past the grid's end
  int label;
};

// Where a tile lies. It may not run on into the next period, nor on the first axis into the next
// batch entry. So it is moved back, over places that have been seen already.
struct alignas(16) Corner {
  int place[kAxes];
  uint32_t stale;  // their number, in a byte for each axis; or kWhole

  // No place is stale, and the window or the blocks hide no pair.
  static constexpr uint32_t kWhole = 1 << 8 * kAxes;
};

// Where a column lies from its tile's corner.
struct alignas(8) ColumnPlace {
  uint32_t offsets;  // a byte for each axis
  uint32_t token;
};

// See logits.cuh. Cells are in bytes, and columns are listed for each lane of a quad.
template <class Kernel, bool = Kernel::kHasBias>
struct BiasTables {};

template <class Kernel>
struct alignas(16) BiasTables<Kernel, true> {
  static constexpr bool kSums = Kernel::kCells > 0;
  Words column_entries[4][Kernel::kWidth / 16], column_cells[4][Kernel::kWidth / 16];
  uint32_t own_entries[2][Kernel::kConsumers][kConsumerTokens];
  int row_cells[16];
  uint32_t cell_entries[Kernel::kCells + 4];
  float cells[kSums ? kSm90BiasParts : 1][16 * (Kernel::kCells + 1)];

  // For the whole block.
  JAXKNN_DEVICE void fill(const TilePlan& plan) {
    const int i = threadIdx.x;
    int in_tile[kAxes], in_warp[kAxes], distance[kAxes], column_cell = 0, row_cell = 0;
    int spare_cell = sizeof(float);  // for the zeros of the columns past the tile's volume
    plan.locate_column(i, in_tile);
    for (int a = kAxes - 1, rest = i, step = sizeof(float); a >= 0; --a) {
      const TilePlan::Axis& axis = plan.axes[a];
      const int last = axis.warp_extent(axis.own_bits, axis.inner_bits) - 1,
                extent = axis.tile.value() + last;
      in_warp[a] = i >> axis.inner_bits & last, distance[a] = rest % extent - last;
      column_cell += in_tile[a] * step, row_cell += (last - in_warp[a]) * step;
      spare_cell += (axis.tile.value() - 1) * step;
      rest /= extent, step *= extent;
    }
    if (i < Kernel::kWidth) {
      const int t = i / 2 % 4, j = i / 8 * 2 + i % 2;
      column_entries[t][j / 4].word[j % 4] = plan.entry_of(in_tile);
      column_cells[t][j / 4].word[j % 4] = i < plan.tile_volume ? column_cell : spare_cell;
    }
    if (i < 16) row_cells[i] = row_cell;
    if (i < Kernel::kCells) cell_entries[i] = plan.entry_of(distance);
    for (int at = i; kSums && at < kSm90BiasParts * 16 * (Kernel::kCells + 1); at += blockDim.x)
      cells[at % kSm90BiasParts][at / kSm90BiasParts] = 0;
  }
};

// The two halves of a tile's TileTerms, apart, so that one load gets the usual half of two queries.
template <int kWidth>
struct alignas(16) StagedTerms {
  TileTerms::Exact exact[kWidth];
  TileTerms::Usual usual[kWidth];
};

template <int kCount>
struct Barriers {
  uint64_t full[kCount], empty[kCount];
};

// `Kernel` gives its side, dim, consumers, tile's width and own arrays.
template <class Kernel>
struct Memory {
  using Own = Panels<Kernel::kDim, kConsumerTokens>;
  using Tile = Panels<Kernel::kDim, Kernel::kWidth>;
  static constexpr int kConsumers = Kernel::kConsumers;
  static constexpr bool kByKey = Kernel::kSide == Side::kKeys;
  static constexpr bool kIsWindow = std::is_same_v<typename Kernel::List, NoList>;
  static constexpr bool kGathers = std::is_same_v<typename Kernel::List, Unions>;
  static constexpr int kPipelineWarps = kGathers ? 4 : 1;
  static constexpr int kWorkTilesAtOnce = 8;
  static constexpr int kAlignment = 1024, kLimit = 227 * 1024;

  // A stage holds one array of a tile, so a tile takes two.
  template <int kStageCount>
  struct SharedStorageOf {
    uint32_t ones[Kernel::kSumsOnes ? 16 * Tile::kRowBytes / 4 : 1];  // a step of a panel
    Corner corners[kStageCount];
    StagedTerms<kByKey ? Kernel::kWidth : 2> terms[kByKey ? kStageCount : 1];
    // Each column's mask in a union, or its label in a window: see masks.cuh.
    alignas(16)
        uint32_t marks[kStageCount][kGathers ? kSm90Block / Unions::kWordBits : 1][Kernel::kWidth];
    WorkTile work_tiles[4][kWorkTilesAtOnce];  // for each loading warp
    // For even and odd work tiles, so that the next can be prepared.
    WorkTileParams params[2][kConsumers];
    OwnToken tokens[2][kConsumers][kConsumerTokens];
    RowTerms<float> own_terms[2][kConsumers][kConsumerTokens];
    // For each axis, offset in a tile and lane of a quad: a bit for each of the lane's columns
    // that lies before it.
    uint32_t columns_before[Kernel::kWidth + 2 * kAxes][4];
    ColumnPlace columns[Kernel::kWidth];
    BiasTables<Kernel> bias;
    Barriers<kStageCount> pipeline;
    Barriers<kConsumers> own;
    uint64_t turns[kConsumers];
  };

  static constexpr int kOwnBytes = kConsumers * Kernel::kOwnArrays * Own::kBytes;
  static constexpr int kStageBytes =
      Tile::kBytes + sizeof(SharedStorageOf<2>) - sizeof(SharedStorageOf<1>);
  static constexpr int kStages = smaller<int>(
      (kLimit - kAlignment - kOwnBytes - sizeof(SharedStorageOf<1>)) / kStageBytes, 24);
  using SharedStorage = SharedStorageOf<kStages>;
  static constexpr int kSharedStorageStart = kOwnBytes + kStages * Tile::kBytes;
  static constexpr int kBytes = kAlignment + kSharedStorageStart + sizeof(SharedStorage);
  static_assert(kStages >= 4 && kBytes <= kLimit);

  // The shuffle keeps the assembler from deriving it afresh, from a slow special register.
  const Shared start = shuffle((shared_start() + kAlignment - 1) / kAlignment * kAlignment, 0);

  JAXKNN_DEVICE SharedStorage& storage() const {
    return shared_at<SharedStorage>(start + kSharedStorageStart);
  }
  JAXKNN_DEVICE Shared own(int consumer, int array) const {
    return start + (consumer * Kernel::kOwnArrays + array) * Own::kBytes;
  }
  JAXKNN_DEVICE Shared tile(int stage) const { return start + kOwnBytes + stage * Tile::kBytes; }

  // A place in the pipeline. Each warp keeps its own.
  struct Cursor {
    int stage = 0;
    uint32_t parity = 0;

    JAXKNN_DEVICE void advance() {
      if (++stage == kStages) stage = 0, parity ^= 1;
    }
  };

  // For the whole block.
  JAXKNN_DEVICE void prepare(const Window& window, const TilePlan& plan) const {
    SharedStorage& shared = storage();
    if (threadIdx.x < kStages) {
      make_barrier(shared_address(&shared.pipeline.full[threadIdx.x]), kPipelineWarps * kWarpSize);
      make_barrier(shared_address(&shared.pipeline.empty[threadIdx.x]),
                   kConsumers * kWarpgroupThreads);
    }
    if (threadIdx.x < kConsumers) {
      make_barrier(shared_address(&shared.own.full[threadIdx.x]), kWarpSize);
      make_barrier(shared_address(&shared.own.empty[threadIdx.x]), kWarpgroupThreads);
      make_barrier(shared_address(&shared.turns[threadIdx.x]), kWarpgroupThreads);
    }
    for (int i = threadIdx.x; Kernel::kSumsOnes && i < sizeof(shared.ones) / 4; i += blockDim.x)
      shared.ones[i] = kOnes<typename Kernel::Element>;
    clear_spare_columns(plan.tile_volume);
    list_columns(plan);
    if (!kGathers && threadIdx.x < Kernel::kWidth) place_column(window, plan);
    if constexpr (Kernel::kHasBias) shared.bias.fill(plan);
    publish_shared();
    sync_block();
  }

 private:
  // No copy writes them, and a weight of 0 would pass on a NaN there.
  JAXKNN_DEVICE void clear_spare_columns(int volume) const {
    constexpr int kPanels = kStages * Tile::kCount;
    const int first = volume * Tile::kRowBytes + threadIdx.x % kWarpSize * 16;
    for (int panel = threadIdx.x / kWarpSize; panel < kPanels; panel += blockDim.x / kWarpSize) {
      for (int at = first; at < Tile::kPanelBytes; at += kWarpSize * 16)
        shared_at<Words>(tile(0) + panel * Tile::kPanelBytes + at) = {};
    }
  }

  JAXKNN_DEVICE void place_column(const Window& window, const TilePlan& plan) const {
    int offset[kAxes];
    plan.locate_column(threadIdx.x, offset);
    ColumnPlace place = {};
#pragma unroll
    for (int a = 0; a < kAxes; ++a) {
      place.offsets |= offset[a] << 8 * a;
      place.token += window.stored_part(opposite(Kernel::kSide), Line{}, a, offset[a]);
    }
    storage().columns[threadIdx.x] = place;
  }

  // A warp for each axis and lane of a quad, and a lane of that warp for each column.
  JAXKNN_DEVICE void list_columns(const TilePlan& plan) const {
    const int lane = threadIdx.x % kWarpSize;
    for (int job = threadIdx.x / kWarpSize; job < 4 * kAxes; job += blockDim.x / kWarpSize) {
      const TilePlan::Axis& axis = plan.axes[job / 4];
      int column = lane / 2 * 8 + job % 4 * 2 + lane % 2, offset = 0;
      const bool exists = column < plan.tile_volume;
      for (int a = kAxes - 1; a >= job / 4; --a) offset = plan.axes[a].tile.divide(column);
      for (int end = 0; end <= axis.tile.value(); ++end) {
        const uint32_t bits = warp_ballot(exists && offset < end);
        if (lane == 0) storage().columns_before[axis.table + end][job % 4] = bits;
      }
    }
  }
};

}  // namespace jaxknn::gpu
