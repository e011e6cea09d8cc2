// A stable counting sort of each table's slots by key.
#include <utility>
#include <vector>

#include "cpu/backend.h"

namespace jaxknn::cpu {
namespace {

constexpr int kMinPairsPerTask = 1 << 16;

// Each of `parts` runs of slots is counted and placed by a task of its own.
template <class ForEach>
void transpose_table(const Transposition& t, int64_t table, int parts, ForEach for_each) {
  const int* indices = t.indices + table * t.pairs;
  int* offsets = t.offsets + table * t.buckets();
  int* order = t.order + table * t.pairs;
  const int keys = t.keys;
  const int64_t buckets = t.buckets();
  std::vector<int> cursors(parts * buckets);
  const auto for_each_pair = [&](auto visit) {
    for_each(parts, [&](int64_t part) {
      int* cursor = cursors.data() + part * buckets;
      const int end = static_cast<int>((part + 1) * t.pairs / parts);
      for (int pair = static_cast<int>(part * t.pairs / parts); pair < end; ++pair) {
        visit(cursor[sort_key(indices[pair], keys)], pair);
      }
    });
  };

  for_each_pair([](int& count, int) { ++count; });
  int position = 0;
  for (int64_t key = 0; key < buckets; ++key) {
    offsets[key] = position;
    for (int part = 0; part < parts; ++part) {
      position += std::exchange(cursors[part * buckets + key], position);
    }
  }
  for_each_pair([order](int& cursor, int pair) { order[cursor++] = pair; });
}

}  // namespace

Choice Backend::transpose(const Transposition& t) const {
  // The counters of all parts together take no more room than the table, or than one set.
  const int parts = smaller(workers.threads(), t.pairs / larger(t.keys, kMinPairsPerTask));
  if (parts > t.tables) {
    for (int table = 0; table < t.tables; ++table) {
      transpose_table(t, table, parts, [&](int count, auto body) { workers.run(count, body); });
    }
    return {Family::kCountingSort};
  }
  const int64_t per_task = ceil_div<int64_t>(kMinPairsPerTask, int64_t{t.pairs} + t.keys + 1);
  workers.run(ceil_div<int64_t>(t.tables, per_task), [&](int64_t task) {
    const int64_t end = smaller<int64_t>((task + 1) * per_task, t.tables);
    for (int64_t table = task * per_task; table < end; ++table) {
      transpose_table(t, table, 1, [](int, auto body) { body(0); });
    }
  });
  return {Family::kCountingSort};
}

}  // namespace jaxknn::cpu
