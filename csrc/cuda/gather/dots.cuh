// Dot products between a token's own row and the rows that it gathered.
//
// The bits do not depend on which of two rows is the own one, nor on the link's place among those
// in flight, so the backward passes recompute exactly the forward pass's logits.
#pragma once

#include "cuda/gather/packed.cuh"

namespace jaxknn::gpu {

template <class L>
struct OwnRow {
  const Rows<L> rows;
  const int token;
  const Fragment<L> fragment;

  JAXKNN_DEVICE OwnRow(const Rows<L>& rows, int token)
      : rows(rows), token(token), fragment(rows.load(token)) {}
};

// What a dot product sums. A distance has other terms.
struct Product {
  template <class Real>
  JAXKNN_DEVICE static Real add(Real a, Real b, Real sum) {
    return fma(a, b, sum);
  }
};

template <class Term, class L>
JAXKNN_DEVICE typename L::Real lane_dot(const Fragment<L>& a, const Fragment<L>& b) {
  typename L::Real sum = 0;
#pragma unroll
  for (int i = 0; i < L::kSize; ++i) sum = Term::add(a[i], b[i], sum);
  return sum;
}

// This lane's share of a dot product.
template <class Term, class L>
JAXKNN_DEVICE typename L::Real partial_dot(const OwnRow<L>& own, const Rows<L>& rows, int token,
                                           const Fragment<L>& other, const Lanes& lanes) {
  if (is_whole<L>(lanes)) return lane_dot<Term>(own.fragment, other);
  typename L::Real sum = 0;
  for (int dim_split = 0; dim_split < lanes.dim_splits; ++dim_split) {
    const int shift = (dim_split - lanes.dim_split) * lanes.count * L::kSize;
    sum += lane_dot<Term>(own.rows.load(own.token, shift), rows.load(token, shift));
  }
  return sum;
}

template <class L>
JAXKNN_DEVICE typename L::Real dot(const OwnRow<L>& a, const OwnRow<L>& b, const Lanes& lanes) {
  if constexpr (kStaysPacked<L>) {
    Fragment<L> copies[L::kInFlight];
    for (Fragment<L>& copy : copies) copy = b.fragment;
    if (is_whole<L>(lanes)) return packed_dot(a.fragment, copies, lanes);
  }
  auto part = partial_dot<Product>(a, b.rows, b.token, b.fragment, lanes);
#pragma unroll
  for (int mask = L::kInFlight / 2; mask > 0; mask /= 2) part += shuffle_xor(part, mask);
  return sum_over_lanes<L>(part, lanes);
}

// From this lane's share of a sum for each link in flight.
template <class L, class Real>
JAXKNN_DEVICE Real sum_for_own_link(Real (&part)[L::kInFlight], const Lanes& lanes) {
  // Each step halves the products that a lane holds, and doubles the lanes that each one covers.
#pragma unroll
  for (int mask = L::kInFlight / 2; mask > 0; mask /= 2) {
    const bool upper = threadIdx.x & mask;
#pragma unroll
    for (int i = 0; i < mask; ++i) {
      const auto given = upper ? part[i] : part[i + mask];
      part[i] = upper ? part[i + mask] : part[i];
      part[i] += shuffle_xor(given, mask);
    }
  }
  return sum_over_lanes<L>(part[0], lanes);
}

// Each lane gets the product for its own link.
template <class L, class Term = Product>
JAXKNN_DEVICE typename L::Real dot(const OwnRow<L>& own, const Gathered<L>& others,
                                   const Lanes& lanes) {
  if constexpr (kStaysPacked<L> && std::is_same_v<Term, Product>) {
    if (is_whole<L>(lanes)) return packed_dot(own.fragment, others.fragment, lanes);
  }
  typename L::Real part[L::kInFlight];
#pragma unroll
  for (int i = 0; i < L::kInFlight; ++i) {
    part[i] = partial_dot<Term>(own, others.rows, others.token[i], others.fragment[i], lanes);
  }
  return sum_for_own_link<L>(part, lanes);
}

}  // namespace jaxknn::gpu
