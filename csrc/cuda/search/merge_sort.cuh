// Sorts each cloud's records. CUB's merge sort would sort the whole batch as one, and on items this
// large it takes three times as long: its tiles are small, and one thread searches for each cut.
//
// A block sorts or merges one tile in shared memory. Each thread merges a few items from its own
// cut of the merge path, and a block barrier follows each load and each doubling of the runs.
#pragma once

#include "cuda/device/launch.cuh"
#include "cuda/search/selection.cuh"

namespace jaxknn::gpu {

// No two items are equal. A block takes a tile of a *segment*: a cloud, or several small ones.
template <class Item>
struct MergeSort {
  static constexpr int kOwn = 4;  // items for each thread
  static constexpr int kThreads = sizeof(Item) <= 24 ? 512 : sizeof(Item) <= 48 ? 256 : 128;
  static constexpr int kTile = kOwn * kThreads, kWords = sizeof(Item) / 4;

  // Items stay where they land, and their numbers are sorted.
  struct Memory {
    Item items[kTile];
    uint16_t order[2][kTile];
    int cuts[2];
  };

  int total, segment;
  Divisor tiles;  // of a segment

  struct Tile {
    int start, length;  // of its segment
    int first, count;   // within that
  };

  JAXKNN_DEVICE Tile own_tile() const {
    int number = blockIdx.x;
    const int first = tiles.divide(number) * kTile;
    const int length = smaller(segment, total - number * segment);
    return {number * segment, length, first, smaller(length - first, kTile)};
  }

  JAXKNN_DEVICE static void load(Item* to, const Item* from, int count) {
#pragma unroll 4
    for (int i = threadIdx.x; i < count * kWords; i += kThreads)
      reinterpret_cast<uint32_t*>(to)[i] = reinterpret_cast<const uint32_t*>(from)[i];
  }

  JAXKNN_DEVICE static void store(Item* to, const Item* from, const uint16_t* order, int count) {
#pragma unroll 4
    for (uint32_t i = threadIdx.x; static_cast<int>(i) < count * kWords; i += kThreads) {
      reinterpret_cast<uint32_t*>(to)[i] =
          reinterpret_cast<const uint32_t*>(from + order[i / kWords])[i % kWords];
    }
  }

  // Writes this thread's places in the merge of [begin, middle) and [middle, end).
  template <class Number>
  JAXKNN_DEVICE static void merge(const Item* items, Number number, int begin, int middle, int end,
                                  uint16_t* order) {
    const int first = threadIdx.x * kOwn, sum = first + middle;
    if (first >= end) return;
    const auto precedes = [&](int a, int b) {
      return Item(items[number(a)]) < Item(items[number(b)]);
    };
    int left = first_where(larger(begin, sum - end), smaller(middle, first),
                           [&](int at) { return precedes(sum - 1 - at, at); });
    int right = sum - left;
    // Past the end of its run, an item is read and never taken.
    const auto item_at = [&](int at) { return Item(items[number(smaller(at, end - 1))]); };
    Item of_left = item_at(left), of_right = item_at(right);
#pragma unroll 1
    for (int place = first; place < smaller(first + kOwn, end); ++place) {
      const bool from_left = right == end || (left < middle && of_left < of_right);
      order[place] = number(from_left ? left : right);
      left += from_left, right += !from_left;
      const Item next = item_at(from_left ? left : right);
      of_left = from_left ? next : of_left, of_right = from_left ? of_right : next;
    }
  }
};

template <class Item>
__global__ void __launch_bounds__(MergeSort<Item>::kThreads)
    sort_tiles_kernel(const MergeSort<Item> sort, const Item* from, Item* to) {
  using Sort = MergeSort<Item>;
  auto& memory = *shared_memory<typename Sort::Memory>();
  const auto tile = sort.own_tile();
  const int first = threadIdx.x * Sort::kOwn, last = smaller(first + Sort::kOwn, tile.count);
  Sort::load(memory.items, from + tile.start + tile.first, tile.count);
  sync_block();
#pragma unroll 1
  for (int i = first; i < last; ++i) {
    const Item item = memory.items[i];
    int place = i;
    for (; place > first && item < Item(memory.items[memory.order[0][place - 1]]); --place)
      memory.order[0][place] = memory.order[0][place - 1];
    memory.order[0][place] = i;
  }
  int turn = 0;
#pragma unroll 1
  for (int run = Sort::kOwn; run < tile.count; run *= 2, turn ^= 1) {
    sync_block();
    const int begin = first & -2 * run;
    Sort::merge(
        memory.items, [&](int at) { return memory.order[turn][at]; }, begin,
        smaller(begin + run, tile.count), smaller(begin + 2 * run, tile.count),
        memory.order[turn ^ 1]);
  }
  sync_block();
  Sort::store(to + tile.start + tile.first, memory.items, memory.order[turn], tile.count);
}

template <class Item>
__global__ void __launch_bounds__(MergeSort<Item>::kThreads)
    merge_runs_kernel(const MergeSort<Item> sort, const Item* from, Item* to, const int run) {
  using Sort = MergeSort<Item>;
  auto& memory = *shared_memory<typename Sort::Memory>();
  const auto tile = sort.own_tile();
  const int begin = tile.first & -2 * run, done = tile.first - begin;
  const int left_count = smaller(run, tile.length - begin);
  const int right_count = smaller(run, tile.length - begin - left_count);
  const Item *const left = from + tile.start + begin, *const right = left + left_count;
  if (threadIdx.x < 2 * kWarpSize) {
    const int side = threadIdx.x / kWarpSize, taken = done + side * tile.count;
    const int cut =
        warp_first_where(larger(taken - right_count, 0), smaller(taken, left_count),
                         [&](int at) { return Item(right[taken - 1 - at]) < Item(left[at]); });
    if (lane_index() == 0) memory.cuts[side] = cut;
  }
  sync_block();
  const int cut = memory.cuts[0], middle = memory.cuts[1] - cut;
  Sort::load(memory.items, left + cut, middle);
  Sort::load(memory.items + middle, right + (done - cut), tile.count - middle);
  sync_block();
  Sort::merge(memory.items, [](int at) { return at; }, 0, middle, tile.count, memory.order[0]);
  sync_block();
  Sort::store(to + tile.start + tile.first, memory.items, memory.order[0], tile.count);
}

// `spare` has room for all the items again.
template <class Item>
void sort_clouds(Item* items, Item* spare, int clouds, int count, Stream stream) {
  using Sort = MergeSort<Item>;
  if (count == 0) return;
  const int segment = larger(Sort::kTile / count, 1) * count;
  const Sort sort = {clouds * count, segment, Divisor(ceil_div(segment, Sort::kTile))};
  const Grid grid(int64_t{ceil_div(sort.total, segment)} * sort.tiles.value(), 1, Sort::kThreads,
                  sizeof(typename Sort::Memory));
  int passes = 0;
  while (Sort::kTile << passes < segment) ++passes;
  Item* const arrays[2] = {items, spare};
  const auto source = [](const Item* array) { return array; };
  launch(sort_tiles_kernel<Item>, grid, stream, sort, source(items), arrays[passes % 2]);
  for (int run = Sort::kTile; passes > 0; run *= 2, --passes) {
    launch(merge_runs_kernel<Item>, grid, stream, sort, source(arrays[passes % 2]),
           arrays[1 - passes % 2], run);
  }
}

}  // namespace jaxknn::gpu
