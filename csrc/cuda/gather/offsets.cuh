// The gradient of a position bias where no patch kernel applies: a block sums one entry of the
// bias over some of the queries.
//
// d_bias[offset] = sum of ds over the pairs at that offset. Each group of lanes sums its own
// queries, and after one block barrier thread 0 adds the groups in order.
#pragma once

#include "cuda/device/launch.cuh"
#include "cuda/gather/attention.cuh"

namespace jaxknn::gpu {

inline constexpr int kOffsetThreads = 128;

// The link at an entry of a query's position bias.
JAXKNN_DEVICE Link link_at_offset(const Window::Row<Side::kQueries>& row, int offset) {
  int place[kAxes];
#pragma unroll
  for (int a = kAxes - 1; a >= 0; --a) {
    const WindowAxis& axis = row.window->axes[a];
    place[a] = row.own[a] + offset % axis.offsets() - (axis.size - 1);
    offset /= axis.offsets();
    if (!in_range(place[a] - row.reach[a].begin, row.reach[a].size())) return {-1, -1};
  }
  return row.link_to(place, row.number_at(place));
}

template <class L>
__global__ void __launch_bounds__(kOffsetThreads)
    offset_kernel(const __grid_constant__ Problem p, const __grid_constant__ Window window,
                  const BiasParts parts, const Lanes shape) {
  using Real = typename L::Real;
  const int offset = blockIdx.x % parts.offsets, strip = blockIdx.x / parts.offsets;
  const int head = strip % p.heads, entry = strip / p.heads, part = blockIdx.y;
  const Lanes lanes = {shape.count, static_cast<int>(threadIdx.x) % shape.count, shape.dim_splits,
                       0, false};
  const Place<L, false> at = {p, entry, head, lanes};
  const auto queries = at.rows(p.query, p.dim, head);
  const auto d_outputs = at.rows(p.d_output, p.value_dim, head);
  const auto keys = at.rows(p.key, p.dim, p.group.quotient(head));
  const auto values = at.rows(p.value, p.value_dim, p.group.quotient(head));
  const auto row_of = window.keys_of(p.batch, entry);

  const int units = kOffsetThreads / lanes.count;
  Real sum = 0;
  for (int64_t first = part * units; first < p.queries; first += parts.count * units) {
    const int64_t wanted = first + threadIdx.x / lanes.count;
    const int query = static_cast<int>(smaller<int64_t>(wanted, p.queries - 1));
    Link link = wanted == query ? link_at_offset(row_of(query), offset) : Link{-1, -1};
    const auto biases = at.bias(p.bias, head).of(query);
    const Real bias = biases.number(biases.fetch(link), link, kMinusInfinity<Real>);
    if (!warp_any(link.token >= 0)) continue;
    const Real score = dot<L>({queries, query}, OwnRow<L>(keys, link.token), lanes);
    const Real d_weight = at.dropout(at.seeds(head)(query), link) *
                          dot<L>({d_outputs, query}, OwnRow<L>(values, link.token), lanes);
    const auto terms = at.template column<RowTerms<Real>>(p.row_terms, head)[query];
    const Real lse_lo = at.column(p.lse_lo, head)[query];
    sum += PairGradient<Real>(at.hooks(), link, score, bias, d_weight, terms, lse_lo).d_logit;
  }

  Real* const sums = shared_memory<Real>();
  sums[threadIdx.x] = sum;
  sync_block();
  if (threadIdx.x != 0) return;
  for (int unit = 1; unit < units; ++unit) sum += sums[unit * lanes.count];
  parts.at<Real>(entry, head, part)[offset] = sum;
}

template <class L>
void launch_offsets(const Problem& p, const Window& window, Stream stream) {
  const BiasParts parts(p, window.offsets, smaller(p.queries / 1024 + 1, 1024));
  const Grid grid(int64_t{p.batch.size} * p.heads * parts.offsets, parts.count, kOffsetThreads,
                  kOffsetThreads * sizeof(typename L::Real));
  launch(offset_kernel<L>, grid, stream, p, window, parts, L::lanes(larger(p.dim, p.value_dim)));
  sum_bias_parts(p, parts, stream);
}

}  // namespace jaxknn::gpu
