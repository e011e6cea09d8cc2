// Periodic images: see search/images.h. A warp takes one point, and its lanes a node's children or
// a leaf's points. Warps share nothing, so there is no block barrier.
#pragma once

#include "cuda/search/selection.cuh"

namespace jaxknn::gpu {

struct ImageLanes {
  ListSelection<Image> selection;
  int64_t count = 0;

  template <class Holds>
  JAXKNN_DEVICE static uint32_t ballot(Holds holds) {
    return warp_ballot(holds(lane_index()));
  }
  JAXKNN_DEVICE static int lowest(uint32_t bits) { return lowest_bit(bits); }

  template <class Make>
  JAXKNN_DEVICE void offer(uint32_t bits, Make make) {
    const Image image = make(lane_index());
    const bool exists = (bits >> lane_index() & 1) && image.index != kNoIndex;
    count += count_bits(warp_ballot(exists));
    selection.offer(image, exists);
  }
};

template <class Lanes>
__global__ void __launch_bounds__(128)
    images_kernel(const __grid_constant__ Crystals crystals,
                  const __grid_constant__ Tree<double, 3> trees, const Divisor blocks) {
  int entry = blockIdx.x;
  const int warp = shuffle(static_cast<int>(threadIdx.x) / kWarpSize, 0), k = crystals.s.width;
  const int position = blocks.divide(entry) * (blockDim.x / kWarpSize) + warp;
  if (position >= crystals.s.point_count) return;
  ImageQuery query(crystals, trees, entry, position);
  Lanes lanes;
  lanes.selection.start(k, {}, shared_memory<Image>() + warp * lanes.selection.capacity(k));
  query.find(lanes);
  lanes.selection.write(query);
  if (lane_index() == 0) query.write_count(lanes.count);
}

}  // namespace jaxknn::gpu
