// Searches the shapes of consumers and tiles for the cheapest.
#include <array>
#include <map>
#include <vector>

#include "cuda/window_sm90/plan.h"

namespace jaxknn::gpu {
namespace {

// One axis under one choice of extents. The counts are means over its work tiles.
struct Cut {
  int runs = 0;
  double loaded = 0, busiest = 0;  // tiles
  double spare = 0;                // places that the tiles cover in vain
};

int widest_box(const WindowAxis& axis) { return MapShape::kMaxSpan / axis.dilation.value(); }

// A cut for each extent of a tile, from 1.
std::vector<Cut> cuts_of(const WindowAxis& axis, const TileNeeds& needs, int own, int consumers) {
  constexpr int kSample = 16;
  const Line line = axis.line(0);
  const int places = axis.places(needs.side);
  const int runs = ceil_div(places, own * consumers), looked = smaller(runs, kSample);
  const int others = axis.line(axis.dilation.value() - 1).stored(opposite(needs.side)).size();
  std::vector<Cut> cuts(smaller(smaller(needs.tile_tokens, others), widest_box(axis)), {runs});
  for (int i = 0; i < looked; ++i) {
    const int begin =
        static_cast<int>((2 * i + int64_t{1}) * runs / (2 * looked)) * own * consumers;
    const Interval halo = axis.reach(needs.side, {begin, begin + own * consumers}, line);
    for (int tile = 1; tile <= static_cast<int>(cuts.size()); ++tile) {
      const auto up_to = [&, divisor = Divisor(tile)](int end) {
        return count_tiles(axis, line.count, divisor, {halo.begin, end});
      };
      int busiest = 0;
      for (int first = begin; first < smaller(begin + own * consumers, places); first += own) {
        const Interval met = axis.reach(needs.side, {first, first + own}, line);
        busiest = larger(busiest, up_to(met.end) - up_to(met.begin + 1) + 1);
      }
      Cut& cut = cuts[tile - 1];
      cut.busiest += 1.0 * busiest / looked;
      cut.loaded += 1.0 * up_to(halo.end) / looked;
      cut.spare += 1.0 * (up_to(halo.end) * tile - halo.size()) / halo.size() / looked;
    }
  }
  return cuts;
}

class Planner {
 public:
  Planner(const Window& window, const TileNeeds& needs) : window_(window), needs_(needs) {
    best.cost = INFINITY;
    for (int a = 0; a < kAxes; ++a) {
      for (int bits = 0; bits <= kConsumerBits && 1 << bits <= widest_box(window.axes[a]); ++bits) {
        cuts_[a][bits][0] = cuts_of(window.axes[a], needs, 1 << bits, 1);
        cuts_[a][bits][1] = cuts_of(window.axes[a], needs, 1 << bits, needs.consumers);
      }
    }
    for (int stacked = 0; stacked < kAxes; ++stacked) {
      for (int first = 0; first <= kConsumerBits; ++first) {
        for (int second = 0; first + second <= kConsumerBits; ++second)
          try_tiles({first, second, kConsumerBits - first - second}, stacked);
      }
    }
  }

  Tiling best{};

 private:
  using Extents = std::array<int, kAxes>;

  void try_tiles(const Extents& bits, int stacked) {
    const auto cuts = [&](int a) -> auto& { return cuts_[a][bits[a]][a == stacked]; };
    const auto most = [&](int a, int taken) {
      return smaller(static_cast<int>(cuts(a).size()), needs_.tile_tokens / taken);
    };
    // A wider last axis comes first, since its rows lie closest in memory.
    for (int x = most(2, 1); x > 0; --x) {
      if (needs_.even_lines && x % 2 != 0) continue;
      for (int y = most(1, x); y > 0; --y) {
        for (int z = most(0, x * y); z > 0; --z) {
          const Cut chosen[] = {cuts(0)[z - 1], cuts(1)[y - 1], cuts(2)[x - 1]};
          consider(bits, stacked, {z, y, x}, chosen);
        }
      }
    }
  }

  void consider(const Extents& bits, int stacked, const Extents& tile, const Cut (&cuts)[kAxes]) {
    // Fitted to the times of many tilings on an H100.
    constexpr double kSetUp = 110, kStep = 16, kLoad = 0.6, kMask = 0.1, kSkip = 0.3, kCell = 0.15;
    double work_tiles = 1, loaded = 1, busiest = 1, spare = 0;
    for (const WindowAxis& axis : window_.axes) work_tiles *= axis.dilation.value();
    for (const Cut& cut : cuts)
      work_tiles *= cut.runs, loaded *= cut.loaded, busiest *= cut.busiest, spare += cut.spare;
    const int volume = tile[0] * tile[1] * tile[2];
    const bool masks = spare > 0 || volume < needs_.tile_tokens;
    int cells = needs_.cells > 0;
    double met = 1;  // the most that a warp meets of a tile
    for (int a = kAxes - 1, inner_bits = 0; a >= 0; inner_bits += bits[a--]) {
      const int more = Tiling::Axis::warp_extent(bits[a], inner_bits) - 1;
      cells *= tile[a] + more, met *= smaller(1.0, (1.0 * window_.axes[a].size + more) / tile[a]);
    }
    if (cells > needs_.cells) return;
    // A work tile of about two tiles waits for memory, whatever it skips.
    const bool skips = needs_.skips_steps && busiest > 2.5;
    const double per_token = 1 + kMask * masks - kSkip * skips * (1 - met);
    const double consumer =
        kSetUp + busiest * (needs_.tile_tokens * per_token + kStep + kCell * cells);
    const double cost = work_tiles * (consumer * needs_.consumers + kLoad * loaded * volume);
    if (cost >= best.cost * (1 - 1e-6)) return;

    best.stacked = stacked, best.tile_volume = volume, best.cells = cells;
    best.tiles_per_work_tile = busiest, best.cost = cost;
    for (int a = kAxes - 1, inner_bits = 0, table = 0; a >= 0; --a) {
      best.axes[a] = {bits[a],
                      inner_bits,
                      (a == stacked ? needs_.consumers : 1) << bits[a],
                      Divisor(cuts[a].runs * window_.axes[a].dilation.value()),
                      Divisor(tile[a]),
                      table};
      inner_bits += bits[a], table += tile[a] + 1;
    }
  }

  const Window& window_;
  const TileNeeds& needs_;
  std::vector<Cut> cuts_[kAxes][kConsumerBits + 1]
                        [2];  // by a consumer's extent, and whether they stack
};

}  // namespace

// The search takes longer than many kernels, so its results are kept.
Tiling find_tiling(const Window& window, const TileNeeds& needs) {
  constexpr size_t kMostKept = 1024;
  thread_local std::map<std::vector<int>, Tiling> known;
  std::vector<int> key = {static_cast<int>(needs.side),
                          needs.consumers,
                          needs.tile_tokens,
                          needs.skips_steps,
                          needs.even_lines,
                          needs.cells};
  for (const WindowAxis& a : window.axes)
    key.insert(key.end(), {a.queries, a.keys, a.size, a.dilation.value(), a.stride.value(),
                           a.causal, a.periodic, a.clipped, a.lead});
  if (const auto found = known.find(key); found != known.end()) return found->second;
  if (known.size() == kMostKept) known.clear();
  return known[key] = Planner(window, needs).best;
}

}  // namespace jaxknn::gpu
