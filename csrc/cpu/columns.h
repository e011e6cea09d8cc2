// The rows of a patch's tokens, transposed.
//
// A *unit* is 8 bytes of a row, so two float32 columns. Its two vectors hold half the tokens each:
//
//   part 0   t0c0 t0c1 t1c0 t1c1 ...        part 1   t8c0 t8c1 t9c0 t9c1 ...
//
// One broadcast of another row's unit then feeds two multiply-adds. With one, loads set the pace.
#pragma once

#include <vector>

#include "cpu/links.h"

namespace jaxknn::cpu {

template <class M>
struct alignas(sizeof(typename M::V)) Unit {
  using Real = typename M::Real;
  using V = typename M::V;
  static constexpr int kColumns = 8 / sizeof(Real), kTokens = M::kWidth / kColumns;  // of a part
  using Bits = Vector<uint64_t, kTokens>;

  V parts[kColumns];

  // From a vector for each column, with a lane for each token.
  static Unit of(const V& first, const V& last) {
    if constexpr (kColumns == 1) {
      return {{first}};
    } else {
      return {{interleave<0>(first, last, Lanes()), interleave<kTokens>(first, last, Lanes())}};
    }
  }
  static Unit of(const V& each) { return of(each, each); }

  // Each token's sum over the columns.
  V total() const {
    if constexpr (kColumns == 1) return parts[0];
    return add_pairs(parts[0], parts[kColumns - 1], Lanes());
  }

  void add(const Unit& a, const Unit& b) {
    JAXKNN_UNROLL_ALL
    for (int i = 0; i < kColumns; ++i) parts[i] += a.parts[i] * b.parts[i];
  }
  // The second factor is one row's unit.
  void add(const Unit& a, const Real* numbers) {
    const V b = (V)(Bits{} + load_bytes<uint64_t>(numbers));
    JAXKNN_UNROLL_ALL
    for (int i = 0; i < kColumns; ++i) parts[i] += a.parts[i] * b;
  }

 private:
  using Lanes = std::make_index_sequence<M::kWidth>;
};

template <class M>
class Columns {
 public:
  using T = typename M::Element;
  using V = typename M::V;
  using U = Unit<M>;
  static constexpr int kLanes = M::kWidth;
  using Tokens = int[kLanes];  // negative if a lane has none

  explicit Columns(int dim) : dim_(dim), units_(ceil_div(dim, U::kColumns)) {}

  U* units() { return units_.data(); }
  const U* units() const { return units_.data(); }

  void read(const Features<T>& array, const Tokens& tokens, int head) {
    const T* rows[kLanes];
    for (int lane = 0; lane < kLanes; ++lane) rows[lane] = array.row(larger(tokens[lane], 0), head);
    walk(
        [&](U* units, int part, int c) {
          typename U::Bits square[U::kTokens];
          JAXKNN_UNROLL_ALL
          for (int i = 0; i < U::kTokens; ++i)
            square[i] = (typename U::Bits)load<kLanes>(rows[part * U::kTokens + i] + c);
          transpose(square);
          JAXKNN_UNROLL_ALL
          for (int i = 0; i < U::kTokens; ++i) units[i].parts[part] = (V)square[i];
        },
        [&](V& numbers, int at, int lane, int c) { numbers[at] = widen(rows[lane][c]); });
  }

  // Writes the rows times `factor`, and clears them.
  void flush(const Features<T>& array, const Tokens& tokens, int head, V factor) {
    T* rows[kLanes];
    for (int lane = 0; lane < kLanes; ++lane)
      rows[lane] = tokens[lane] < 0 ? nullptr : array.row(tokens[lane], head);
    const U factors = U::of(factor);
    walk(
        [&](U* units, int part, int c) {
          typename U::Bits square[U::kTokens];
          JAXKNN_UNROLL_ALL
          for (int i = 0; i < U::kTokens; ++i)
            square[i] = (typename U::Bits)(factors.parts[part] * units[i].parts[part]);
          transpose(square);
          JAXKNN_UNROLL_ALL
          for (int i = 0; i < U::kTokens; ++i) {
            if (T* const row = rows[part * U::kTokens + i]) store<kLanes>(row + c, (V)square[i]);
          }
        },
        [&](V& numbers, int at, int lane, int c) {
          if (rows[lane]) rows[lane][c] = narrow<T>(factor[lane] * numbers[at]);
        });
    clear();
  }

  // Each token's dot product, with the bits that MetRows gives.
  V dots(const Columns& other) const {
    U sums = {};
    for (size_t u = 0; u < units_.size(); ++u) sums.add(units_[u], other.units_[u]);
    return sums.total();
  }

  // Subtracts `factor` times the other, and clears that.
  void take_away(V factor, Columns& other) {
    const U factors = U::of(-factor);
    for (size_t u = 0; u < units_.size(); ++u) units_[u].add(factors, other.units_[u]);
    other.clear();
  }

 private:
  void clear() { std::memset(static_cast<void*>(units()), 0, units_.size() * sizeof(U)); }

  // Covers the columns with squares, of which the last two may overlap, and the rest one by one.
  template <class OnSquare, class OnNumber>
  void walk(OnSquare on_square, OnNumber on_number) {
    const int covered = dim_ < kLanes ? 0 : dim_ - dim_ % U::kColumns;
    for (int next = 0; next < covered; next += kLanes) {
      const int c = smaller(next, covered - kLanes);
      for (int part = 0; part < U::kColumns; ++part) on_square(units() + c / U::kColumns, part, c);
    }
    for (int c = covered; c < dim_; ++c) {
      for (int lane = 0; lane < kLanes; ++lane) {
        on_number(units_[c / U::kColumns].parts[lane / U::kTokens],
                  lane % U::kTokens * U::kColumns + c % U::kColumns, lane, c);
      }
    }
  }

  int dim_;
  std::vector<U> units_;
};

}  // namespace jaxknn::cpu
