#include "cpu/match.h"

#include "cpu/backend.h"
#include "cpu/gather.h"
#include "cpu/targets.h"

namespace jaxknn::cpu {

Choice Backend::match(const MatchTask& task) const {
  constexpr int kPerTask = 1 << 14;
  const Problem& p = task.problem;
  if (p.batch.size == 0) return {Family::kMatch};
  with_target([&](auto target) {
    with_float_type(p.dtype, [&](auto element) {
      using Target = decltype(target);
      using M = RowMath<decltype(element), Target::kVectorBytes>;
      const MatchIn<typename M::Real> match = {task.match};
      if (task.pass == Pass::kForward)
        return run_kernel<Target, MatchForward<M>>(p, match, workers);
      run_kernel<Target, MatchBackwardByQuery<M>>(p, match, workers);
      if (!p.d_key) return;
      transpose(match.sorting(p));
      const int parts = larger(p.queries, p.keys) / kPerTask + 1;
      workers.run(int64_t{p.batch.size} * parts, [&](int64_t part) {
        for (int i = 0; i < kPerTask; ++i) {
          const int64_t at = part % parts * kPerTask + i;
          if (at > larger(p.queries, p.keys)) break;
          task.match.complete(p, static_cast<int>(part / parts), at);
        }
      });
      run_kernel<Target, MatchBackwardByKey<M>>(p, match, workers);
    });
  });
  return {Family::kMatch};
}

}  // namespace jaxknn::cpu
