// One axis of a sliding window, in closed form both ways. Every kernel takes its windows from here.
#pragma once

#include "geometry/link.h"

namespace jaxknn {

struct Interval {
  int begin, end;

  JAXKNN_PORTABLE int size() const { return end - begin; }
  JAXKNN_PORTABLE Interval within(const Interval& other) const {
    const int first = larger(begin, other.begin);
    return {first, larger(smaller(end, other.end), first)};
  }
};

// Dilation splits an axis into groups that never see each other, and a *place* counts within one.
// The places that a token sees are consecutive; on a periodic axis they run past the ends, and
// `wrap` brings them back. `count` is the number of queries in the group.
struct WindowAxis {
  int length = 1;   // in queries
  int surplus = 0;  // keys less queries: 0, unless every query sees every key
  int size = 1;
  Divisor dilation, stride;
  bool causal = false, periodic = false;
  int lead = 0;   // from a window's first key to the first query that shares the window
  int shift = 0;  // a multiple of the stride that makes any place in reach positive

  WindowAxis() = default;
  WindowAxis(int queries, int keys, int size, int dilation, int stride, bool causal, bool periodic)
      : length(queries),
        surplus(keys - queries),
        size(size),
        dilation(dilation),
        stride(stride),
        causal(causal),
        periodic(periodic),
        lead(causal ? size - stride : size / 2 - stride / 2),
        shift(ceil_div(3 * size, stride) * stride) {}

  JAXKNN_PORTABLE int count(int group) const { return dilation.quotient(length - 1 - group) + 1; }

  // The same for either side.
  JAXKNN_PORTABLE int count_on(Side side, int count) const {
    return side == Side::kKeys ? count + surplus : count;
  }

  // The place of a query's first slot.
  template <bool kSimple = false>  // promises no stride and no wrapping
  JAXKNN_PORTABLE int first_slot(int query, int count) const {
    const int first = (kSimple ? query : round_down(query)) - lead;
    return !kSimple && periodic ? first : clamp(first, 0, count + surplus - size);
  }

  JAXKNN_PORTABLE Interval keys_of(int query, int count) const {
    const int first = first_slot(query, count);
    return {first, causal ? query + 1 : first + size};
  }

  JAXKNN_PORTABLE Interval queries_of(int key, int count) const {
    const int begin = causal ? key : round_down(key - size + lead + stride.value());
    const int end = round_down(key + lead) + stride.value();
    if (periodic) return {begin, end};
    return {!causal && key < size ? 0 : begin, key >= count + surplus - size ? count : end};
  }

  // The places on the other side that a place on `side` meets. Both ends grow with `place`.
  JAXKNN_PORTABLE Interval reach(Side side, int place, int count) const {
    return side == Side::kQueries ? keys_of(place, count) : queries_of(place, count);
  }

  JAXKNN_PORTABLE Interval reach(Side side, const Interval& places, int count) const {
    return {reach(side, places.begin, count).begin, reach(side, places.end - 1, count).end};
  }

  JAXKNN_PORTABLE int wrap(int place, int count) const {
    const int period = periodic ? count : 0;
    return place + (place < 0 ? period : 0) - (place >= count ? period : 0);
  }

  // The entries of a position bias along this axis. That of a pair is key - query + size - 1.
  JAXKNN_PORTABLE int offsets() const { return 2 * size - 1; }

 private:
  JAXKNN_PORTABLE int round_down(int place) const {
    return stride.quotient(place + shift) * stride.value() - shift;
  }
};

}  // namespace jaxknn
