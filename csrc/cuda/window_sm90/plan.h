// The shapes of work tiles and tiles for one launch.
#pragma once

#include "cuda/backend.h"
#include "cuda/choice.h"
#include "cuda/device/grid.h"
#include "cuda/device/tensor_map.h"

namespace jaxknn::gpu {

inline constexpr int kConsumerBits = 6, kConsumerTokens = 1 << kConsumerBits;
inline constexpr int kSm90Block = 2 * kConsumerTokens;
inline constexpr int kWarpgroupThreads = 128;

// What a kernel needs from its plan.
struct TileNeeds {
  Side side;
  int consumers;
  int tile_tokens;
  int pipeline_tiles;
};

struct Tiling {
  struct Axis {
    int own_bits;    // log2 of a consumer's extent
    int inner_bits;  // the same for the later axes together
    int block;       // a work tile's extent
    Divisor boxes;   // work tiles along the axis, with those of every dilation group
    Divisor tile;    // a tile's extent
    int table;       // where this axis starts in the table of columns
  };

  Axis axes[kAxes];
  int stacked;  // the axis along which the consumers lie
  int tile_volume;
  double tiles_per_work_tile;  // for its busiest consumer
  double cost;                 // of one batch entry and head, in tokens that a consumer meets
};

Tiling find_tiling(const Window& window, const TileNeeds& needs);

// An array as TMA sees it: dim, heads, and the grid from its last axis, the first of
// which runs on through the batch.
struct Mapped {
  TensorMap map;
  Operand array;
};

struct TilePlan : Tiling {
  Mapped own[3], other[2];
  int real_axes;  // a bit for the last, and for each that is longer than 1
  int work_tiles, blocks;
  Divisor heads, boxes;
  bool heads_first;  // whether consecutive work tiles differ in their head, and not in their box
};

// `own_arrays` counts from the front of query, d_output and output, or of key and value.
TilePlan plan_tiles(const Problem& p, const Window& window, const TileNeeds& needs, int own_arrays,
                    const DeviceInfo& device);

// Blocks are a window in which every query sees every key, with a list of the tiles that count.
Window whole_window(const Problem& p);
TilePlan plan_listed_tiles(const Problem& p, const Window& window, const TileNeeds& needs,
                           int own_arrays, const DeviceInfo& device);

}  // namespace jaxknn::gpu
