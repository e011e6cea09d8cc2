// A sliding window on a grid: the product of three axes, the leading ones perhaps of length 1.
#pragma once

#include "common/operand.h"
#include "geometry/window_axis.h"

namespace jaxknn {

inline constexpr int kAxes = 3;

struct Window {
  WindowAxis axes[kAxes];
  Operand key_mask;           // [keys] of bool, or absent
  Divisor lengths[2][kAxes];  // by side
  Divisor sizes[kAxes];
  int steps[2][kAxes];  // by side: tokens from one index of an axis to the next
  int slots;
  int offsets;    // entries in one head's position bias
  bool relative;  // whether a link's slot is its entry there, and not its place in the window

  template <Side>
  static constexpr bool kRagged = false;

  // Fills in what follows from the axes.
  void complete() {
    slots = offsets = 1;
    int tokens[2] = {1, 1};
    for (int a = kAxes - 1; a >= 0; --a) {
      for (Side side : {Side::kQueries, Side::kKeys}) {
        const int s = static_cast<int>(side), length = axes[a].count_on(side, axes[a].length);
        lengths[s][a] = Divisor(length);
        steps[s][a] = tokens[s];
        tokens[s] *= length;
      }
      sizes[a] = Divisor(axes[a].size);
      slots *= axes[a].size;
      offsets *= axes[a].offsets();
    }
  }

  // One dilation group of every axis.
  struct Sublattice {
    int group[kAxes], count[kAxes];
  };

  // What a place along one axis adds to its token.
  JAXKNN_PORTABLE int token_part(Side side, const Sublattice& in, int a, int place) const {
    const int index = in.group[a] + axes[a].dilation.value() * axes[a].wrap(place, in.count[a]);
    return a == kAxes - 1 ? index : index * steps[static_cast<int>(side)][a];
  }

  JAXKNN_PORTABLE int token_at(Side side, const Sublattice& in, const int (&place)[kAxes]) const {
    return token_part(side, in, 0, place[0]) + token_part(side, in, 1, place[1]) +
           token_part(side, in, 2, place[2]);
  }

  struct Located {
    Sublattice in;
    int place[kAxes];
  };

  JAXKNN_PORTABLE Located locate(Side side, int token) const {
    Located found;
    JAXKNN_UNROLL
    for (int a = kAxes - 1; a >= 0; --a) {
      const int index = a == 0 ? token : lengths[static_cast<int>(side)][a].divide(token);
      found.place[a] = index;
      found.in.group[a] = axes[a].dilation.divide(found.place[a]);
      found.in.count[a] = axes[a].count(found.in.group[a]);
    }
    return found;
  }

  // By query, a row has all the window's slots. By key, it has the queries that see the key.
  template <Side kSide>
  struct Row {
    static constexpr bool kByQuery = kSide == Side::kQueries;

    const Window* window;
    const uint8_t* mask;
    Located own;
    Interval reach[kAxes];
    int size;

    JAXKNN_PORTABLE Row(const Window* window, const uint8_t* mask, int token)
        : window(window), mask(mask), own(window->locate(kSide, token)), size(1) {
      JAXKNN_UNROLL
      for (int a = 0; a < kAxes; ++a) {
        reach[a] = window->axes[a].reach(kSide, own.place[a], own.in.count[a]);
        size *= reach[a].size();
      }
      if (kByQuery) size = window->slots;
      if (!kByQuery && mask && !mask[token]) size = 0;
    }

    JAXKNN_PORTABLE Link operator[](int position) const {
      int place[kAxes], rest = position;
      JAXKNN_UNROLL
      for (int a = kAxes - 1; a > 0; --a) {
        if constexpr (kByQuery) {
          place[a] = reach[a].begin + window->sizes[a].divide(rest);
        } else {
          const uint32_t extent = reach[a].size(), outer = static_cast<uint32_t>(rest) / extent;
          place[a] = reach[a].begin + rest - outer * extent;
          rest = outer;
        }
      }
      place[0] = reach[0].begin + rest;
      return link_to(place, position);
    }

    // The link to a place in reach, or by query to that of any slot.
    JAXKNN_PORTABLE Link link_to(const int (&place)[kAxes], int position) const {
      int slot = 0, offset = 0;
      bool seen = true;
      JAXKNN_UNROLL
      for (int a = 0; a < kAxes; ++a) {
        const WindowAxis& axis = window->axes[a];
        const int query = kByQuery ? own.place[a] : place[a], key = kByQuery ? place[a] : own.place[a];
        offset = offset * axis.offsets() + key - query + axis.size - 1;
        if (!kByQuery) slot = slot * axis.size + key - axis.first_slot(query, own.in.count[a]);
        if (kByQuery) seen &= key < reach[a].end;
      }
      const int token = window->token_at(opposite(kSide), own.in, place);
      if (kByQuery && mask) seen &= mask[token] != 0;
      return {seen ? token : -1, window->relative ? offset : kByQuery ? position : slot};
    }
  };

  template <Side kSide>
  JAXKNN_PORTABLE auto rows(const Batch& batch, int entry) const {
    const uint8_t* mask = key_mask.at<const uint8_t>(batch, entry);
    return [this, mask](int token) { return Row<kSide>(this, mask, token); };
  }

  JAXKNN_PORTABLE auto keys_of(const Batch& batch, int entry) const {
    return rows<Side::kQueries>(batch, entry);
  }

  JAXKNN_PORTABLE auto queries_of(const Batch& batch, int entry) const {
    return rows<Side::kKeys>(batch, entry);
  }
};

}  // namespace jaxknn
