// Walks a token's row of links. Adjacent lanes take one link each, and gather all of theirs.
#pragma once

#include "common/problem.h"
#include "cuda/gather/layout.cuh"
#include "geometry/link.h"

namespace jaxknn::gpu {

// Which of the links in flight is this lane's.
template <class L>
JAXKNN_DEVICE int own_link() {
  return threadIdx.x % L::kInFlight;
}

// Combines the numbers of the links in flight. Each of their lanes gets the same result.
template <class L, class Real, class Combine>
JAXKNN_DEVICE Real over_links(Real value, Combine combine) {
#pragma unroll
  for (int mask = 1; mask < L::kInFlight; mask *= 2)
    value = combine(value, shuffle_xor(value, mask));
  return value;
}

template <class L, class Real>
JAXKNN_DEVICE Real max_over_links(Real value) {
  return over_links<L>(value, [](Real a, Real b) { return fmax(a, b); });
}

template <class L, class Real>
JAXKNN_DEVICE Real sum_over_links(Real value) {
  return over_links<L>(value, [](Real a, Real b) { return a + b; });
}

template <class L, class Real>
JAXKNN_DEVICE LogitSums<Real> sum_over_links(const LogitSums<Real>& own) {
  return {sum_over_links<L>(own.excess), sum_over_links<L>(own.by_score),
          sum_over_links<L>(own.mean_score)};
}

// Completes a sum over a row's lanes that already covers kCovered adjacent ones.
template <class L, int kCovered = L::kInFlight, class Real>
JAXKNN_DEVICE Real sum_over_lanes(Real value, const Lanes& lanes) {
#pragma unroll
  for (int mask = kCovered; mask < L::kMaxLanes; mask *= 2) {
    const bool is_past = mask >= L::kMinLanes && mask >= lanes.count;
    // A step with several sums overlaps them only if it has no branch.
    if (is_past && L::kTerms == TermKind::kNone) break;
    const Real other = shuffle_xor(value, mask);
    if (!is_past) value += other;
  }
  return value;
}

// The links [begin, begin + size) of a row.
template <class Row>
struct Span {
  Row row;
  int begin, size;

  // Calls `body(link, read(link))` with this lane's links until the warp's longest span has ended.
  // Past the end of its own, a lane gets links whose slot is negative too. `read` runs a step
  // early, and should only start loads.
  template <class L, class Read, class Body>
  JAXKNN_DEVICE void for_each(Read read, Body body) const {
    int position = own_link<L>();
    decltype(row.fetch(0)) stored = {}, later = {};
    if (position < size) stored = row.fetch(begin + position);
    if (position + L::kInFlight < size) later = row.fetch(begin + position + L::kInFlight);
    const auto decode = [&] {
      return position < size ? row.link(stored, begin + position) : Link{-1, -1};
    };
    Link next = decode();
    auto next_numbers = read(next);
#pragma unroll 1
    for (int left = warp_max(size); left > 0; left -= L::kInFlight) {
      const Link link = next;
      const auto numbers = next_numbers;
      position += L::kInFlight, stored = later;
      next = decode(), next_numbers = read(next);
      if (position + L::kInFlight < size) later = row.fetch(begin + position + L::kInFlight);
      body(link, numbers);
    }
  }

  template <class L, class Body>
  JAXKNN_DEVICE void for_each(Body body) const {
    for_each<L>([](const Link&) { return 0; }, [&](const Link& link, int) { body(link); });
  }
};

// The rows of the links in flight, in registers. That of an empty slot is zeros.
template <class L>
struct Gathered {
  Rows<L> rows;
  int token[L::kInFlight];
  Fragment<L> fragment[L::kInFlight];

  JAXKNN_DEVICE explicit Gathered(const Rows<L>& rows) : rows(rows) {}

  // Each lane brings the weight of its own link.
  JAXKNN_DEVICE void add_to(Sum<L>& sum, typename L::Real weight) const {
#pragma unroll
    for (int i = 0; i < L::kInFlight; ++i) {
      sum.add(shuffle_within<L::kInFlight>(weight, i), fragment[i]);
    }
  }
};

// What a load must be kept from: columns past a row's end, or also empty slots. With kNothing,
// a layout that has kGuardsLastChunk still guards that chunk.
enum class Guard { kNothing, kColumns, kAll };

// Loads the rows of the links in flight from one or more arrays.
template <class L, Guard kGuard, class TokenOf, class... Arrays>
JAXKNN_DEVICE void load_rows(TokenOf token_of, Arrays&... arrays) {
#pragma unroll
  for (int i = 0; i < L::kInFlight; ++i) {
    const int token = token_of(i);
    const auto fill = [&](Gathered<L>& into) {
      into.token[i] = token;
      into.fragment[i] = kGuard == Guard::kNothing
                             ? into.rows.load_filled(token)
                             : into.rows.template load<kGuard == Guard::kAll>(token);
    };
    (fill(arrays), ...);
  }
}

// The same, where each lane brings its own token.
template <class L, class... Arrays>
JAXKNN_DEVICE void gather(int own_token, const Lanes& lanes, Arrays&... arrays) {
  const auto token_of = [&](int i) { return shuffle_within<L::kInFlight>(own_token, i); };
  // Guarding the loads takes a sixth of the forward pass's instructions.
  if (L::kPacked && warp_all(own_token > (lanes.fill_rows ? -1 : INT32_MAX)))
    return load_rows<L, Guard::kNothing>(token_of, arrays...);
  load_rows<L, Guard::kAll>(token_of, arrays...);
}

}  // namespace jaxknn::gpu
