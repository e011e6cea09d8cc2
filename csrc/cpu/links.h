// Walks one (token, head)'s row of links in blocks, without its empty slots.
#pragma once

#include "cpu/simd.h"
#include "geometry/geometry.h"

namespace jaxknn::cpu {

inline constexpr int kBlock = 64;  // a multiple of every vector's width

// One batch entry of an array of [tokens, heads, dim].
template <class T>
struct Features {
  Features(const Problem& p, const Operand& array, int entry, Side side, int dim)
      : data(array.at<T>(p.batch, entry)),
        stride(int64_t{side == Side::kQueries ? p.heads : p.key_heads} * dim),
        dim(dim) {}

  T* row(int token, int head) const { return data + token * stride + head * dim; }

  T* data;
  int64_t stride;
  int dim;
};

// The features that a kernel may read, in one batch entry.
template <class T>
struct AllFeatures {
  AllFeatures(const Problem& p, int entry)
      : query(p, p.query, entry, Side::kQueries, p.dim),
        key(p, p.key, entry, Side::kKeys, p.dim),
        value(p, p.value, entry, Side::kKeys, p.value_dim),
        output(p, p.output, entry, Side::kQueries, p.value_dim),
        d_output(p, p.d_output, entry, Side::kQueries, p.value_dim) {}

  const Features<T> query, key, value, output, d_output;
};

// One batch entry's per-pair numbers.
template <class T>
class Pairs {
 public:
  using Real = RealOf<T>;

  Pairs(const Problem& p, const PairOperand& operand, int entry)
      : operand_(operand), data_(operand.at<char>(p.batch, entry)) {}

  explicit operator bool() const { return static_cast<bool>(operand_); }

  Real load(int query, int slot, int head) const {
    const int64_t at = operand_.offset(query, slot, head);
    return operand_.narrow ? widen(reinterpret_cast<const T*>(data_)[at])
                           : reinterpret_cast<const Real*>(data_)[at];
  }

  void store(int query, int slot, int head, Real value) const {
    const int64_t at = operand_.offset(query, slot, head);
    if (operand_.narrow) {
      reinterpret_cast<T*>(data_)[at] = narrow<T>(value);
    } else {
      reinterpret_cast<Real*>(data_)[at] = value;
    }
  }

  template <class Row>
  void clear(int query, const Row& row, int head) const {
    for (int position = 0; position < row.size; ++position) {
      if (const int slot = link_at(row, position).slot; slot >= 0) store(query, slot, head, 0);
    }
  }

 private:
  PairOperand operand_;
  char* data_;
};

template <class M>
struct Links {
  using T = typename M::Element;

  int count;
  int token[kBlock];
  int slot[kBlock];
  typename M::Real number[kBlock];  // the pair's bias or weight; 0 if there is none

  // The linked rows, padded to whole vectors with repeats of the first.
  void point(const Features<T>& array, int head, const T** rows) const {
    const T* first = array.row(0, head);
    const int padded = ceil_div(count, M::kWidth) * M::kWidth;
    for (int i = 0; i < padded; ++i) rows[i] = first + token[i] * array.stride;
  }
};

// Calls `body(count, column)` on a row's columns, with a constant `count` of them at a time.
template <class M, class Body>
void for_each_columns(int dim, Body body) {
  int column = 0;
  for (; column + M::kWidth <= dim; column += M::kWidth) body(Constant<M::kWidth>(), column);
  for (; column < dim; ++column) body(Constant<1>(), column);
}

// Calls `body` on each non-empty block. A link whose entry in `numbers` is `empty` is left out.
template <class M, Side kSide, class Row, class Body>
void for_each_links(const Row& row, int own_token, int head,
                    const Pairs<typename M::Element>& numbers, typename M::Real empty, Body body) {
  Links<M> links;
  for (int position = 0; position < row.size;) {
    int count = 0;
    const int end = position + smaller(row.size - position, kBlock);
    for (; position < end; ++position) {
      const Link link = link_at(row, position);
      if (link.token < 0) continue;
      links.token[count] = link.token;
      links.slot[count] = link.slot;
      links.number[count] = 0;
      if (numbers) {
        const int query = kSide == Side::kQueries ? own_token : link.token;
        links.number[count] = numbers.load(query, link.slot, head);
        if (links.number[count] == empty) continue;
      }
      ++count;
    }
    if (count == 0) continue;
    links.count = count;
    for (; count % M::kWidth != 0; ++count) {
      links.token[count] = links.token[0], links.slot[count] = 0;
      links.number[count] = links.number[0];
    }
    body(links);
  }
}

}  // namespace jaxknn::cpu
