// One axis of a sliding window, in closed form both ways. Every kernel takes its windows from here.
#pragma once

#include "geometry/link.h"

namespace jaxknn {

struct Interval {
  int begin, end;

  JAXKNN_PORTABLE int size() const { return end - begin; }
  JAXKNN_PORTABLE bool has(int place) const { return begin <= place && place < end; }
  JAXKNN_PORTABLE Interval within(const Interval& other) const {
    const int first = larger(begin, other.begin);
    return {first, larger(smaller(end, other.end), first)};
  }
};

// Dilation splits an axis into groups that never see each other. A *line* is one of them in one
// batch entry, and a *place* counts along it from its first key.
struct Line {
  int group = 0;
  int count = 1;              // of keys within the entry's own length
  Interval queries = {0, 1};  // that are no padding
  int offset = 0;             // a key's index less that of the query at its place
  // All that the arrays hold.
  Interval stored_queries = {0, 1};
  int stored_keys = 1;

  JAXKNN_PORTABLE Interval real(Side side) const {
    return side == Side::kQueries ? queries : Interval{0, count};
  }
  JAXKNN_PORTABLE Interval stored(Side side) const {
    return side == Side::kQueries ? stored_queries : Interval{0, stored_keys};
  }
};

// The places that a token sees are consecutive. On a periodic axis they run past the ends.
struct WindowAxis {
  // Without a frame these are equal, or every query sees every key.
  int queries = 1, keys = 1;
  int size = 1;
  Divisor dilation, stride;
  bool causal = false, periodic = false, clipped = false;
  int lead = 0;   // from a window's first key to the first query that shares the window
  int shift = 3;  // a multiple of the stride that makes any place in reach positive

  WindowAxis() = default;
  // `before` keys precede the center.
  WindowAxis(int queries, int keys, int size, int dilation, int stride, bool causal, bool periodic,
             bool clipped, int before)
      : queries(queries),
        keys(keys),
        size(size),
        dilation(dilation),
        stride(stride),
        causal(causal),
        periodic(periodic),
        clipped(clipped),
        lead(causal ? size - stride : before - stride / 2),
        shift(ceil_div(3 * size, stride) * stride) {}

  JAXKNN_PORTABLE int length(Side side) const { return side == Side::kQueries ? queries : keys; }
  JAXKNN_PORTABLE bool is_point() const { return queries == 1 && keys == 1; }
  JAXKNN_PORTABLE bool holds_window(int length) const {
    return causal || clipped || dilation.quotient(length) >= size;
  }

  JAXKNN_PORTABLE Line line(int group) const {
    return whole(group, dilation.quotient(keys - 1 - group) + 1);
  }
  JAXKNN_PORTABLE Line whole(int group, int count) const {
    const Interval all = {0, count + (queries - keys)};
    return {group, count, all, 0, all, count};
  }

  // For an entry with a length and a query offset of its own. No values can lead out of bounds.
  JAXKNN_PORTABLE Line line(int group, int length, int offset) const {
    const auto below = [&](int index) {
      return index > group ? dilation.quotient(index - 1 - group) + 1
                           : -dilation.quotient(group - index);
    };
    length = clamp(length, 0, keys), offset = periodic ? 0 : clamp(offset, -queries, keys);
    const int count = holds_window(length) ? below(length) : 0;
    const Interval stored = {below(offset), below(offset + queries)};
    return {group, count, stored.within({0, count}), offset, stored, below(keys)};
  }

  // Where a place that is stored lies in its array.
  JAXKNN_PORTABLE int index(Side side, const Line& line, int place) const {
    return line.group - (side == Side::kQueries ? line.offset : 0) +
           static_cast<uint32_t>(dilation.value()) * place;
  }

  // The place of a query's first slot.
  template <bool kSimple = false>  // promises no stride, wrapping or clipping
  JAXKNN_PORTABLE int first_slot(int query, int count) const {
    const int first = (kSimple ? query : round_down(query)) - lead;
    return !kSimple && (periodic || clipped) ? first : larger(smaller(first, count - size), 0);
  }

  JAXKNN_PORTABLE Interval keys_of(int query, const Line& line) const {
    const int first = first_slot(query, line.count);
    if (clipped) return {larger(first, 0), smaller(first + size, line.count)};
    return {first, causal ? query + 1 : first + size};
  }

  JAXKNN_PORTABLE Interval queries_of(int key, const Line& line) const {
    const int begin = causal ? key : round_down(key - size + lead + stride.value());
    const int end = round_down(key + lead) + stride.value();
    if (periodic) return {begin, end};
    const Interval all = line.queries;
    return {!causal && !clipped && key < size ? all.begin : clamp(begin, all.begin, all.end),
            !clipped && key >= line.count - size ? all.end : clamp(end, all.begin, all.end)};
  }

  // The places on the other side that a real place on `side` meets. Both ends grow with `place`.
  JAXKNN_PORTABLE Interval reach(Side side, int place, const Line& line) const {
    return side == Side::kQueries ? keys_of(place, line) : queries_of(place, line);
  }

  // The same for any run of places. Padding meets nothing.
  JAXKNN_PORTABLE Interval reach(Side side, Interval places, const Line& line) const {
    places = places.within(line.real(side));
    if (places.size() == 0) return {0, 0};
    return {reach(side, places.begin, line).begin, reach(side, places.end - 1, line).end};
  }

  // Where the period that holds a place begins.
  JAXKNN_PORTABLE int period_of(int place, int count) const {
    const int period = periodic ? count : 0;
    return (place >= count ? period : 0) - (place < 0 ? period : 0);
  }

  // The entries of a position bias along this axis. That of a pair is key - query + size - 1.
  JAXKNN_PORTABLE int offsets() const { return 2 * size - 1; }

  // These two are for plans, which know no frame: the places of the longest line, and how many
  // a run of them meets if the queries stand at the keys' end.
  int places(Side side) const { return ceil_div(length(side), dilation.value()); }
  int typical_reach(Side side, int begin, int extent) const {
    const int count = places(Side::kKeys), all = larger(count, places(Side::kQueries));
    const int first = begin + (side == Side::kQueries ? all - places(side) : 0);
    const int met = reach(side, {first, first + extent}, {0, count, {0, all}}).size();
    return periodic ? met : clamp(met, 1, places(opposite(side)));
  }

 private:
  JAXKNN_PORTABLE int round_down(int place) const {
    return stride.quotient(place + shift) * stride.value() - shift;
  }
};

}  // namespace jaxknn
