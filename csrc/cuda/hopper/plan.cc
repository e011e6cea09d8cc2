#include "cuda/hopper/plan.h"

namespace jaxknn::gpu {
namespace {

struct Features {
  const Operand& array;
  int heads, dim;
};

Mapped map(const Problem& p, const Window& window, Side side, const Features& features,
           const int (&box)[kAxes]) {
  const Operand& array = features.array;
  MapShape shape = {array.data};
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

}  // namespace

Window window_of_extra_keys(const Problem& p) {
  Window window{};
  window.axes[1] = WindowAxis(p.extra.runs, p.extra.runs, 1, 1, 1, false, false);
  window.axes[2] =
      WindowAxis(p.queries / p.extra.runs, p.extra.keys, p.extra.keys, 1, 1, false, false);
  window.complete();
  return window;
}

Problem problem_of_extra_keys(Problem p) {
  p.key = p.extra.key, p.value = p.extra.value, p.d_key = p.extra.d_key,
  p.d_value = p.extra.d_value;
  p.keys = p.extra.runs * p.extra.keys;
  return p;
}

// `_suit_one_pass` in jaxknn/_extra_keys.py must know these limits while lowering.
bool can_tile(Pass pass, const Problem& p, const Window& window) {
  if (!is_fused(pass) || p.bias || window.key_mask || !rows_are_aligned(p)) return false;
  for (const WindowAxis& axis : window.axes) {
    if (axis.periodic || axis.dilation.value() > MapShape::kMaxStep) return false;
  }
  // Items are counted in 32 bits, and a map's strides in 40.
  const double rows = 1.0 * p.batch.size * larger(p.queries, p.keys) * p.heads;
  return larger(p.dim, p.value_dim) <= 256 && rows < 1 << 30;
}

// Both sides are microseconds of one multiprocessor, fitted on an H100. The batch does not enter,
// so that `vmap` does not change the kernel.
bool beats_patches(double cost, const Problem& p, const Window& window) {
  int rank = 0;
  for (const WindowAxis& axis : window.axes) rank += axis.size > 1;
  double reach = 1;  // of a patch
  for (const WindowAxis& axis : window.axes) {
    const double extent = axis.size > 1 ? std::pow(16, 1.0 / rank) : 1;
    reach *= smaller<double>(axis.size + larger(extent - axis.stride.value(), 0.0),
                             axis.count(0) + axis.surplus);
  }
  const int dim = larger(p.dim, p.value_dim);
  const double for_width = dim <= 32 ? 0.62 : dim <= 64 ? 1 : dim <= 128 ? 1.5 : 3;
  return 0.0038 * cost < for_width * (0.8 + 0.0122 * reach) * p.queries / kTeamTokens;
}

TilePlan plan_tiles(const Problem& p, const Window& window, const TileNeeds& needs, int own_arrays,
                    const Card& card) {
  TilePlan plan{find_tiling(window, needs)};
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

  if (by_query && p.extra.keys > 0) {
    const Features extras[] = {{p.extra.key, p.key_heads, p.dim},
                               {p.extra.value, p.key_heads, p.value_dim}};
    for (int i = 0; i < 2; ++i)
      plan.extra[i] =
          map(p, window_of_extra_keys(p), Side::kKeys, extras[i], {1, 1, plan.tile_volume});
    plan.extra_tiles = ceil_div(p.extra.keys, plan.tile_volume);
    plan.last_extra_keys = (p.extra.keys - 1) % plan.tile_volume + 1;
  }

  for (int a = 0; a < kAxes; ++a)
    plan.real_axes |= (a == kAxes - 1 || window.axes[a].length + window.axes[a].surplus > 1) << a;
  plan.heads = Divisor(own->heads), plan.boxes = Divisor(boxes);
  plan.items = p.batch.size * own->heads * boxes;
  // Short items need a block that stays, so that their loads overlap, and heads that share lines
  // of memory. Long ones need the card to share them out, and one head's keys to stay in L2.
  constexpr int kLongItem = 4096;
  plan.heads_first = plan.tiles_per_item * needs.tile_tokens < kLongItem;
  plan.blocks = plan.heads_first ? smaller(plan.items, card.multiprocessors) : plan.items;
  return plan;
}

}  // namespace jaxknn::gpu
