// A warp takes one (token, head) at a time, and there is no barrier.
#include "cuda/device/launch.cuh"
#include "cuda/gather/attention.cuh"
#include "cuda/gather/leaks.h"

namespace jaxknn::gpu {
namespace {

constexpr int kThreads = 256;

template <class T>
using WarpRow = Layout<T, 16, 2, kWarpSize, kWarpSize, 2, true>;

template <class T>
JAXKNN_DEVICE bool is_finite(const Operand& array, int entry, int64_t row, int dim) {
  bool found = true;
  for (int column = threadIdx.x % kWarpSize; column < dim; column += kWarpSize)
    found &= fabs(widen(array.at<const T>(entry)[row * dim + column])) <= FLT_MAX;
  return warp_all(found);
}

// `has_leak(entry, row)` looks at what a tensor-core kernel has stored.
template <template <class> class KernelOf, class T, class G, class HasLeak>
JAXKNN_DEVICE void redo_rows(const Problem& p, const G& geometry, Lanes lanes, HasLeak has_leak) {
  using L = WarpRow<T>;
  constexpr Side kSide = KernelOf<L>::kSide;
  const int heads = kSide == Side::kQueries ? p.heads : p.key_heads;
  const int64_t rows = int64_t{kSide == Side::kQueries ? p.queries : p.keys} * heads;
  lanes.index = threadIdx.x % kWarpSize;
#pragma unroll 1
  for (int64_t at = (blockIdx.x * kThreads + threadIdx.x) / kWarpSize; at < p.batch.size * rows;
       at += gridDim.x * (kThreads / kWarpSize)) {
    const int entry = at / rows, token = at % rows / heads, head = at % heads;
    if (!has_leak(entry, at % rows)) continue;
    const auto row = rows_by<kSide>(geometry, p.batch, entry)(token);
#pragma unroll 1
    for (lanes.dim_split = 0; lanes.dim_split < lanes.dim_splits; ++lanes.dim_split) {
      KernelOf<L>::run(Place<L, false>{p, entry, head, lanes, true}, [&](auto work) {
        work(token, Span<decltype(row)>{row, 0, row.size}, Job<L>{lanes, true, nullptr});
      });
    }
  }
}

template <class T, class G>
__global__ void __launch_bounds__(kThreads)
    leak_kernel(const __grid_constant__ Problem p, const __grid_constant__ G geometry,
                const Lanes lanes, const Pass pass) {
  const bool leads = threadIdx.x % kWarpSize == 0;
  const bool leaks = warp_any(leads && (*p.leak_flag & ~0xffff) == kLeakFlag);
  if (blockIdx.x == 0 && threadIdx.x == 0) p.leak_flag[1] = leaks;
  if (!leaks) return;
  const int warps = gridDim.x * (kThreads / kWarpSize);
  if (leads && atomic_add(p.leak_flag, 1) == kLeakFlag + warps - 1) *p.leak_flag = 0;

  if (pass == Pass::kForward) {
    return redo_rows<Forward, T>(p, geometry, lanes, [&](int entry, int64_t row) {
      return !is_finite<T>(p.output, entry, row, p.value_dim);
    });
  }
  redo_rows<BackwardByQuery, T>(p, geometry, lanes, [&](int entry, int64_t row) {
    return !is_finite<T>(p.d_query, entry, row, p.dim);
  });
  if (!p.d_key) return;
  redo_rows<BackwardByKey, T>(p, geometry, lanes, [&](int entry, int64_t row) {
    return !is_finite<T>(p.d_key, entry, row, p.dim) ||
           !is_finite<T>(p.d_value, entry, row, p.value_dim);
  });
}

}  // namespace

template <class G>
void redo_leaks(Pass pass, const Problem& p, const G& geometry, Stream stream) {
  with_float_type(p.dtype, [&](auto element) {
    using T = decltype(element);
    if constexpr (sizeof(T) <= 4) {
      launch(leak_kernel<T, G>, Grid(this_device().multiprocessors, 1, kThreads), stream, p,
             geometry, WarpRow<T>::lanes(larger(p.dim, p.value_dim)), pass);
    }
  });
}

template void redo_leaks(Pass, const Problem&, const Window&, Stream);
template void redo_leaks(Pass, const Problem&, const Blocks&, Stream);

}  // namespace jaxknn::gpu
