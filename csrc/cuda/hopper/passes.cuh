// Chooses among the builds of each kernel, and launches those of a pass.
#pragma once

#include <algorithm>
#include <array>

#include "cuda/hopper/kernel.cuh"

namespace jaxknn::gpu {

// A window is cheapest in tiles whose width its lines fill.
template <class... Kernels>
struct Builds {
  static std::array<double, sizeof...(Kernels)> costs(const Window& window) {
    return {find_tiling(window, needs_of<Kernels>()).cost...};
  }

  static double cost(const Window& window) {
    const auto all = costs(window);
    return *std::min_element(all.begin(), all.end());
  }

  static bool run_here() { return (runs_here(tile_kernel<Kernels>) && ...); }

  static void run(const Problem& p, const Window& window, Stream stream) {
    const auto all = costs(window);
    const std::array launchers = {launch_tiles<Kernels>...};
    launchers[std::min_element(all.begin(), all.end()) - all.begin()](p, window, stream);
  }
};

// Each is as wide, or has as many teams, as its registers allow.
template <class T, int kDim>
struct BuildsFor {
  template <int kWidth, int kTeams>
  using Shape = TileShape<T, kDim, kWidth, kTeams>;
  template <class Narrow, class Wide>
  using Either = std::conditional_t<kDim == 64, Narrow, Wide>;

  using Forward = Either<
      Builds<TileForward<Shape<64, 4>>, TileForward<Shape<80, 4>>, TileForward<Shape<112, 3>>>,
      Builds<TileForward<Shape<96, 3>>, TileForward<Shape<128, 2>>>>;
  using ByQuery =
      Either<Builds<TileBackwardByQuery<Shape<64, 3>>, TileBackwardByQuery<Shape<112, 2>>>,
             Builds<TileBackwardByQuery<Shape<64, 2>>, TileBackwardByQuery<Shape<96, 2>>>>;
  using ByKey = Either<Builds<TileBackwardByKey<Shape<64, 3>>, TileBackwardByKey<Shape<112, 2>>>,
                       Builds<TileBackwardByKey<Shape<64, 2>>>>;

  static bool run(Pass pass, const Problem& p, const Window& window, Stream stream) {
    const bool has_extras = p.extra.keys > 0;
    if (!Forward::run_here() || !(has_extras || beats_patches(Forward::cost(window), p, window)))
      return false;
    if (pass == Pass::kForward) return Forward::run(p, window, stream), true;
    ByQuery::run(p, window, stream);
    ByKey::run(p, window, stream);
    if (has_extras) ByKey::run(problem_of_extra_keys(p), window_of_extra_keys(p), stream);
    return true;
  }
};

template <class T>
bool run_on_hopper(Pass pass, const Problem& p, const Window& window, Stream stream) {
  if (!can_tile(pass, p, window)) return false;
  const bool narrow = larger(p.dim, p.value_dim) <= 64;
  return (narrow ? BuildsFor<T, 64>::run : BuildsFor<T, 128>::run)(pass, p, window, stream);
}

}  // namespace jaxknn::gpu
