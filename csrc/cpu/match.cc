#include "cpu/match.h"

#include "cpu/backend.h"
#include "cpu/gather.h"
#include "cpu/targets.h"

namespace jaxknn::cpu {

void Backend::match(const MatchTask& task) const {
  const Problem& p = task.problem;
  if (p.batch.size == 0) return;
  with_target([&](auto target) {
    with_float_type(p.dtype, [&](auto element) {
      using Target = decltype(target);
      using M = RowMath<decltype(element), Target::kVectorBytes>;
      const MatchIn<typename M::Real> match = {task.match};
      if (task.pass == Pass::kForward)
        return run_kernel<Target, MatchForward<M>>(p, match, workers);
      run_kernel<Target, MatchBackwardByQuery<M>>(p, match, workers);
      transpose(match.sorting(p));
      workers.run(p.batch.size, [&](int64_t index) {
        const int entry = static_cast<int>(index);
        const int* cells = task.match.cells.at<const int>(entry);
        const int* order = task.match.cell_order.at<const int>(entry);
        for (int i = 0; i < p.queries; ++i)
          task.match.sorted_cells.at<int>(entry)[i] = cells[order[i]];
      });
      run_kernel<Target, MatchBackwardByKey<M>>(p, match, workers);
    });
  });
}

}  // namespace jaxknn::cpu
