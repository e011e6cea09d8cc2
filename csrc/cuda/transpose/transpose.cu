// Launches the levels of the sort that transposes tables.
#include "cuda/backend.h"
#include "cuda/device/launch.cuh"
#include "cuda/transpose/counts.cuh"
#include "cuda/transpose/placing.cuh"

namespace jaxknn::gpu {
namespace {

void run_level(const Level& level, Stream stream) {
  const int64_t tables = level.t.tables, pieces = level.table_pieces.value();
  if (pieces > level.segments) {
    launch(count_digits_kernel, Grid(tables * pieces, 1, level.threads, level.digits * sizeof(int)),
           stream, level);
    const int rows = clamp<int>(pieces / level.segments / 16, 1, 64);
    const int width = rows > 32 ? 16 : rows > 1 ? 32 : 256;
    launch(sum_counts_kernel,
           Grid(tables * level.segments, ceil_div(level.digits, width), rows * width,
                rows * width * sizeof(int)),
           stream, level, width);
  }
  launch(
      place_slots_kernel,
      Grid(tables * pieces, 1, level.threads, Placing::shared_bytes(level.digits, level.threads)),
      stream, level);
}

}  // namespace

Choice Backend::transpose(const Transposition& t) const {
  const SortPlan plan(t.pairs, t.keys);
  if (t.workspace.bytes < plan.workspace_bytes(t.tables, t.pairs))
    throw std::invalid_argument("the workspace is too small");
  const auto array = [&](int number) {
    return reinterpret_cast<int*>(t.workspace.data) + int64_t{number} * t.tables * t.pairs;
  };
  const int *keys = t.indices, *slots = nullptr;
  for (int i = 0; i < plan.count; ++i) {
    const int tile = plan.levels[i].threads * SortPlan::kRounds;
    const Level level = {plan.levels[i],
                         t,
                         i == 0,
                         Divisor(tile),
                         Divisor(t.pairs / tile + plan.levels[i].segments),
                         keys,
                         slots,
                         array(i + 1),
                         (plan.count - i) % 2 ? t.order : array(0),
                         array(plan.arrays()),
                         plan.table_counts};
    run_level(level, stream_);
    keys = level.sorted_keys, slots = level.sorted_slots;
  }
  return {Family::kRadixSort};
}

}  // namespace jaxknn::gpu
