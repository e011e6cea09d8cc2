// A block's shared memory, and the pipeline of tiles in it.
#pragma once

#include <cstddef>

#include "cuda/device/hopper_ptx.cuh"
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

// What a consumer is told about a work tile.
struct alignas(16) WorkTileParams {
  int entry, head;
  float scale;
  int before, tiles, after;  // the consumer's run among the work tile's tiles
  int tiled_axes;            // a bit for each axis with more than one tile
};

struct alignas(16) OwnToken {
  Interval reach[kAxes];
  int token;  // negative past the grid's end
};

// Where a tile lies. On the first axis the batch would go on past the grid's end, so a tile there
// is moved back, and the places before `fresh` have been seen already.
struct alignas(16) Corner {
  int place[kAxes];
  int fresh;
};

// The two halves of a tile's TileTerms, apart, so that one load gets the usual half of two queries.
template <int kWidth>
struct alignas(16) StagedTerms {
  struct alignas(8) Exact {
    float logsumexp, lse_lo;
  } exact[kWidth];
  struct alignas(8) Usual {
    float folded, delta;
  } usual[kWidth];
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
  static constexpr int kAlignment = 1024, kLimit = 227 * 1024;

  // A stage holds one array of a tile, so a tile takes two.
  template <int kStageCount>
  struct SharedStorageOf {
    Corner corners[kStageCount];
    StagedTerms<kByKey ? Kernel::kWidth : 2> terms[kByKey ? kStageCount : 1];
    // For even and odd work tiles, so that the next can be prepared.
    WorkTileParams params[2][kConsumers];
    OwnToken tokens[2][kConsumers][kConsumerTokens];
    RowTerms<float> own_terms[2][kConsumers][kConsumerTokens];
    // For each axis, offset in a tile and lane of a quad: a bit for each of the lane's columns
    // that lies before it.
    uint32_t columns_before[Kernel::kWidth + 2 * kAxes][4];
    Barriers<kStageCount> pipeline;
    Barriers<kConsumers> own;
    uint64_t head_start;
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
  JAXKNN_DEVICE void prepare(const TilePlan& plan) const {
    SharedStorage& shared = storage();
    if (threadIdx.x < kStages) {
      make_barrier(shared_address(&shared.pipeline.full[threadIdx.x]), kWarpSize);
      make_barrier(shared_address(&shared.pipeline.empty[threadIdx.x]),
                   kConsumers * kWarpgroupThreads);
    }
    if (threadIdx.x < kConsumers) {
      make_barrier(shared_address(&shared.own.full[threadIdx.x]), kWarpSize);
      make_barrier(shared_address(&shared.own.empty[threadIdx.x]), kWarpgroupThreads);
    }
    if (threadIdx.x == 0) make_barrier(shared_address(&shared.head_start), kWarpgroupThreads);
    clear_spare_columns(plan.tile_volume);
    list_columns(plan);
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
