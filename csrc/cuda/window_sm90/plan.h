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

// A block's warps each sum a part of a position bias's gradient.
inline constexpr int kSm90BiasParts = 8;

struct NoList {};

// What a build has beyond a bare one: a soft cap; a position bias, with a cap or without; and then
// the bias's gradient.
enum class Extras { kNone, kCap, kBias, kBiasSums };

// What a kernel needs from its plan.
struct TileNeeds {
  Side side;
  int consumers;
  int tile_tokens;
  bool skips_steps;  // whether a warp saves much on the columns that it does not meet
  bool even_lines;   // whether a tile's last extent must be even
  int cells;         // the most, if it sums a bias's gradient; else 0
};

struct Tiling {
  struct Axis {
    int own_bits;    // log2 of a consumer's extent
    int inner_bits;  // the same for the later axes together
    int block;       // a work tile's extent
    Divisor boxes;   // work tiles along the axis, with those of every dilation group
    Divisor tile;    // a tile's extent
    int table;       // where this axis starts in the table of columns

    // That of a warp's 16 rows.
    JAXKNN_PORTABLE static int warp_extent(int own_bits, int inner_bits) {
      return 1 << clamp(4 - inner_bits, 0, own_bits);
    }
  };

  Axis axes[kAxes];
  int stacked;  // the axis along which the consumers lie
  int tile_volume;
  int cells;                   // see logits.cuh
  double tiles_per_work_tile;  // for its busiest consumer
  double cost;                 // of one batch entry and head, in tokens that a consumer meets
};

// How many cover a run of places. A tile ends where a period does.
JAXKNN_PORTABLE int count_tiles(const WindowAxis& axis, int count, Divisor tile, Interval run) {
  const auto cover = [&](Interval part) { return tile.quotient(part.size() + tile.value() - 1); };
  if (!axis.periodic) return cover(run);
  return cover(run.within({INT32_MIN, 0})) + cover(run.within({0, count})) +
         cover(run.within({count, INT32_MAX}));
}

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
  // Consecutive work tiles go through this many (entry, head) pairs, and then to the next box.
  Divisor fast;
  int rotation;  // of the blocks among their work tiles, from each round to the next
  bool is_long;  // whether a work tile is
  bool has_labels;
  int entry_steps[kAxes];  // in a position bias, for a step of the other side's token
  uint32_t center_entry;   // that of the distance 0
  BiasParts bias_parts;

  JAXKNN_PORTABLE uint32_t entry_of(const int (&place)[kAxes]) const {
    uint32_t entry = 0;
    JAXKNN_UNROLL
    for (int a = 0; a < kAxes; ++a) entry += static_cast<uint32_t>(place[a]) * entry_steps[a];
    return entry;
  }

  // From the tile's corner. One past the tile's volume lies past its end on the first axis.
  JAXKNN_PORTABLE void locate_column(int column, int (&offset)[kAxes]) const {
    offset[2] = axes[2].tile.divide(column), offset[1] = axes[1].tile.divide(column);
    offset[0] = column;
  }
};

// `own_arrays` counts from the front of query, d_output and output, or of key and value.
TilePlan plan_tiles(const Problem& p, const Window& window, const TileNeeds& needs, int own_arrays,
                    const DeviceInfo& device);

// Blocks and tiled tables are a window in which every query sees every key, and a list.
Window whole_window(const Problem& p);
TilePlan plan_listed_tiles(const Problem& p, const Window& window, const TileNeeds& needs,
                           int own_arrays, const DeviceInfo& device);

}  // namespace jaxknn::gpu
