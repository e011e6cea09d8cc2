// Turns points into the lengths and directions of search/filter.h. A thread takes an axis or a
// point.
#pragma once

#include "cuda/device/adjacent.cuh"
#include "cuda/device/element.cuh"
#include "search/filter.h"

namespace jaxknn::gpu {

// Any center gives the same results. One amid the points gives tight bounds.
template <class Real>
struct FindCenter {
  Filter<Real> f;

  JAXKNN_DEVICE void operator()(int number, int axis) const {
    constexpr int kSample = 32;
    const Cloud<Real> cloud = f.points.clouds[number];
    Real sum = 0;
    int valid = 0;
    JAXKNN_UNROLL
    for (int i = 0; i < kSample; ++i) {
      const int position = static_cast<int>(int64_t{cloud.count} * i / kSample);
      sum += cloud.point(position)[axis * kFan], valid += cloud.segments[position] != kNoSegment;
    }
    f.centers[int64_t{number} * f.s.dim + axis] = sum / larger(valid, 1);
  }
};

template <class Real>
struct RoundRows {
  Filter<Real> f;
  bool of_queries;

  JAXKNN_DEVICE void operator()(int number, int row) const {
    const Search& s = f.s;
    const auto& side = of_queries ? f.queries : f.points;
    const Cloud<Real> cloud = side.clouds[number];
    const int64_t at = int64_t{number} * side.rows + row;
    const bool is_valid = row < cloud.count && cloud.segments[row] != kNoSegment;
    const Real* const point = cloud.point(smaller(row, cloud.pitch - 1));
    const Real* const center = f.centers + int64_t{s.cloud_of(number)} * s.dim;
    const bool is_centered = !(s.dot && of_queries);
    // Eight loads at once hide each other's latency.
    const auto load = [&](int first, Adjacent<Real, 8>& exact, Adjacent<Real, 8>& centered) {
      JAXKNN_UNROLL
      for (int i = 0; i < 8; ++i) {
        const int a = smaller(first + i, s.dim - 1);
        const Real own = point[a * kFan], middle = center[a];
        exact.at[i] = a == first + i ? own : 0;
        centered.at[i] = a == first + i && is_centered ? own - middle : exact.at[i];
      }
    };
    Adjacent<Real, 8> exact, centered;
    double squares = 0, whole_squares = 0;
    for (int first = 0; first < s.dim; first += 8) {
      load(first, exact, centered);
      JAXKNN_UNROLL
      for (int i = 0; i < 8; ++i) {
        squares = add_square<double>(squares, centered.at[i]);
        if (s.dot) whole_squares = add_square<double>(whole_squares, exact.at[i]);
      }
    }
    const Real length = std::sqrt(squares), whole = std::sqrt(whole_squares);
    // Beyond these, an exact key could overflow, or a direction not be formed.
    const bool is_tame = length <= 0x1p50f && whole <= 0x1p50f,
               has_direction = is_tame && length > 0x1p-70f;
    const Real factor = has_direction ? kDirectionScale / length : 0;
    for (int first = 0; first < f.depth; first += 8) {
      Adjacent<Float16, 8> rounded;
      load(first, exact, centered);
      JAXKNN_UNROLL
      for (int i = 0; i < 8; ++i)
        rounded.at[i] =
            narrow<Float16>(static_cast<float>(has_direction ? factor * centered.at[i] : 0));
      rounded.store(side.directions + at * f.depth + first);
      if (first < f.exact_width) exact.store(side.exact + at * f.exact_width + first);
    }

    const float n = is_tame ? length : 0;
    // A vector with no direction is so short that this and the other's slack cover its whole term.
    const float lost = has_direction ? 0 : s.dot ? 0x1p-69f : 0x1p-110f;
    const float slack = !is_tame ? INFINITY : f.sum_error() * (s.dot ? n + whole : n * n) + lost;
    if (!of_queries) {
      static_cast<PointTerms*>(side.terms)[at] = {n, !is_valid ? NAN : s.dot ? 0 : n * n, slack};
      return;
    }
    // Exact keys may underflow.
    QueryTerms terms = {(s.dot ? -1 : -2 * n) / (kDirectionScale * kDirectionScale),
                        !s.dot          ? slack + 0x1p-100f
                        : has_direction ? 0x1p-100f / n + 0x1p-120f
                                        : INFINITY,
                        0, 0};
    if (is_valid) {
      const Cloud<Real> points = f.points.clouds[s.cloud_of(number)];
      const int last = Answer<Real>{s, number, cloud.index(row)}.last();
      const Home home = points.positions_of(cloud.segments[row], cloud.segments[row], last);
      terms.begin = home.begin, terms.end = home.end;
      if (points.indices && s.last_points) {
        terms.end = first_where(home.begin, home.end, [&](int position) {
          return static_cast<int>(points.indices[position]) > last;
        });
      }
    }
    if (terms.begin == terms.end) terms.weight = NAN;
    static_cast<QueryTerms*>(side.terms)[at] = terms;
  }
};

}  // namespace jaxknn::gpu
