// CUB is slow to compile, so it stays in this file.
#include "cuda/device/sort.h"

#include <cub/device/device_radix_sort.cuh>

#include "cuda/device/launch.cuh"

namespace jaxknn::gpu {

void Sort::run(Stream stream) const {
  cub::DoubleBuffer<uint32_t> key_pair(keys[0], keys[1]);
  cub::DoubleBuffer<int> value_pair(values[0], values[1]);
  size_t needed = 0;
  const auto sort = [&](void* storage) {
    check(cub::DeviceRadixSort::SortPairs(storage, needed, key_pair, value_pair, count, 0, key_bits,
                                          stream));
  };
  sort(nullptr);
  if (static_cast<int64_t>(needed) > scratch_bytes) {
    throw std::logic_error("the workspace is too small for CUB's radix sort");
  }
  sort(scratch);

  // Small inputs take another number of passes than result() expects.
  const auto settle = [&](void* wanted, const void* found) {
    if (wanted == found) return;
    check(cudaMemcpyAsync(wanted, found, size_t{4} * count, cudaMemcpyDeviceToDevice, stream));
  };
  settle(keys[result()], key_pair.Current());
  settle(values[result()], value_pair.Current());
}

}  // namespace jaxknn::gpu
