// The CUDA kernels' entry points. They only enqueue work on the stream.
#pragma once

#include <optional>

#include "common/arena.h"
#include "common/bias_parts.h"
#include "cuda/device/stream.h"
#include "geometry/geometry.h"
#include "geometry/match.h"
#include "search/search.h"

namespace jaxknn::gpu {

class Backend {
 public:
  static constexpr bool kIsGpu = true;

  explicit Backend(Stream stream) : stream_(stream) {}

  Choice attend(const AttentionTask& task) const;
  Choice match(const MatchTask& task) const;
  Choice transpose(const Transposition& transposition) const;
  Choice search(const Search& search, const Arena& arena) const;

 private:
  Stream stream_;
};

// The families. Each is defined in its passes.cuh, which is compiled once for each element type.
template <class T>
void run_gather(Family family, const AttentionTask& task, Stream stream);
template <class T>
void run_match(const MatchTask& task, Stream stream);
template <class T>
void run_patches(Pass pass, const Problem& problem, const Window& window, Stream stream);
template <class T>
void run_lists(const AttentionTask& task, Stream stream);
void run_gemms(const AttentionTask& task, Stream stream);
template <class T>
struct Sm90 {
  // That of the forward pass's best Tiling, or 0 for a list; none if this device cannot run the
  // kernels.
  static std::optional<double> cost(const AttentionTask& task);
  static void run(const AttentionTask& task, Stream stream);
};
Choice launch_search(const Search& search, const Arena& arena, Stream stream);

void run_short_scores(const Problem& problem, const Edges& edges, Stream stream);
void clear_empty_edges(Pass pass, const Problem& problem, const Edges& edges, Stream stream);
void add_projection(Pass pass, const Problem& problem, Stream stream);
void write_feature_gradients(const Problem& problem, const Geometry& geometry, Stream stream);
void check_seal(const Seal& seal, Stream stream);
// From `cells`, fills the rest of a match's workspace.
void sort_cells(const Problem& problem, const Match& match, Stream stream);
// Adds the parts up into the problem's d_position_bias.
void sum_bias_parts(const Problem& p, const BiasParts& parts, Stream stream);

// Versions of CUDA, as 1000 * major + 10 * minor. The driver's is the newest that it runs, or 0.
int toolkit_version();
int driver_version();

}  // namespace jaxknn::gpu
