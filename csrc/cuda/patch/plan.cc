#include "cuda/patch/plan.h"

#include <array>
#include <cstdio>
#include <cstdlib>

#include "cuda/device/grid.h"

namespace jaxknn::gpu {
namespace {

using Extents = std::array<int, kAxes>;

int knob(const char* name, int fallback) {
  const char* v = getenv(name);
  return v ? atoi(v) : fallback;
}

// As on an H100. Other cards lose some speed at most.
constexpr int kSharedPerMultiprocessor = 228 * 1024, kSharedPerBlock = 1024;

int resident_warps(const PatchNeeds& needs) { return 65536 / needs.registers / 128 * 4; }

// What one axis looks like when cut into runs of some length.
struct Cut {
  int runs;
  double mean_reach;
  int middle_reach;
  int max_reach;  // among the runs looked at: only speed depends on it
};

Cut cut(const WindowAxis& axis, Side side, int length) {
  constexpr int kSample = 24;
  const int count = axis.count(0), places = axis.count_on(side, count);
  Cut result = {ceil_div(places, length), 0, 0, 0};
  const int looked = smaller(result.runs, kSample);
  for (int i = 0; i < looked; ++i) {
    const int begin = static_cast<int>(int64_t{i} * result.runs / looked) * length;
    const int reach = axis.reach(side, Interval{begin, smaller(begin + length, places)}, count).size();
    if (i == (looked - 1) / 2) result.middle_reach = reach;
    result.mean_reach += 1.0 * reach / looked;
    result.max_reach = larger(result.max_reach, reach);
  }
  return result;
}

int resident_blocks(const PatchPlan& plan, const PatchNeeds& needs) {
  return smaller(resident_warps(needs) / plan.warps,
                 kSharedPerMultiprocessor / (plan.shared_bytes + kSharedPerBlock));
}

// More problems for each block save set-ups, and fewer leave less of the card idle at the end.
int count_crews(const PatchPlan& plan, const PatchNeeds& needs) {
  constexpr double kSetUp = 0.8;  // in units of one problem
  constexpr int kMostProblems = 16;
  const int64_t at_once = resident_blocks(plan, needs) * needs.multiprocessors;
  int64_t chosen = 1;
  double lowest = INFINITY;
  for (int each = 1; each <= kMostProblems; ++each) {
    if (knob("EACH", each) != each) continue;
    const int64_t crews = ceil_div<int64_t>(plan.problems, each);
    const double waves = ceil_div(crews * plan.parts.value(), at_once);
    const double found = waves * (kSetUp + ceil_div<int64_t>(plan.problems, crews));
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
      for (int bits = 0; bits < 8; ++bits) cuts_[a][bits] = cut(window.axes[a], needs.side, 1 << bits);
    }
  }

  PatchPlan best() const {
    const Extents patch = best_patch();
    PatchPlan chosen{};
    double lowest = INFINITY;
    for (int bits = 0; (1 << bits) <= kMaxPatchWarps; ++bits) {
      if (knob("WARPS", 1 << bits) != 1 << bits) continue;
      for_each_split(bits, [&](const Extents& warps) {
        if (knob("WARP0", warps[0]) != warps[0] || knob("WARP1", warps[1]) != warps[1]) return;
        const PatchPlan plan = lay_out(patch, warps);
        const double found = cost(plan);
        if (found < lowest) lowest = found, chosen = plan;
      });
    }
    if (getenv("SHOW")) {
      printf("side %d smem %d:", (int)needs_.side, chosen.shared_bytes);
      for (auto& x : chosen.axes) printf(" p%d b%d s%d", 1 << x.patch_bits, x.block, x.stage);
      puts("");
    }
    return chosen;
  }

 private:
  // Costs are in units of one warp's step.
  static constexpr double kSetUp = 4, kStage = 1.5, kRow = 0.3;

  Extents best_patch() const {
    Extents chosen{};
    double lowest = INFINITY;
    for_each_split(4, [&](const Extents& bits) {
      if (knob("PATCH0", bits[0]) != bits[0] || knob("PATCH1", bits[1]) != bits[1]) return;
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
    double blocks = 1, halo = 1, stages = 1, own = 1, busiest = 1;
    for (int a = 0; a < kAxes; ++a) {
      const PatchPlan::Axis& axis = plan.axes[a];
      const Cut &block = cuts_[a][axis.patch_bits + axis.warp_bits], &patch = cuts_[a][axis.patch_bits];
      blocks *= block.runs, halo *= block.mean_reach, own *= patch.mean_reach;
      stages *= ceil_div(block.max_reach, axis.stage);
      busiest *= smaller<double>(patch.mean_reach, axis.stage);
    }
    // A warp that waits at a stage's end costs about half as much as one that works.
    const double steps = (own + larger(own, stages * busiest)) / 2 / kStepTokens;
    // Too few warps on a multiprocessor cannot hide each other's waits.
    const double crowd = resident_blocks(plan, needs_) * plan.warps;
    return (1 + 4 / crowd) * blocks * (kRow * halo + plan.warps * (kSetUp + kStage * stages + steps));
  }

  PatchPlan lay_out(const Extents& patch, const Extents& warps) const {
    PatchPlan plan{};
    plan.warps = plan.boxes = 1;
    Extents stage;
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
      stage[a] = blocks.max_reach;
    }

    const int resident = larger(smaller(resident_warps(needs_), knob("RESIDENT", 12)) / plan.warps, 1);
    const int budget = smaller(kSharedPerMultiprocessor / resident - kSharedPerBlock, Grid::kMaxSharedBytes);
    // Cuts the outer axes first, into stages of equal size.
    const Extents halo = stage;
    for (int a = 0; a < kAxes; ++a) {
      for (stage[a] = smaller(halo[a], kMaxStageRows); stage[a] > 0;) {
        stage[a] = ceil_div(halo[a], ceil_div(halo[a], stage[a]));
        if (a == kAxes - 1 && stage[a] < halo[a] && stage[a] > kStepTokens) {
          stage[a] -= stage[a] % kStepTokens;
          if (place_stage(plan, stage, budget)) return plan;
        } else if (place_stage(plan, stage, budget)) {
          return plan;
        }
        --stage[a];
      }
      stage[a] = 1;
    }
    throw std::logic_error("no stage fits in shared memory");
  }

  // Returns whether the stage fits.
  bool place_stage(PatchPlan& plan, const Extents& stage, int budget) const {
    if (1.0 * stage[0] * stage[1] * stage[2] > kMaxStageRows) return false;
    const auto padded = [](int size) { return ceil_div(size, 16) * 16; };
    const int list_bytes = 4 * padded(stage[1] * stage[2]);
    plan.cells_start = list_bytes;
    int bytes = needs_.row_bytes, own_bytes = (p_.bias ? 2 : 1) * list_bytes, cells = 1;
    for (int a = kAxes - 1; a >= 0; --a) {
      PatchPlan::Axis& axis = plan.axes[a];
      // Padding keeps a list that runs on into the next line clear of bank conflicts.
      while (a == 1 && (bytes - usual_width(plan) * needs_.row_bytes) % 128 != 0) bytes += 16;
      axis.stage = stage[a], axis.pitch = bytes, axis.masks = own_bytes, axis.cell_pitch = 4 * cells;
      bytes *= stage[a], own_bytes += 2 * stage[a];
      cells *= smaller(stage[a] + axis.block - 1, window_.axes[a].offsets());
    }
    plan.bias_cells = p_.bias ? cells : 0;
    plan.rows_start = bytes;
    plan.warp_start = plan.rows_start + 2 * list_bytes;
    plan.warp_bytes = padded(own_bytes);
    plan.bias_start = plan.warp_start + plan.warps * plan.warp_bytes;
    plan.bias_sums_start = plan.bias_start + padded(4 * plan.bias_cells);
    const int sums = needs_.sums_bias ? 4 * kBiasCopies * plan.warps * cells : 0;
    plan.shared_bytes = plan.bias_sums_start + sums;
    return plan.shared_bytes <= budget;
  }

  int usual_width(const PatchPlan& plan) const {
    const PatchPlan::Axis& axis = plan.axes[kAxes - 1];
    return smaller(cuts_[kAxes - 1][axis.patch_bits].middle_reach, axis.stage);
  }

  static constexpr int kMaxStageRows = 640;

  const Problem& p_;
  const Window& window_;
  const PatchNeeds& needs_;
  Cut cuts_[kAxes][8];
};

}  // namespace

bool suits_patches(Pass pass, const Problem& p, const Window& window) {
  if (pass != Pass::kForward && pass != Pass::kBackward) return false;
  if (knob("GATHER", 0)) return false;
  // A wider float32 row would not leave a warp the registers for its sums.
  const int widest = p.dtype == DType::kFloat64 ? 0 : p.dtype == DType::kFloat32 ? 64 : 128;
  return larger(p.dim, p.value_dim) <= widest && rows_are_aligned(p) && window.slots > 1 &&
         int64_t{p.batch.size} * p.heads <= INT32_MAX / 2;
}

PatchPlan plan_patches(const Problem& p, const Window& window, const PatchNeeds& needs) {
  PatchPlan plan = Planner(p, window, needs).best();
  plan.heads = Divisor(needs.side == Side::kQueries ? p.heads : p.key_heads);
  if (needs.sums_bias) plan.bias_parts = BiasParts(p, window.offsets, plan.boxes);
  plan.parts = Divisor(needs.sums_bias ? plan.bias_parts.count : plan.boxes);
  plan.problems = p.batch.size * plan.heads.value();
  plan.crews = Divisor(count_crews(plan, needs));
  if (getenv("SHOW")) printf("  crews %d of %d, resident %d\n", plan.crews.value(), (int)plan.problems, resident_blocks(plan, needs));
  return plan;
}

}  // namespace jaxknn::gpu
