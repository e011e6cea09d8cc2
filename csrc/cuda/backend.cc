#include "cuda/backend.h"

#include "cuda/built.h"
#include "cuda/gather/gather.h"
#include "cuda/hopper/hopper.h"
#include "cuda/match/match.h"
#include "cuda/patch/patch.h"
#include "cuda/search/launch.h"

namespace jaxknn::gpu {
namespace {

template <class T>
void attend_as(Pass pass, const Problem& problem, const Geometry& geometry, Stream stream) {
  const Window* window = std::get_if<Window>(&geometry);
  if constexpr (is_built<T>("hopper")) {
    if (window && run_on_hopper<T>(pass, problem, *window, stream)) return;
  }
  if (problem.extra.keys > 0)
    throw std::invalid_argument("extra keys were compiled for an sm_90 card");
  if (sizeof(T) <= 4 && window && suits_patches(pass, problem, *window)) {
    if constexpr (is_built<T>("patch")) return run_patches<T>(pass, problem, *window, stream);
    throw left_out<T>("patch");
  }
  if constexpr (is_built<T>("gather")) return run_gather<T>(pass, problem, geometry, stream);
  throw left_out<T>("gather");
}

}  // namespace

void Backend::attend(const AttentionTask& task) const {
  const Problem& problem = task.problem;
  if (problem.batch.size == 0) return;
  if (const Edges* edges = std::get_if<Edges>(&task.geometry)) {
    // These read the caller's own list and no sorted order, so they need no seal.
    if (task.pass == Pass::kScores && run_short_scores(problem, *edges, stream_)) return;
    clear_empty_edges(task.pass, problem, *edges, stream_);
  }
  with_float_type(problem.dtype, [&](auto element) {
    attend_as<decltype(element)>(task.pass, problem, task.geometry, stream_);
  });
  check_seal(task.seal, stream_);
}

void Backend::match(const MatchTask& task) const {
  if (task.problem.batch.size == 0) return;
  with_float_type(task.problem.dtype, [&](auto element) {
    using T = decltype(element);
    if constexpr (is_built<T>("match")) return run_match<T>(task, stream_);
    throw left_out<T>("match");
  });
}

void Backend::search(const Search& search) const {
  if constexpr (is_built("search")) return launch_search(search, stream_);
  throw left_out("search");
}

}  // namespace jaxknn::gpu
