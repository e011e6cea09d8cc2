// Stands in for CUB's sort.
#include "cuda/device/sort.h"

#include <algorithm>
#include <tuple>
#include <vector>

#include "common/portable.h"

namespace jaxknn::gpu {

void Sort::run(Stream) const {
  std::vector<std::pair<uint32_t, int>> items;
  for (int i = 0; i < count; ++i) items.emplace_back(keys[0][i], values[0][i]);
  const uint64_t mask = (uint64_t{1} << key_bits) - 1;
  std::stable_sort(items.begin(), items.end(),
                   [&](auto a, auto b) { return (a.first & mask) < (b.first & mask); });
  std::fill_n(scratch, scratch_bytes, 0);
  for (int i = 0; i < count; ++i) {
    keys[1 - result()][i] = values[1 - result()][i] = -1;
    std::tie(keys[result()][i], values[result()][i]) = items[i];
  }
}

}  // namespace jaxknn::gpu
