// A small window at a continuous position in an image, which differs for each head.
//
// So a token here is a (query, head) or a (pixel, key head), numbered as in memory, and the problem
// has one head. A query's cell is its window's top left corner, numbered by (key head, row,
// column). With the queries sorted by cell, those that see a key are one run for each line of the
// window: no list of pairs is needed.
#pragma once

#include "common/problem.h"
#include "geometry/link.h"
#include "geometry/ranges.h"

namespace jaxknn {

// The four softmaxes: top left, top right, bottom left, bottom right.
inline constexpr int kCorners = 4;

// What rounding took from the corners' offsets. It is stored only for a query that `has_lows`.
template <class Real>
struct alignas(16) CornerLows {
  Real at[kCorners];
};

// What the backward pass by key needs to know about each query.
template <class Real>
struct alignas(16) CornerTerms {
  Real offset[kCorners];  // a slot's weight in a corner is exp(logit - offset)
  Real delta[kCorners];   // the gradient of the corner's share

  // A weight is also `factor` times exp(logit - row_max).
  template <class Math, class Four>
  JAXKNN_PORTABLE static void save(const Problem& p, int entry, int query, const Four& row_max,
                                   const Four& factor, const Four& delta) {
    CornerTerms terms;
    CornerLows<Real> lows;
    JAXKNN_UNROLL
    for (int c = 0; c < kCorners; ++c) {
      const Real log = Math::log(factor[c]);
      terms.offset[c] = row_max[c] - log, terms.delta[c] = delta[c];
      lows.at[c] = log == kMinusInfinity<Real> ? 0 : (row_max[c] - terms.offset[c]) - log;
    }
    p.row_terms.at<CornerTerms>(entry)[query] = terms;
    if (terms.has_lows()) p.lse_lo.at<CornerLows<Real>>(entry)[query] = lows;
  }

  JAXKNN_PORTABLE CornerLows<Real> lows(const Problem& p, int entry, int query) const {
    return has_lows() ? p.lse_lo.at<const CornerLows<Real>>(entry)[query] : CornerLows<Real>{};
  }

 private:
  JAXKNN_PORTABLE bool has_lows() const {
    return has_lse_lo(offset[0]) || has_lse_lo(offset[1]) || has_lse_lo(offset[2]) ||
           has_lse_lo(offset[3]);
  }
};

// What it needs to know about each slot instead, where there is room.
template <class Real>
struct alignas(2 * sizeof(Real)) SlotTerms {
  Real weight, step;  // the factors of the output's cotangent, and of the score's slope
};

// Where a query's window lies.
template <class Real>
struct Spot {
  int pixel;      // the top left
  Real t[2];      // from 0 to 1 along rows and columns; NaN for a NaN center
  bool moves[2];  // whether the center is inside the clip's bounds

  JAXKNN_PORTABLE Real share(int corner) const {
    return (corner / 2 ? t[0] : 1 - t[0]) * (corner % 2 ? t[1] : 1 - t[1]);
  }

  template <class Shares>
  JAXKNN_PORTABLE void write_gradient(const Shares& d, Real* d_center) const {
    d_center[0] = moves[0] ? (1 - t[1]) * (d[2] - d[0]) + t[1] * (d[3] - d[1]) : 0;
    d_center[1] = moves[1] ? (1 - t[0]) * (d[1] - d[0]) + t[0] * (d[3] - d[2]) : 0;
  }
};

// An order of a grid's tokens in which a run covers four lines, and so has fewer rows to read.
class Bands {
 public:
  Bands() = default;
  // `line` is the grid's width, or 0 if there is no grid.
  Bands(int tokens, int line, int heads) : heads_(heads) {
    if (line == 0 || int64_t{kLines} * line * heads > tokens) return;
    band_ = Divisor(kLines * line * heads), banded_ = tokens - tokens % band_.value();
  }

  JAXKNN_PORTABLE int token_at(int index) const {
    int band = index, place = band_.divide(band);
    const int head = heads_.divide(place);
    const int within = place % kLines * (band_.value() / kLines) + place / kLines * heads_.value();
    return index < banded_ ? band * band_.value() + within + head : index;
  }

 private:
  static constexpr uint32_t kLines = 4;
  Divisor heads_, band_;
  int banded_ = 0;
};

struct Match {
  Operand centers, d_centers;  // [queries, 2]
  // The backward pass's workspace.
  Operand cells;         // [queries]
  Operand cell_order;    // [queries]: sorted by cell
  Operand sorted_cells;  // [queries]
  Operand cell_offsets;  // [keys + 1]: each cell's range in those two
  Operand pair_offsets;  // [keys + 1]: by cell, each key's range among all pairs, never listed

  int rows, pixels;
  Divisor columns;
  int radius[2];
  float lowest[2], highest[2];  // of a center, which are exact
  int height, slots;            // of the window
  Divisor width;
  Divisor heads, key_heads, group;
  int pairs;
  Bands bands[2];  // for each side

  template <Side kSide>
  static constexpr bool kRagged = kSide == Side::kKeys;

  // Bit c is set if corner c has the slot.
  JAXKNN_PORTABLE int corners_of(int slot) const {
    int line = slot;
    const int column = width.divide(line);
    return ((line < height - 1 ? 0b0011 : 0) | (line > 0 ? 0b1100 : 0)) &
           ((column < width.value() - 1 ? 0b0101 : 0) | (column > 0 ? 0b1010 : 0));
  }

  // Any center, NaN too, gives a window inside the image.
  template <class Real>
  JAXKNN_PORTABLE Spot<Real> spot(const Real* center) const {
    Spot<Real> found = {};
    JAXKNN_UNROLL
    for (int a = 0; a < 2; ++a) {
      const Real low = lowest[a], high = highest[a], given = center[a];
      const Real inside = given > low ? smaller(given, high) : low;
      const int floor = static_cast<int>(smaller(inside, high - 1));
      found.pixel = found.pixel * columns.value() + floor - radius[a];
      found.t[a] = (given == given ? inside : given) - floor, found.moves[a] = inside == given;
    }
    return found;
  }

  JAXKNN_PORTABLE int key_head_of(int query) const { return group.quotient(heads.divide(query)); }
  JAXKNN_PORTABLE int cell_of(int key) const {
    const int key_head = key_heads.divide(key);
    return key_head * pixels + key;
  }

  template <class Real>
  struct KeysOfQuery {
    const Match* match;
    Spot<Real> spot;
    int key_head, size;

    JAXKNN_PORTABLE int cell() const { return key_head * match->pixels + spot.pixel; }
    JAXKNN_PORTABLE int fetch(int) const { return 0; }
    JAXKNN_PORTABLE Link link(int, int slot) const {
      int line = slot;
      const int column = match->width.divide(line);
      const int pixel = spot.pixel + line * match->columns.value() + column;
      return {pixel * match->key_heads.value() + key_head, slot};
    }
  };

  // Positions must be fetched in rising order. A run may spill into the image's previous line or
  // head, whose last cells are empty: no window starts there.
  struct QueriesOfKey {
    struct Stored {
      int query, cell;
      int slot_at_0;  // the key's slot in a window whose cell were 0
    };

    const Match* match;
    const int *offsets, *order, *cells;
    int own_cell, size;
    mutable int line = -1, end = 0, shift = 0;

    JAXKNN_PORTABLE Range run(int of_line) const {
      const int after = own_cell + 1 - of_line * match->columns.value();
      const int begin = offsets[larger(after - match->width.value(), 0)];
      return {begin, offsets[larger(after, 0)] - begin};
    }

    JAXKNN_PORTABLE Stored fetch(int position) const {
      while (position >= end) {
        const Range next = run(++line);
        shift = next.begin - end, end += next.size;
      }
      return {order[position + shift], cells[position + shift],
              own_cell - line * (match->columns.value() - match->width.value())};
    }

    JAXKNN_PORTABLE Link link(const Stored& stored, int) const {
      return {stored.query, stored.slot_at_0 - stored.cell};
    }
  };

  // An entry of `pair_offsets`.
  JAXKNN_PORTABLE int pairs_before(int entry, int cell) const {
    const int* offsets = cell_offsets.at<const int>(entry);
    int sum = 0;
    for (int line = 0; line < height; ++line) {
      for (int column = 0; column < width.value(); ++column) {
        sum += offsets[larger(cell - line * columns.value() - column, 0)];
      }
    }
    return sum;
  }

  struct KeyRanges {
    const Match& match;
    Ranges by_cell;

    JAXKNN_PORTABLE Range of(int key) const { return by_cell.of(match.cell_of(key)); }
    JAXKNN_PORTABLE int owner(int position) const {
      const int cell = by_cell.owner(position);
      return cell % match.pixels * match.key_heads.value() + cell / match.pixels;
    }
  };

  JAXKNN_PORTABLE KeyRanges ranges(Side, const Batch&, int entry) const {
    return {*this, {pair_offsets.at<const int>(entry), key_heads.value() * pixels, pairs}};
  }

  JAXKNN_PORTABLE auto queries_of(const Batch& batch, int entry) const {
    return [this, entry, all = ranges(Side::kKeys, batch, entry).by_cell](int key) {
      const int cell = cell_of(key);
      return QueriesOfKey{this,
                          cell_offsets.at<const int>(entry),
                          cell_order.at<const int>(entry),
                          sorted_cells.at<const int>(entry),
                          cell,
                          all.of(cell).size};
    };
  }

  // Fills one position of the workspace that follows from the sort.
  JAXKNN_PORTABLE void complete(const Problem& p, int entry, int64_t at) const {
    if (at <= p.keys) pair_offsets.at<int>(entry)[at] = pairs_before(entry, static_cast<int>(at));
    if (at >= p.queries) return;
    sorted_cells.at<int>(entry)[at] =
        cells.at<const int>(entry)[cell_order.at<const int>(entry)[at]];
  }

  Transposition sorting(const Problem& p) const {
    return {
        p.batch.size,          p.queries,  p.keys, cells.at<const int>(0), cell_offsets.at<int>(0),
        cell_order.at<int>(0), p.workspace};
  }
};

template <class Real>
struct MatchIn : Match {
  JAXKNN_PORTABLE auto keys_of(const Batch& batch, int entry) const {
    return [this, all = centers.at<const Real>(batch, entry)](int query) {
      return KeysOfQuery<Real>{this, spot(all + 2 * int64_t{query}), key_head_of(query), slots};
    };
  }
};

template <class Real>
JAXKNN_PORTABLE int reordered_token(const MatchIn<Real>& match, Side side, int index) {
  return match.bands[static_cast<int>(side)].token_at(index);
}

// In `problem`, `pairs` holds the weights or their cotangent, if any, by the true queries and
// heads, and `row_terms` holds CornerTerms, if any. Without `d_key`, there is no pass by key.
struct MatchTask {
  Pass pass;
  Problem problem;
  Match match;
};

}  // namespace jaxknn
