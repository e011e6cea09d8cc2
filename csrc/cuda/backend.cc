#include "cuda/backend.h"

#include "cuda/gather/gather.h"
#include "cuda/hopper/hopper.h"
#include "cuda/match/match.h"
#include "cuda/patch/patch.h"

namespace jaxknn::gpu {

void Backend::attend(Pass pass, const Problem& problem, const Geometry& geometry) const {
  if (problem.batch.size == 0) return;
  if (const Edges* edges = std::get_if<Edges>(&geometry)) {
    if (pass == Pass::kScores && run_short_scores(problem, *edges, stream_)) return;
    clear_empty_edges(pass, problem, *edges, stream_);
  }
  const Window* window = std::get_if<Window>(&geometry);
  with_float_type(problem.dtype, [&](auto element) {
    using T = decltype(element);
    if constexpr (sizeof(T) == 2) {
      if (window && run_on_hopper<T>(pass, problem, *window, stream_)) return;
    }
    if (problem.extra.keys > 0)
      throw std::invalid_argument("extra keys were compiled for an sm_90 card");
    if constexpr (sizeof(T) <= 4) {
      if (window && suits_patches(pass, problem, *window)) {
        return run_patches<T>(pass, problem, *window, stream_);
      }
    }
    run_gather<T>(pass, problem, geometry, stream_);
  });
}

void Backend::match(const MatchTask& task) const {
  if (task.problem.batch.size == 0) return;
  with_float_type(task.problem.dtype,
                  [&](auto element) { run_match<decltype(element)>(task, stream_); });
}

}  // namespace jaxknn::gpu
