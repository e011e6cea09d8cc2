// What the further columns of common/feature_columns.h add to one block of links of a query.
#pragma once

#include "cpu/links.h"
#include "cpu/rows.h"

namespace jaxknn::cpu {

// Those of the key or the value, for one (query, head).
template <class T>
class QueryColumns {
  using F = RowMath<float, 16>;  // there are few

 public:
  QueryColumns(const Problem& p, const FeatureColumns& side, int entry, int query, int head)
      : p_(p),
        side_(side),
        entry_(entry),
        query_(query),
        head_(head),
        first_((int64_t{head} * p.queries + query) * side.count) {}

  // Adds the products of the links' features with a row of `array`.
  template <class M>
  void add_dots(const Operand& array, const Links<M>& links, float* found) const {
    if (side_.count == 0) return;
    float own[FeatureColumns::kMost], dots[kBlock];
    const float* rows[kBlock];
    for (int c = 0; c < side_.count; ++c) own[c] = widen(row(array)[c]);
    point(links, rows);
    F::dots(own, rows, links.count, side_.count, dots);
    for (int i = 0; i < links.count; ++i) found[i] += dots[i];
  }

  // As in RowMath.
  template <class M>
  void accumulate(float* sums, float decay, const float* weights, const Links<M>& links) const {
    if (side_.count == 0) return;
    const float* rows[kBlock];
    point(links, rows);
    F::accumulate(sums, decay, weights, rows, links.count, side_.count);
  }
  // Stores the sums that follow a row's own `dim`, and adds their product with the kernel to those.
  template <int kBytes>
  void flush(const Operand& array, float factor, float* sums, int dim) const {
    if (side_.count == 0) return;
    const ColumnOf<T>* const kernel = side_.kernel.at<const ColumnOf<T>>(p_.batch, entry_);
    const ColumnOf<T>* rows[FeatureColumns::kMost];
    for (int c = 0; c < side_.count; ++c) rows[c] = kernel + (int64_t{c} * p_.heads + head_) * dim;
    RowMath<ColumnOf<T>, kBytes>::accumulate(sums, 1, sums + dim, rows, side_.count, dim);
    RowMath<ColumnOf<T>, 16>::flush(row(array), factor, sums + dim, side_.count);
  }

 private:
  ColumnOf<T>* row(const Operand& array) const {
    return array.at<ColumnOf<T>>(p_.batch, entry_) + first_;
  }

  template <class M>
  void point(const Links<M>& links, const float** rows) const {
    const float* const all = side_.features.at<const float>(p_.batch, entry_);
    for (int i = 0; i < ceil_div(links.count, F::kWidth) * F::kWidth; ++i) {
      const int slot = links.slot[smaller(i, links.count - 1)];
      rows[i] = all + (int64_t{query_} * p_.pair_stride + slot) * side_.count;
    }
  }

  const Problem& p_;
  const FeatureColumns& side_;
  const int entry_, query_, head_;
  const int64_t first_;
};

}  // namespace jaxknn::cpu
