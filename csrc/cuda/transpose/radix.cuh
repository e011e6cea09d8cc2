// Transposes tables of any size with a radix sort on (table, key).
//
// CUB sorts. The kernels before and after it have independent threads.
#pragma once

#include "common/problem.h"
#include "cuda/device/launch.cuh"
#include "cuda/device/sort.h"

namespace jaxknn::gpu {

inline constexpr int kRadixThreads = 256;
inline constexpr int kRadixItems = 4;

__global__ void number_slots_kernel(const Transposition t, const Divisor pairs, const Sort sort) {
#pragma unroll
  for (int i = 0; i < kRadixItems; ++i) {
    const uint32_t item = (blockIdx.x * kRadixItems + i) * kRadixThreads + threadIdx.x;
    if (item >= static_cast<uint32_t>(sort.count)) return;
    const int table = pairs.quotient(item);
    sort.keys[0][item] = table * (t.keys + 1u) + sort_key(t.indices[item], t.keys);
    sort.values[0][item] = item - table * t.pairs;
  }
}

// A binary search for each key: runs of unused keys cost nothing extra.
__global__ void find_offsets_kernel(const Transposition t, const uint32_t* sorted) {
  const uint32_t bucket = blockIdx.x * kRadixThreads + threadIdx.x;
  const int table = bucket / (t.keys + 1u);
  if (table >= t.tables) return;
  sorted += table * t.pairs;
  t.offsets[bucket] = first_where(0, t.pairs, [&](int at) { return sorted[at] >= bucket; });
}

// For tables that together have at most 2^31 slots and keys.
inline void sort_tables(const Transposition& t, Stream stream) {
  Sort sort{};
  sort.count = t.tables * t.pairs;
  const int64_t buckets = t.tables * t.buckets();
  for (sort.key_bits = 1; (int64_t{1} << sort.key_bits) < buckets;) ++sort.key_bits;

  const int64_t array_bytes = ceil_div<int64_t>(sort.count, 64) * 256;
  sort.scratch_bytes = t.workspace.bytes - 3 * array_bytes;
  if (sort.scratch_bytes <= 0) throw std::invalid_argument("the workspace is too small");
  sort.keys[0] = reinterpret_cast<uint32_t*>(t.workspace.data);
  sort.keys[1] = reinterpret_cast<uint32_t*>(t.workspace.data + array_bytes);
  sort.values[sort.result()] = t.order;
  sort.values[1 - sort.result()] = reinterpret_cast<int*>(t.workspace.data + 2 * array_bytes);
  sort.scratch = t.workspace.data + 3 * array_bytes;

  const auto grid = [](int64_t items) {
    return Grid(ceil_div<int64_t>(items, kRadixThreads), 1, kRadixThreads);
  };
  launch(number_slots_kernel, grid(ceil_div<int64_t>(sort.count, kRadixItems)), stream, t,
         Divisor(t.pairs), sort);
  if (sort.count > 0) sort.run(stream);
  launch(find_offsets_kernel, grid(buckets), stream, t,
         static_cast<const uint32_t*>(sort.keys[sort.result()]));
}

inline void transpose_by_radix(const Transposition& t, Stream stream) {
  const int64_t at_once = larger<int64_t>(INT32_MAX / larger<int64_t>(t.pairs, t.buckets()), 1);
  for (int64_t first = 0; first < t.tables; first += at_once) {
    Transposition part = t;
    part.tables = static_cast<int>(smaller(at_once, t.tables - first));
    part.indices += first * t.pairs;
    part.order += first * t.pairs;
    part.offsets += first * t.buckets();
    sort_tables(part, stream);
  }
}

}  // namespace jaxknn::gpu
