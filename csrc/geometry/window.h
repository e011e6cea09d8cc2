// A sliding window on a grid: the product of three axes, the leading ones perhaps of length 1.
#pragma once

#include "common/hooks.h"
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
  int offsets;  // entries in one head's position bias
  bool flat;    // whether the first axis has length 1
  // The common case, whose links take half the instructions: flat, with no stride, wrapping, mask
  // or position bias.
  bool simple;
  int line_step;  // then, the tokens between two of a window's lines
  bool relative;  // whether a link's slot is its entry there, and not its place in the window

  template <Side>
  static constexpr bool kRagged = false;

  // Fills in what follows from the axes, the mask and `relative`.
  void complete() {
    slots = offsets = 1;
    flat = axes[0].length == 1 && axes[0].surplus == 0;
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
    simple = flat && !relative && !key_mask && axes[1].surplus == 0 && axes[2].surplus == 0;
    for (const WindowAxis& axis : axes) simple &= !axis.periodic && axis.stride.value() == 1;
    line_step = axes[1].dilation.value() * axes[2].length;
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

  // The number of a pair's slot is the sum of its query's part and its key's, modulo 2^32.
  JAXKNN_PORTABLE uint32_t slot_part(Side side, const Sublattice& in,
                                     const int (&place)[kAxes]) const {
    uint32_t part = 0;
    JAXKNN_UNROLL
    for (int a = 0; a < kAxes; ++a) {
      const int own = side == Side::kKeys ? place[a] : -axes[a].first_slot(place[a], in.count[a]);
      part = part * axes[a].size + own;
    }
    return part;
  }

  struct Located {
    Sublattice in;
    int place[kAxes];
  };

  JAXKNN_PORTABLE Located locate(Side side, int token) const {
    Located found;
    JAXKNN_UNROLL
    for (int a = kAxes - 1; a >= 0; --a) {
      found.place[a] = found.in.group[a] = 0, found.in.count[a] = 1;
      if (a == 0 && flat) continue;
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
    MaskMod mask;
    Located own;
    Interval reach[kAxes];
    int corner;  // the token at the start of the reach
    int size;

    JAXKNN_PORTABLE Row(const Window* window, MaskMod mask, int token)
        : window(window), mask(mask), own(window->locate(kSide, token)), corner(0), size(1) {
      JAXKNN_UNROLL
      for (int a = 0; a < kAxes; ++a) {
        reach[a] = {0, 1};
        if (a == 0 && window->flat) continue;
        reach[a] = window->axes[a].reach(kSide, own.place[a], own.in.count[a]);
        size *= reach[a].size();
        corner += window->token_part(opposite(kSide), own.in, a, reach[a].begin);
      }
      if (kByQuery) size = window->slots;
      if (!kByQuery && !mask.shows(token)) size = 0;
    }

    JAXKNN_PORTABLE int fetch(int) const { return 0; }

    JAXKNN_PORTABLE Link link(int, int position) const {
      int rest = position;
      const int column = divide(rest, 2);
      if (window->simple) return simple_link(rest, column, position);
      const int line = divide(rest, 1);
      return link_to({reach[0].begin + rest, reach[1].begin + line, reach[2].begin + column},
                     position);
    }

    // The link to a place in reach, or by query to that of any slot.
    JAXKNN_PORTABLE Link link_to(const int (&place)[kAxes], int position) const {
      const int number = kByQuery ? position : number_at(place);
      int token = 0, slot = window->relative ? 0 : number;
      bool seen = true;
      JAXKNN_UNROLL
      for (int a = 0; a < kAxes; ++a) {
        token += window->token_part(opposite(kSide), own.in, a, place[a]);
        if (kByQuery) seen &= place[a] < reach[a].end;
      }
      if (window->relative) {
        JAXKNN_UNROLL
        for (int a = 0; a < kAxes; ++a) {
          const int distance = kByQuery ? place[a] - own.place[a] : own.place[a] - place[a];
          slot = slot * window->axes[a].offsets() + distance + window->axes[a].size - 1;
        }
      }
      if (kByQuery) seen &= mask.shows(token);
      return {seen ? token : -1, slot, number};
    }

    JAXKNN_PORTABLE int number_at(const int (&place)[kAxes]) const {
      int number = 0;
      JAXKNN_UNROLL
      for (int a = 0; a < kAxes; ++a) {
        const WindowAxis& axis = window->axes[a];
        const int query = kByQuery ? own.place[a] : place[a],
                  key = kByQuery ? place[a] : own.place[a];
        number = number * axis.size + key - axis.first_slot(query, own.in.count[a]);
      }
      return number;
    }

   private:
    JAXKNN_PORTABLE Link simple_link(int line, int column, int position) const {
      const int token =
          corner + line * window->line_step + column * window->axes[2].dilation.value();
      if (kByQuery)
        return {line < reach[1].size() && column < reach[2].size() ? token : -1, position};
      const auto slot = [&](int a, int at) {
        return own.place[a] -
               window->axes[a].template first_slot<true>(reach[a].begin + at, own.in.count[a]);
      };
      return {token, slot(1, line) * window->axes[2].size + slot(2, column)};
    }

    JAXKNN_PORTABLE int divide(int& position, int a) const {
      if (kByQuery) return window->sizes[a].divide(position);
      const uint32_t whole = position, extent = reach[a].size();
      position = whole / extent;
      return whole - position * extent;
    }
  };

  template <Side kSide>
  JAXKNN_PORTABLE auto rows(const Batch& batch, int entry) const {
    const MaskMod mask = {key_mask.at<const uint8_t>(batch, entry)};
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
