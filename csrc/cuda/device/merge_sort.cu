// CUB is slow to compile, so it stays in this file.
#include <cub/device/device_merge_sort.cuh>

#include "cuda/device/launch.cuh"
#include "cuda/device/sort.h"
#include "search/morton.h"

namespace jaxknn::gpu {

struct Less {
  template <class Item>
  __device__ bool operator()(const Item& a, const Item& b) const {
    return a < b;
  }
};

template <class Item>
void sort_items(Item* items, int count, const Workspace& scratch, Stream stream) {
  if (count == 0) return;
  size_t needed = 0;
  check(cub::DeviceMergeSort::SortKeys(nullptr, needed, items, count, Less{}, stream));
  if (static_cast<int64_t>(needed) > scratch.bytes) {
    throw std::logic_error("the workspace is too small for CUB's merge sort");
  }
  check(cub::DeviceMergeSort::SortKeys(scratch.data, needed, items, count, Less{}, stream));
}

template void sort_items(Record<float, 3>*, int, const Workspace&, Stream);
template void sort_items(Record<float, 8>*, int, const Workspace&, Stream);
template void sort_items(Record<double, 3>*, int, const Workspace&, Stream);
template void sort_items(Record<double, 8>*, int, const Workspace&, Stream);

}  // namespace jaxknn::gpu
