// The shapes of patches, blocks and KV tiles for one launch, and its layout of shared memory.
#pragma once

#include "cuda/backend.h"
#include "cuda/device/grid.h"
#include "cuda/mma/warps.h"

namespace jaxknn::gpu {

inline constexpr int kMaxPatchWarps = 8;
// A bias's gradient is summed in a copy for each lane of a quad, whose keys differ.
inline constexpr int kBiasCopies = 4;

inline constexpr int kBytesForLabel = 128;  // no row of a KV tile is shorter

inline constexpr int kMaxDimSplits = 8;

// The most columns in a head-dim split.
constexpr int split_dim(int element_bytes) { return element_bytes == 2 ? 96 : 64; }

// What a kernel needs from its plan.
struct PatchNeeds {
  Side side;
  int row_bytes;  // of one token in a KV tile: an odd multiple of 16
  int registers;
  int dim_splits;
  bool sums_bias;
  DeviceInfo device;
};

struct PatchPlan : WarpPlan {
  struct Axis {
    int patch_bits;   // log2 of a patch's extent
    int inner_bits;   // the same for the later axes together
    uint32_t repeat;  // a bit for the first row of each of the patch's runs along this axis
    int warp_bits, warp_shift;  // the bits of a warp's number that place it along this axis
    int block;                  // a block's extent
    Divisor boxes;              // blocks along the axis, with those of every dilation group
    int kv_tile;                // a KV tile's largest extent
    int pitch;                  // bytes from one of a KV tile's places to the next
    int masks;                  // where a warp's masks for this axis start
    int cell_pitch;             // the same as `pitch` for the entries of the staged bias
  };

  Axis axes[kAxes];
  int boxes;
  Divisor parts;  // blocks that share the boxes
  // Where a box's lists depend on the batch entry, each has blocks of its own.
  int entries;
  int problems;   // of those blocks
  Divisor crews;  // blocks that share the problems
  Divisor heads;
  BiasParts bias_parts;

  // The KV tile comes first, then room for some shared-memory tiles: the list of rows, and for each
  // warp its list, its cells and masks.
  int shared_tiles, shared_tile_bytes;
  int rows_start, warp_start, warp_bytes, cells_start, row_cells_start;
  int bias_start, bias_sums_start, bias_cells, labels_start;
};

PatchPlan plan_patches(const Problem& p, const Window& window, const PatchNeeds& needs);

}  // namespace jaxknn::gpu
