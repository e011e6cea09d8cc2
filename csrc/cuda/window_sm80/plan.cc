#include "cuda/window_sm80/plan.h"

#include <array>

namespace jaxknn::gpu {
namespace {

using Extents = std::array<int, kAxes>;

constexpr int kSharedPerBlock = 1024;  // what the system takes

// Of one head-dim split.
int resident_warps(const PatchNeeds& needs) {
  return threads_for(needs.registers) / kWarpSize / needs.dim_splits;
}

// What one axis looks like when cut into runs of some length.
struct Cut {
  int runs;
  double mean_reach;
  int middle_reach;
  int max_reach;  // among the runs looked at: only speed depends on it
};

Cut cut(const WindowAxis& axis, Side side, int length) {
  constexpr int kSample = 24;
  const int places = axis.places(side);
  Cut result = {ceil_div(places, length), 0, 0, 0};
  const int looked = smaller(result.runs, kSample);
  for (int i = 0; i < looked; ++i) {
    const int begin = static_cast<int>(int64_t{i} * result.runs / looked) * length;
    const int reach = axis.typical_reach(side, begin, length);
    if (i == (looked - 1) / 2) result.middle_reach = reach;
    result.mean_reach += 1.0 * reach / looked;
    result.max_reach = larger(result.max_reach, reach);
  }
  return result;
}

int resident_blocks(const PatchPlan& plan, const PatchNeeds& needs) {
  return smaller(resident_warps(needs) / plan.warps,
                 (needs.device.shared_bytes + kSharedPerBlock) /
                     (plan.split_bytes * needs.dim_splits + kSharedPerBlock));
}

// More problems for each block save set-ups, and fewer leave less of the device idle at the end.
int count_crews(const PatchPlan& plan, const PatchNeeds& needs, bool biased) {
  constexpr double kSetUp = 0.8;  // in units of one problem
  constexpr int kMostProblems = 12;
  const int64_t at_once = resident_blocks(plan, needs) * needs.device.multiprocessors;
  int64_t chosen = 1;
  double lowest = INFINITY;
  for (int each = 1; each <= kMostProblems; ++each) {
    const int64_t crews = ceil_div<int64_t>(plan.problems, each);
    const double waves = ceil_div(crews * plan.parts.value() * plan.entries, at_once);
    // Blocks differ in their work, and a long one at the end leaves the device partly idle.
    const double length = kSetUp + ceil_div<int64_t>(plan.problems, crews);
    const bool keeps_head = crews % plan.heads.value() == 0;
    const double found = (waves + 0.1) * length * (biased && !keeps_head ? 1.1 : 1);
    if (found < lowest) lowest = found, chosen = crews;
  }
  return static_cast<int>(chosen);
}

// Calls `body` with each way to share `bits` among the axes.
template <class Body>
void for_each_split(int bits, Body body) {
  for (int first = 0; first <= bits; ++first) {
    for (int second = 0; first + second <= bits; ++second) {
      body(Extents{first, second, bits - first - second});
    }
  }
}

class Planner {
 public:
  Planner(const Problem& p, const Window& window, const PatchNeeds& needs)
      : p_(p), window_(window), needs_(needs) {
    for (int a = 0; a < kAxes; ++a) {
      for (int bits = 0; bits < 8; ++bits)
        cuts_[a][bits] = cut(window.axes[a], needs.side, 1 << bits);
    }
  }

  PatchPlan best() const {
    const Extents patch = best_patch();
    PatchPlan chosen{};
    double lowest = INFINITY;
    for (int bits = 0; (1 << bits) <= smaller(kMaxPatchWarps, resident_warps(needs_)); ++bits) {
      for_each_split(bits, [&](const Extents& warps) {
        const PatchPlan plan = lay_out(patch, warps);
        const double found = cost(plan);
        if (found < lowest) lowest = found, chosen = plan;
      });
    }
    return chosen;
  }

 private:
  // Costs are in units of one warp's step.
  static constexpr double kSetUp = 4, kKvTile = 1.5;
  double row_cost() const { return p_.dtype == DType::kFloat32 ? 0.1 : 0.3; }

  Extents best_patch() const {
    Extents chosen{};
    double lowest = INFINITY;
    for_each_split(4, [&](const Extents& bits) {
      double patches = 1, reach = 1;
      for (int a = 0; a < kAxes; ++a) {
        patches *= cuts_[a][bits[a]].runs, reach *= cuts_[a][bits[a]].mean_reach;
      }
      const double planes = cuts_[0][bits[0]].mean_reach;
      const double found = patches * (kSetUp + reach / kStepTokens + planes);
      if (found < lowest) lowest = found, chosen = bits;
    });
    return chosen;
  }

  double cost(const PatchPlan& plan) const {
    double blocks = 1, halo = 1, kv_tiles = 1, own = 1, busiest = 1;
    for (int a = 0; a < kAxes; ++a) {
      const PatchPlan::Axis& axis = plan.axes[a];
      const Cut &block = cuts_[a][axis.patch_bits + axis.warp_bits],
                &patch = cuts_[a][axis.patch_bits];
      blocks *= block.runs, halo *= block.mean_reach, own *= patch.mean_reach;
      kv_tiles *= ceil_div(block.max_reach, axis.kv_tile);
      busiest *= smaller<double>(patch.mean_reach, axis.kv_tile);
    }
    // A warp that waits at a KV tile's end costs about half as much as one that works.
    const double steps = (own + larger(own, kv_tiles * busiest)) / 2 / kStepTokens;
    // Too few warps on a multiprocessor cannot hide each other's waits.
    const double crowd = resident_blocks(plan, needs_) * plan.warps * needs_.dim_splits;
    return (1 + 8 / crowd) * (1 + 0.5 / resident_blocks(plan, needs_)) * blocks *
           (row_cost() * halo + plan.warps * (kSetUp + kKvTile * kv_tiles + steps));
  }

  PatchPlan lay_out(const Extents& patch, const Extents& warps) const {
    PatchPlan plan{};
    plan.warps = plan.boxes = 1;
    Extents kv_tile;
    for (int a = kAxes - 1, inner_bits = 0, warp_shift = 0; a >= 0; --a) {
      PatchPlan::Axis& axis = plan.axes[a];
      axis.patch_bits = patch[a], axis.inner_bits = inner_bits;
      axis.warp_bits = warps[a], axis.warp_shift = warp_shift;
      inner_bits += patch[a], warp_shift += warps[a];
      axis.repeat = 0xffff / ((1 << (1 << inner_bits)) - 1);
      axis.block = 1 << (patch[a] + warps[a]);
      const Cut& blocks = cuts_[a][patch[a] + warps[a]];
      axis.boxes = Divisor(blocks.runs * window_.axes[a].dilation.value());
      plan.boxes *= axis.boxes.value();
      plan.warps <<= warps[a], plan.warp_bits += warps[a];
      kv_tile[a] = blocks.max_reach;
    }

    const int resident =
        larger(smaller(resident_warps(needs_),
                       ceil_div(kWantedWarps, needs_.dim_splits) + plan.warps - 1) /
                   plan.warps,
               1);
    const int budget =
        ((needs_.device.shared_bytes + kSharedPerBlock) / resident - kSharedPerBlock) /
        needs_.dim_splits;
    // Cuts the outer axes first, into KV tiles of equal size.
    const Extents halo = kv_tile;
    for (int a = 0; a < kAxes; ++a) {
      for (kv_tile[a] = smaller(halo[a], kMaxKvRows); kv_tile[a] > 0;) {
        kv_tile[a] = ceil_div(halo[a], ceil_div(halo[a], kv_tile[a]));
        if (a == kAxes - 1 && kv_tile[a] < halo[a] && kv_tile[a] > kStepTokens) {
          kv_tile[a] -= kv_tile[a] % kStepTokens;
          if (place_kv_tile(plan, halo, kv_tile, budget)) return plan;
        } else if (place_kv_tile(plan, halo, kv_tile, budget)) {
          return plan;
        }
        --kv_tile[a];
      }
      kv_tile[a] = 1;
    }
    throw std::logic_error("no kv_tile fits in shared memory");
  }

  // Returns whether the KV tile fits.
  bool place_kv_tile(PatchPlan& plan, const Extents& halo, const Extents& kv_tile,
                     int budget) const {
    if (1.0 * kv_tile[0] * kv_tile[1] * kv_tile[2] > kMaxKvRows) return false;
    const auto padded = [](int size) { return ceil_div(size, 16) * 16; };
    const int list_bytes = 4 * padded(kv_tile[1] * kv_tile[2]);
    plan.cells_start = list_bytes, plan.row_cells_start = 2 * list_bytes;
    const int64_t shared_tiles =
        int64_t{ceil_div(halo[1], kv_tile[1])} * ceil_div(halo[2], kv_tile[2]);
    plan.shared_tiles = shared_tiles <= kMaxSharedTiles ? static_cast<int>(shared_tiles) : 1;
    int bytes = needs_.row_bytes,
        own_bytes = p_.bias ? 2 * list_bytes + 4 * kPatchTokens : list_bytes, cells = 1;
    for (int a = kAxes - 1; a >= 0; --a) {
      PatchPlan::Axis& axis = plan.axes[a];
      // Padding keeps a list that runs on into the next line clear of bank conflicts.
      while (a == 1 && (bytes - usual_width(plan) * needs_.row_bytes) % 128 != 0) bytes += 16;
      axis.kv_tile = kv_tile[a], axis.pitch = bytes, axis.masks = own_bytes,
      axis.cell_pitch = 4 * cells;
      bytes *= kv_tile[a], own_bytes += 2 * kv_tile[a];
      cells *= smaller(kv_tile[a] + axis.block - 1, window_.axes[a].offsets());
    }
    plan.bias_cells = p_.bias ? cells : 0;
    plan.rows_start = bytes;
    plan.warp_start = plan.rows_start + 2 * list_bytes;
    plan.warp_bytes = padded(own_bytes);
    plan.shared_tile_bytes = 2 * list_bytes + plan.warps * plan.warp_bytes;
    plan.bias_start = plan.rows_start + plan.shared_tiles * plan.shared_tile_bytes;
    plan.bias_sums_start = plan.bias_start + padded(4 * plan.bias_cells);
    const int sums = needs_.sums_bias ? 4 * kBiasCopies * plan.warps * cells : 0;
    plan.labels_start = plan.bias_sums_start + sums;
    const bool has_labels = window_.labels[0] && needs_.side == Side::kKeys;
    plan.exchange_start =
        plan.labels_start + has_labels * padded(4 * ceil_div(bytes, kBytesForLabel));
    plan.split_bytes =
        plan.exchange_start + (needs_.dim_splits > 1 ? plan.warps * kExchangeBytes : 0);
    return plan.split_bytes <= budget;
  }

  int usual_width(const PatchPlan& plan) const {
    const PatchPlan::Axis& axis = plan.axes[kAxes - 1];
    return smaller(cuts_[kAxes - 1][axis.patch_bits].middle_reach, axis.kv_tile);
  }

  static constexpr int kMaxKvRows = 640, kMaxSharedTiles = 3;
  static constexpr int kWantedWarps = 12;  // on each multiprocessor

  const Problem& p_;
  const Window& window_;
  const PatchNeeds& needs_;
  Cut cuts_[kAxes][8];
};

}  // namespace

PatchPlan plan_patches(const Problem& p, const Window& window, const PatchNeeds& needs) {
  PatchPlan plan = Planner(p, window, needs).best();
  const int chunk = 16 / size_of(p.dtype);
  plan.dim_splits = needs.dim_splits;
  plan.split_columns = ceil_div(larger(p.dim, p.value_dim), needs.dim_splits * chunk) * chunk;
  plan.heads = Divisor(needs.side == Side::kQueries ? p.heads : p.key_heads);
  if (needs.sums_bias) plan.bias_parts = BiasParts(p, window.offsets, plan.boxes);
  plan.parts = Divisor(needs.sums_bias ? plan.bias_parts.count : plan.boxes);
  plan.entries = window.frames || window.narrows ? p.batch.size : 1;
  plan.problems = p.batch.size / plan.entries * plan.heads.value();
  plan.crews = Divisor(count_crews(plan, needs, static_cast<bool>(p.bias)));
  return plan;
}

}  // namespace jaxknn::gpu
