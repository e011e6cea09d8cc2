#include "cuda/window_sm90/plan.h"

#include <numeric>

namespace jaxknn::gpu {
namespace {

struct Features {
  const Operand& array;
  int heads, dim;
};

Mapped map(const Problem& p, const Window& window, Side side, const Features& features,
           const int (&box)[kAxes]) {
  const Operand& array = features.array;
  MapShape shape = {};
  shape.data = array.data;
  const auto set = [&](int axis, int64_t length, int extent, int step) {
    shape.lengths[axis] = length, shape.spans[axis] = extent * step, shape.steps[axis] = step;
    shape.byte_strides[axis] = axis ? shape.byte_strides[axis - 1] * shape.lengths[axis - 1] : 2;
  };
  set(0, features.dim, MapShape::kRowElements, 1);
  set(1, features.heads, 1, 1);
  for (int a = kAxes - 1; a >= 0; --a) {
    const int64_t entries = a == 0 ? array.stored_entry(p.batch, p.batch.size - 1) + 1 : 1;
    set(kMapAxes - 1 - a, entries * window.lengths[static_cast<int>(side)][a].value(), box[a],
        window.axes[a].dilation.value());
  }
  return {make_tensor_map(shape), array};
}

TilePlan plan_of(const Tiling& tiling, const Problem& p, const Window& window,
                 const TileNeeds& needs, int own_arrays) {
  TilePlan plan = {};
  static_cast<Tiling&>(plan) = tiling;
  const Features of_queries[] = {{p.query, p.heads, p.dim},
                                 {p.d_output, p.heads, p.value_dim},
                                 {p.output, p.heads, p.value_dim}};
  const Features of_keys[] = {{p.key, p.key_heads, p.dim}, {p.value, p.key_heads, p.value_dim}};
  const bool by_query = needs.side == Side::kQueries;
  const Features *own = by_query ? of_queries : of_keys, *other = by_query ? of_keys : of_queries;

  int own_box[kAxes], tile[kAxes], boxes = 1;
  for (int a = 0; a < kAxes; ++a) {
    own_box[a] = 1 << plan.axes[a].own_bits, tile[a] = plan.axes[a].tile.value();
    boxes *= plan.axes[a].boxes.value();
  }
  for (int i = 0; i < own_arrays; ++i) plan.own[i] = map(p, window, needs.side, own[i], own_box);
  for (int i = 0; i < 2; ++i) plan.other[i] = map(p, window, opposite(needs.side), other[i], tile);

  for (int a = 0; a < kAxes; ++a)
    plan.real_axes |= (a == kAxes - 1 || !window.axes[a].is_point()) << a;
  plan.heads = Divisor(own->heads), plan.boxes = Divisor(boxes);
  plan.has_labels = static_cast<bool>(window.labels[0]);
  for (int a = kAxes - 1, step = 1; a >= 0 && p.bias; step *= window.axes[a--].offsets()) {
    plan.entry_steps[a] = by_query ? step : -step;
    plan.center_entry += (window.axes[a].size - 1) * step;
  }
  plan.work_tiles = p.batch.size * own->heads * boxes;
  return plan;
}

// A block keeps to one (entry, head), whose parts of the bias's gradient are limited.
void share_bias_parts(TilePlan& plan, const Problem& p, int offsets, const DeviceInfo& device) {
  const int problems = p.batch.size * p.heads, boxes = plan.boxes.value();
  const int64_t most = smaller<int64_t>(BiasParts::most(p, offsets) / kSm90BiasParts,
                                        smaller(boxes, device.multiprocessors));
  const auto cost = [&](int blocks) {
    return ceil_div<int64_t>(int64_t{blocks} * problems, device.multiprocessors) *
           (ceil_div(boxes, blocks) + 0.5);
  };
  int best = 1;
  for (int blocks = 2; blocks <= most; ++blocks) best = cost(blocks) < cost(best) ? blocks : best;
  plan.fast = Divisor(problems), plan.blocks = best * problems;
  plan.bias_parts = BiasParts(p, offsets, best * kSm90BiasParts);
}

// Boxes at a border take more time or less. If a block's stride shared a factor with their count,
// some blocks could meet a border in every round. A multiple of `fast` keeps each to its heads.
int rotation_for(const TilePlan& plan) {
  const int common = std::gcd(plan.blocks, plan.fast.value());
  int64_t stride = plan.blocks;
  while (std::gcd(stride / common, plan.boxes.value()) > 1) stride += plan.fast.value();
  return static_cast<int>(stride % plan.blocks);
}

}  // namespace

TilePlan plan_tiles(const Problem& p, const Window& window, const TileNeeds& needs, int own_arrays,
                    const DeviceInfo& device) {
  TilePlan plan = plan_of(find_tiling(window, needs), p, window, needs, own_arrays);
  // Short work tiles need a block that stays, so that their loads overlap, and heads that share
  // lines of memory. Long ones need the device to share them out, and one head's keys to stay in
  // L2.
  constexpr int kLongWorkTile = 3072;
  plan.is_long = plan.tiles_per_work_tile * needs.tile_tokens >= kLongWorkTile;
  plan.fast = plan.is_long ? Divisor(1) : plan.heads;
  plan.blocks = plan.is_long ? plan.work_tiles : smaller(plan.work_tiles, device.multiprocessors);
  if (needs.cells > 0) share_bias_parts(plan, p, window.offsets, device), plan.is_long = false;
  if (plan.blocks < plan.work_tiles) plan.rotation = rotation_for(plan);
  return plan;
}

Window whole_window(const Problem& p) {
  Window window{};
  window.axes[kAxes - 1] = WindowAxis(p.queries, p.keys, p.keys, 1, 1, false, false, false, 0);
  window.complete();
  return window;
}

TilePlan plan_listed_tiles(const Problem& p, const Window& window, const TileNeeds& needs,
                           int own_arrays, const DeviceInfo& device) {
  const int width = needs.tile_tokens;
  const Divisor boxes(ceil_div(needs.side == Side::kQueries ? p.queries : p.keys, kSm90Block));
  const Tiling line = {{{0, kConsumerBits, 1, {}, {}, width + 3},
                        {0, kConsumerBits, 1, {}, {}, width + 1},
                        {kConsumerBits, 0, kSm90Block, boxes, Divisor(width), 0}},
                       kAxes - 1,
                       width,
                       0,
                       0,
                       0};
  TilePlan plan = plan_of(line, p, window, needs, own_arrays);
  // Lists by key differ too much in length for blocks that stay.
  const bool stays = needs.side == Side::kQueries;
  plan.is_long = true;
  plan.blocks = stays ? smaller(plan.work_tiles, device.multiprocessors) : plan.work_tiles;
  return plan;
}

}  // namespace jaxknn::gpu
