// Chooses among the builds of each kernel, and launches those of a pass.
#pragma once

#include <algorithm>
#include <array>
#include <tuple>

#include "cuda/window_sm90/by_key.cuh"
#include "cuda/window_sm90/by_query.cuh"
#include "cuda/window_sm90/forward.cuh"
#include "cuda/window_sm90/kernel.cuh"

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

  static bool run_here() {
    return runs_here(tile_kernel<std::tuple_element_t<0, std::tuple<Kernels...>>>);
  }

  static void run(const Problem& p, const Window& window, Stream stream) {
    const auto all = costs(window);
    const std::array launchers = {launch_tiles<Kernels>...};
    launchers[std::min_element(all.begin(), all.end()) - all.begin()](p, window, stream, {});
  }
};

// Launches one kernel after another.
template <class... Kernels>
struct EachOf {
  static void run(const Problem& p, const Window& window, Stream stream) {
    (launch_tiles<Kernels>(p, window, stream, {}), ...);
  }
};

template <class T, int kDim, class List, Extras kExtras>
struct Kernels {
  template <int kWidth, int kConsumers>
  using F = TileForward<TileShape<T, kDim, kWidth, kConsumers, List, kExtras>>;
  template <int kWidth, int kConsumers>
  using Q = TileBackwardByQuery<TileShape<T, kDim, kWidth, kConsumers, List, kExtras>>;
  template <int kWidth, int kConsumers, Gradients kGradients = Gradients::kBoth>
  using K = TileBackwardByKey<TileShape<T, kDim, kWidth, kConsumers, List, kExtras>, kGradients>;
};

// Each is as wide, or has as many consumers, as its registers and shared memory allow.
template <class T, int kDim>
struct BuildsFor {
  template <Extras kExtras>
  using With = Kernels<T, kDim, NoList, kExtras>;
  using Bare = With<Extras::kNone>;
  template <int kWidth, int kConsumers>
  using F = typename Bare::template F<kWidth, kConsumers>;
  template <int kWidth, int kConsumers>
  using Q = typename Bare::template Q<kWidth, kConsumers>;
  template <int kWidth, int kConsumers, Gradients kGradients = Gradients::kBoth>
  using K = typename Bare::template K<kWidth, kConsumers, kGradients>;
  // For a dim of 64, 128, 192 and 256.
  template <class... Choices>
  using ByDim = std::tuple_element_t<kDim / 64 - 1, std::tuple<Choices...>>;

  using Forward = ByDim<Builds<F<64, 4>, F<80, 4>, F<112, 3>>,  //
                        Builds<F<96, 3>, F<128, 2>>,            //
                        Builds<F<64, 2>>,                       //
                        Builds<F<64, 2>>>;
  using ByQuery = ByDim<Builds<Q<64, 3>, Q<112, 2>>,  //
                        Builds<Q<64, 2>>,             //
                        Builds<Q<64, 2>>,             //
                        Builds<Q<32, 2>>>;
  using ByKey = ByDim<Builds<K<64, 3>, K<112, 2>>,  //
                      Builds<K<64, 2>>,             //
                      EachOf<K<64, 2, Gradients::kKeys>, K<64, 2, Gradients::kValues>>,
                      EachOf<K<32, 2, Gradients::kKeys>, K<64, 2, Gradients::kValues>>>;

  static constexpr bool kIsNarrow = kDim <= kSm90MaxDimForTwoSums;
  template <Extras kExtras, int kWidth = kDim == 64 ? 64 : 96>
  using ExtraF = typename With<kExtras>::template F<kWidth, kDim == 64 ? 4 : 3>;
  template <Extras kExtras>
  using ForwardWith =
      std::conditional_t<kDim == 64 && kExtras == Extras::kBias,
                         Builds<ExtraF<kExtras>, ExtraF<kExtras, 80>>, Builds<ExtraF<kExtras>>>;

  static bool has_extras(const Problem& p) { return p.bias || p.mods.score.applies; }

  static double cost(const Problem& p, const Window& window) {
    if constexpr (kIsNarrow) {
      if (p.bias) return ForwardWith<Extras::kBias>::cost(window);
      if (has_extras(p)) return ForwardWith<Extras::kCap>::cost(window);
    }
    return Forward::cost(window);
  }

  static void run(Pass pass, const Problem& p, const Window& window, Stream stream) {
    if constexpr (kIsNarrow) {
      if (p.d_position_bias)
        return run_with<Extras::kBias, Extras::kBiasSums>(pass, p, window, stream);
      if (p.bias) return run_with<Extras::kBias>(pass, p, window, stream);
      if (has_extras(p)) return run_with<Extras::kCap>(pass, p, window, stream);
    }
    if (pass == Pass::kForward) return Forward::run(p, window, stream);
    if constexpr (!kIsNarrow) {
      Problem mean_keys = p;
      mean_keys.value = p.key, mean_keys.value_dim = p.dim, mean_keys.output = p.d_query;
      mean_keys.logsumexp = p.own_logsumexp, mean_keys.lse_lo = {};
      Forward::run(mean_keys, window, stream);
    }
    ByQuery::run(p, window, stream);
    if (p.d_key) ByKey::run(p, window, stream);
  }

  template <Extras kExtras, class List>
  static void run_listed(Pass pass, const Problem& p, const List& list, Stream stream) {
    using Listed = Kernels<T, kDim, List, kExtras>;
    if constexpr (kIsNarrow) {
      const Window window = whole_window(p);
      if (pass == Pass::kForward)
        return launch_tiles<typename Listed::template F<128, 2>>(p, window, stream, list);
      launch_tiles<typename Listed::template Q<64, 2>>(p, window, stream, list);
      if (p.d_key) launch_tiles<typename Listed::template K<64, 2>>(p, window, stream, list);
    }
  }

 private:
  template <Extras kExtras, Extras kByQuery = kExtras>
  static void run_with(Pass pass, const Problem& p, const Window& window, Stream stream) {
    constexpr int kWidth = kByQuery == Extras::kBiasSums ? 4096 / kDim : 64;
    if (pass == Pass::kForward) return ForwardWith<kExtras>::run(p, window, stream);
    launch_tiles<typename With<kByQuery>::template Q<kWidth, 2>>(p, window, stream, {});
    if (p.d_key) launch_tiles<typename With<kExtras>::template K<64, 2>>(p, window, stream, {});
  }
};

// Calls `body` with a value of the builds for a problem's width.
template <class T, class Body>
auto with_builds(const Problem& p, Body body) {
  const int dim = larger(p.dim, p.value_dim);
  if (dim <= 64) return body(BuildsFor<T, 64>());
  if (dim <= 128) return body(BuildsFor<T, 128>());
  return dim <= 192 ? body(BuildsFor<T, 192>()) : body(BuildsFor<T, 256>());
}

template <class T>
std::optional<double> Sm90<T>::cost(const AttentionTask& task) {
  const Window* const window = std::get_if<Window>(&task.geometry);
  return with_builds<T>(task.problem, [&](auto builds) -> std::optional<double> {
    if (!decltype(builds)::Forward::run_here()) return std::nullopt;
    return window ? builds.cost(task.problem, *window) : 0;
  });
}

template <class T>
void Sm90<T>::run(const AttentionTask& task, Stream stream) {
  const Pass pass = task.pass;
  const Problem& p = task.problem;
  with_builds<T>(p, [&](auto builds) {
    if (const Window* window = std::get_if<Window>(&task.geometry))
      return builds.run(pass, p, *window, stream);
    if (task.unions.words)
      return builds.template run_listed<Extras::kNone>(pass, p, task.unions, stream);
    const Blocks& blocks = std::get<Blocks>(task.geometry);
    if (builds.has_extras(p))
      return builds.template run_listed<Extras::kCap>(pass, p, blocks, stream);
    builds.template run_listed<Extras::kNone>(pass, p, blocks, stream);
  });
}

template struct Sm90<JAXKNN_ELEMENT>;

}  // namespace jaxknn::gpu
