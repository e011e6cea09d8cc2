// A patch of a window's tokens, one in each lane of a vector, and the tokens that it meets.
//
// With the patch's rows transposed, each number of a met row is loaded once for all its lanes.
#pragma once

#include <vector>

#include "cpu/links.h"

namespace jaxknn::cpu {

// How a grid is cut into patches.
struct Patching {
  int extent[kAxes];
  int boxes[kAxes];  // along each axis, with those of every dilation group

  Patching(const Window& window, Side side, int lanes) {
    double lowest = INFINITY;
    for (int first = 1; first <= lanes; first *= 2) {
      for (int second = 1; first * second <= lanes; second *= 2) {
        const int tried[kAxes] = {first, second, lanes / first / second};
        int runs[kAxes];
        double patches = 1, met = 1;
        for (int a = 0; a < kAxes; ++a) {
          const WindowAxis& axis = window.axes[a];
          const int count = axis.count(0), places = axis.count_on(side, count);
          const int middle = places / 2 / tried[a] * tried[a];
          runs[a] = ceil_div(places, tried[a]);
          patches *= runs[a];
          met *=
              axis.reach(side, Interval{middle, smaller(middle + tried[a], places)}, count).size();
        }
        if (patches * (met + 16) >= lowest) continue;
        lowest = patches * (met + 16);
        for (int a = 0; a < kAxes; ++a) {
          extent[a] = tried[a], boxes[a] = runs[a] * window.axes[a].dilation.value();
        }
      }
    }
  }

  int count() const { return boxes[0] * boxes[1] * boxes[2]; }
};

// Some of the tokens that a patch meets.
template <class M>
struct Met {
  using V = typename M::V;

  int count;
  int token[kBlock];
  int place[kBlock][kAxes];
  V bias[kBlock];                     // -inf for the lanes that do not meet the token
  decltype(V{} < V{}) entry[kBlock];  // in the position bias, if there is one; 0 for those lanes
};

template <class M, Side kSide>
class Patch {
 public:
  using T = typename M::Element;
  using Real = typename M::Real;
  using V = typename M::V;
  using Ints = decltype(V{} < V{});
  static constexpr int kLanes = M::kWidth, kSign = kSide == Side::kQueries ? 1 : -1;

  int token[kLanes];  // negative past the grid's end

  Patch(const Window& window, const Patching& patching, int box) : window_(window) {
    for (int lane = 0; lane < kLanes; ++lane) token[lane] = 0;
    for (int a = kAxes - 1, inner = 1, step = 1; a >= 0; --a) {
      const WindowAxis& axis = window.axes[a];
      int run = box % patching.boxes[a];
      box /= patching.boxes[a];
      in_.group[a] = axis.dilation.divide(run);
      in_.count[a] = axis.count(in_.group[a]);
      const int begin = run * patching.extent[a];
      const int end = smaller(begin + patching.extent[a], axis.count_on(kSide, in_.count[a]));
      reach_[a] =
          begin < end ? axis.reach(kSide, Interval{begin, end}, in_.count[a]) : Interval{0, 0};
      steps_[a] = kSign * step;
      for (int lane = 0; lane < kLanes; ++lane) {
        const int own = place_[lane][a] = begin + lane / inner % patching.extent[a];
        const Interval met = own < end ? axis.reach(kSide, own, in_.count[a]) : Interval{0, 0};
        begins_[a][lane] = met.begin, ends_[a][lane] = met.end;
        offset_[lane] += (axis.size - 1 - kSign * (own - reach_[a].begin)) * step;
        if (own >= end) token[lane] = -1;
      }
      inner *= patching.extent[a], step *= axis.offsets();
    }
    for (int lane = 0; lane < kLanes; ++lane) {
      if (token[lane] == 0) token[lane] = window.token_at(kSide, in_, place_[lane]);
    }
  }

  // The lane then meets nothing.
  void hide(int lane) { ends_[0][lane] = begins_[0][lane]; }

  // Calls `body` on blocks of the tokens for which `is_visible` holds. `bias` may be null.
  template <class IsVisible, class Body>
  void for_each_met(const Real* bias, IsVisible is_visible, Body body) const {
    // Negative in the lanes that miss. GCC would combine 64-byte comparisons lane by lane.
    const auto margin = [&](int a, int at) { return (at - begins_[a]) | (ends_[a] - 1 - at); };
    const auto part = [&](int a, int at) {
      return window_.token_part(opposite(kSide), in_, a, at);
    };
    const auto shift = [&](int a, int at) { return (at - reach_[a].begin) * steps_[a]; };
    Met<M> met;
    met.count = 0;
    for (int z = reach_[0].begin; z < reach_[0].end; ++z) {
      for (int y = reach_[1].begin; y < reach_[1].end; ++y) {
        const Ints in_line = margin(0, z) | margin(1, y);
        const int line = part(0, z) + part(1, y), line_offset = shift(0, z) + shift(1, y);
        for (int x = reach_[2].begin; x < reach_[2].end; ++x) {
          const int i = met.count, other = line + part(2, x);
          if (!is_visible(other)) continue;
          const Ints missed = (in_line | margin(2, x)) >> (8 * sizeof(Real) - 1);
          V numbers = {};
          met.token[i] = other, met.place[i][0] = z, met.place[i][1] = y, met.place[i][2] = x;
          if (bias) {
            const Ints entry = met.entry[i] = (offset_ + line_offset + shift(2, x)) & ~missed;
            JAXKNN_UNROLL_ALL
            for (int lane = 0; lane < kLanes; ++lane) numbers[lane] = bias[entry[lane]];
          }
          met.bias[i] = missed != 0 ? kMinusInfinity<Real> + V{} : numbers;
          if (++met.count == kBlock) body(met), met.count = 0;
        }
      }
    }
    if (met.count > 0) body(met);
  }

  // The number of a pair's slot is the sum of these two parts.
  typename M::Words own_slot_parts() const {
    typename M::Words parts = {};
    for (int lane = 0; lane < kLanes; ++lane)
      parts[lane] = window_.slot_part(kSide, in_, place_[lane]);
    return parts;
  }
  uint32_t slot_part(const Met<M>& met, int i) const {
    return window_.slot_part(opposite(kSide), in_, met.place[i]);
  }

  // The lanes' rows as `dim` vectors.
  void read(const Features<T>& array, int head, Real* columns) const {
    const T* rows[kLanes];
    for (int lane = 0; lane < kLanes; ++lane) rows[lane] = array.row(larger(token[lane], 0), head);
    int c = 0;
    for (; c + kLanes <= array.dim; c += kLanes) {
      V square[kLanes];
      JAXKNN_UNROLL_ALL
      for (int lane = 0; lane < kLanes; ++lane) square[lane] = load<kLanes>(rows[lane] + c);
      transpose(square);
      JAXKNN_UNROLL_ALL
      for (int i = 0; i < kLanes; ++i) store<kLanes>(columns + (c + i) * kLanes, square[i]);
    }
    for (; c < array.dim; ++c) {
      for (int lane = 0; lane < kLanes; ++lane) columns[c * kLanes + lane] = widen(rows[lane][c]);
    }
  }

  // Writes the vectors times `factor`, and clears them.
  void flush(const Features<T>& array, int head, V factor, Real* columns) const {
    int c = 0;
    for (; c + kLanes <= array.dim; c += kLanes) {
      V square[kLanes];
      JAXKNN_UNROLL_ALL
      for (int i = 0; i < kLanes; ++i)
        square[i] = factor * load<kLanes>(columns + (c + i) * kLanes);
      transpose(square);
      for (int lane = 0; lane < kLanes; ++lane) {
        if (token[lane] >= 0) store<kLanes>(array.row(token[lane], head) + c, square[lane]);
      }
    }
    for (; c < array.dim; ++c) {
      for (int lane = 0; lane < kLanes; ++lane) {
        if (token[lane] < 0) continue;
        array.row(token[lane], head)[c] = narrow<T>(factor[lane] * columns[c * kLanes + lane]);
      }
    }
    std::fill_n(columns, array.dim * kLanes, 0);
  }

 private:
  const Window& window_;
  Window::Sublattice in_;
  int place_[kLanes][kAxes];
  Interval reach_[kAxes];
  int steps_[kAxes];
  Ints begins_[kAxes], ends_[kAxes];
  Ints offset_ = {};  // each lane's entry in the position bias, for the first token in reach
};

// The rows of some met tokens, and their products with a patch's transposed rows.
template <class M>
class MetRows {
 public:
  using T = typename M::Element;
  using Real = typename M::Real;
  using V = typename M::V;

  explicit MetRows(const Features<T>& array)
      : array_(array), widened_(std::is_same_v<T, Real> ? 0 : kBlock * array.dim) {}

  void point(const Met<M>& met, int head) {
    count_ = met.count, bias_ = met.bias;
    for (int i = 0; i < count_; ++i) {
      const T* row = array_.row(met.token[i], head);
      if constexpr (std::is_same_v<T, Real>) {
        rows_[i] = row;
      } else {
        Real* const wide = widened_.data() + i * array_.dim;
        int c = 0;
        for (; c + kLanes <= array_.dim; c += kLanes)
          store<kLanes>(wide + c, load<kLanes>(row + c));
        for (; c < array_.dim; ++c) wide[c] = widen(row[c]);
        rows_[i] = wide;
      }
    }
    for (int i = count_; i % kAtOnce != 0; ++i) rows_[i] = rows_[0];
  }

  void dots(const Real* columns, V* result) const {
    for (int first = 0; first < count_; first += kAtOnce) {
      V sums[kAtOnce] = {};
      for (int c = 0; c < array_.dim; ++c) {
        const V own = load<kLanes>(columns + c * kLanes);
        JAXKNN_UNROLL_ALL
        for (int i = 0; i < kAtOnce; ++i) sums[i] += own * rows_[first + i][c];
      }
      JAXKNN_UNROLL_ALL
      for (int i = 0; i < kAtOnce; ++i) result[first + i] = sums[i];
    }
  }

  // columns = decay * columns + the weighted sum of the rows.
  void accumulate(Real* columns, V decay, const V* weights) const {
    int first = 0;
    const auto some = [&](auto count) {
      constexpr int kCount = decltype(count)::value;
      for (; first + kCount <= array_.dim; first += kCount) {
        V sums[kCount] = {};
        for (int i = 0; i < count_; ++i) {
          JAXKNN_UNROLL_ALL
          for (int c = 0; c < kCount; ++c) sums[c] += weights[i] * rows_[i][first + c];
        }
        // A NaN or infinity in a row shows in every lane, also in those that do not meet it.
        V probe = {};
        JAXKNN_UNROLL_ALL
        for (int c = 0; c < kCount; ++c) probe += sums[c];
        if (__builtin_expect(!std::isfinite(probe[0]), false)) {
          JAXKNN_UNROLL_ALL
          for (int c = 0; c < kCount; ++c) sums[c] = sum_where_met(weights, first + c);
        }
        JAXKNN_UNROLL_ALL
        for (int c = 0; c < kCount; ++c) {
          Real* const column = columns + (first + c) * kLanes;
          store<kLanes>(column, decay * load<kLanes>(column) + sums[c]);
        }
      }
    };
    some(std::integral_constant<int, kAtOnce>());
    some(std::integral_constant<int, 1>());
  }

 private:
  static constexpr int kLanes = M::kWidth, kAtOnce = 8;

  V sum_where_met(const V* weights, int column) const {
    V sum = {};
    for (int i = 0; i < count_; ++i)
      sum += weights[i] * (bias_[i] == kMinusInfinity<Real> ? V{} : V{} + rows_[i][column]);
    return sum;
  }

  const Features<T> array_;
  std::vector<Real> widened_;
  const Real* rows_[kBlock];
  const V* bias_ = nullptr;
  int count_ = 0;
};

}  // namespace jaxknn::cpu
