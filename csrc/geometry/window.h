// A sliding window on a grid: the product of three axes, the leading ones perhaps of length 1.
#pragma once

#include "common/hooks.h"
#include "common/operand.h"
#include "geometry/window_axis.h"

namespace jaxknn {

inline constexpr int kAxes = 3;

struct Window {
  WindowAxis axes[kAxes];
  Operand labels[2];  // by side: see MaskMod
  // A *frame* is a batch entry's own length along each axis, and then its queries' offset.
  Operand frames;
  Divisor lengths[2][kAxes];  // by side
  Divisor sizes[kAxes];
  int steps[2][kAxes];  // by side: tokens from one index of an axis to the next
  int slots;
  int offsets;  // entries in one head's position bias
  bool flat;    // whether the first axis can be left out
  // The common case, whose links take half the instructions: flat, with no stride, wrapping,
  // clipping, labels or position bias.
  bool simple;
  int line_step;  // then, the tokens between two of a window's lines
  bool relative;  // whether a link's slot is its entry there, and not its place in the window
  bool narrows;   // whether it is a long window on a sequence with labels: see cuda/mma/labels.cuh

  template <Side>
  static constexpr bool kRagged = false;

  // Fills in what follows from the axes, the operands and `relative`.
  void complete() {
    slots = offsets = 1;
    flat = axes[0].is_point() && axes[0].size == 1 && !frames;
    int tokens[2] = {1, 1};
    for (int a = kAxes - 1; a >= 0; --a) {
      for (Side side : {Side::kQueries, Side::kKeys}) {
        const int s = static_cast<int>(side);
        lengths[s][a] = Divisor(axes[a].length(side));
        steps[s][a] = tokens[s];
        tokens[s] *= axes[a].length(side);
      }
      sizes[a] = Divisor(axes[a].size);
      slots *= axes[a].size;
      offsets *= axes[a].offsets();
    }
    simple = flat && !relative && !labels[0];
    for (const WindowAxis& axis : axes) {
      simple &=
          !axis.periodic && !axis.clipped && axis.stride.value() == 1 && axis.queries == axis.keys;
    }
    line_step = simple ? axes[1].dilation.value() * axes[2].keys : 0;
    narrows = labels[0] && axes[0].is_point() && axes[1].is_point() && !axes[2].periodic &&
              axes[2].size >= 512 && (frames || axes[2].queries == axes[2].keys);
  }

  template <bool kPlain = false>
  JAXKNN_PORTABLE MaskMod mask(Side side, const Batch& batch, int entry) const {
    return {labels[static_cast<int>(side)].at<const int, kPlain>(batch, entry),
            labels[static_cast<int>(opposite(side))].at<const int, kPlain>(batch, entry)};
  }

  // `frame` may be null.
  JAXKNN_PORTABLE Line line(const int* frame, int a, int group) const {
    return frame ? axes[a].line(group, frame[a], frame[kAxes + a]) : axes[a].line(group);
  }

  // A line of every axis.
  using Sublattice = Line[kAxes];

  // What a place along one axis adds to a token that is met.
  JAXKNN_PORTABLE uint32_t token_part(Side side, const Sublattice& in, int a, int place) const {
    return stored_part(side, in[a], a, place - axes[a].period_of(place, in[a].count));
  }

  // The token at a place that is stored.
  JAXKNN_PORTABLE int token_at(Side side, const Sublattice& in, const int (&place)[kAxes]) const {
    return stored_part(side, in[0], 0, place[0]) + stored_part(side, in[1], 1, place[1]) +
           stored_part(side, in[2], 2, place[2]);
  }

  JAXKNN_PORTABLE uint32_t stored_part(Side side, const Line& line, int a, int place) const {
    const uint32_t index = axes[a].index(side, line, place);
    return a == kAxes - 1 ? index : index * steps[static_cast<int>(side)][a];
  }

  // The number of a pair's slot is the sum of its query's part and its key's, modulo 2^32.
  JAXKNN_PORTABLE uint32_t slot_part(Side side, const Sublattice& in,
                                     const int (&place)[kAxes]) const {
    uint32_t part = 0;
    JAXKNN_UNROLL
    for (int a = 0; a < kAxes; ++a) {
      const int own = side == Side::kKeys ? place[a] : -axes[a].first_slot(place[a], in[a].count);
      part = part * axes[a].size + own;
    }
    return part;
  }

  // By query, a row has all the window's slots. By key, it has the queries that see the key.
  template <Side kSide>
  struct Row {
    static constexpr bool kByQuery = kSide == Side::kQueries;

    const Window* window;
    MaskMod mask;
    Sublattice in;
    int own[kAxes] = {};
    Interval reach[kAxes];  // by query, it begins at the first slot, even if that is clipped
    int corner = 0;         // the token at its start
    int label, size = 1;

    JAXKNN_PORTABLE Row(const Window* window, MaskMod mask, const int* frame, int token)
        : window(window), mask(mask), label(mask.label(token)) {
      JAXKNN_UNROLL
      for (int a = kAxes - 1; a >= 0; --a) {
        reach[a] = {0, 1};
        if (a == 0 && window->flat) continue;
        const WindowAxis& axis = window->axes[a];
        own[a] = a == 0 ? token : window->lengths[static_cast<int>(kSide)][a].divide(token);
        if (kByQuery && frame && !axis.periodic)
          own[a] += clamp(frame[kAxes + a], -axis.queries, axis.keys);
        const bool is_before = own[a] < 0;
        own[a] = larger(own[a], 0);
        in[a] = window->line(frame, a, axis.dilation.divide(own[a]));
        reach[a] = axis.reach(kSide, own[a], in[a]);
        if (kByQuery) reach[a].begin = axis.first_slot(own[a], in[a].count);
        if (frame && (is_before || !in[a].real(kSide).has(own[a]))) reach[a] = {0, 0};
        if (!kByQuery) size *= reach[a].size();
        corner += window->token_part(opposite(kSide), in, a, reach[a].begin);
      }
      if (kByQuery) size = window->slots;
      if (!kByQuery && label < 0) size = 0;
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
        token += window->token_part(opposite(kSide), in, a, place[a]);
        if (kByQuery)
          seen &= place[a] < reach[a].end && (place[a] >= 0 || window->axes[a].periodic);
      }
      if (window->relative && seen) {
        JAXKNN_UNROLL
        for (int a = 0; a < kAxes; ++a) {
          const int distance = kByQuery ? place[a] - own[a] : own[a] - place[a];
          slot = slot * window->axes[a].offsets() + distance + window->axes[a].size - 1;
        }
      }
      return {seen && mask.shows(label, token) ? token : -1, slot, number};
    }

    JAXKNN_PORTABLE int number_at(const int (&place)[kAxes]) const {
      int number = 0;
      JAXKNN_UNROLL
      for (int a = 0; a < kAxes; ++a) {
        const WindowAxis& axis = window->axes[a];
        const int query = kByQuery ? own[a] : place[a], key = kByQuery ? place[a] : own[a];
        number = number * axis.size + key - axis.first_slot(query, in[a].count);
      }
      return number;
    }

   private:
    JAXKNN_PORTABLE Link simple_link(int line, int column, int position) const {
      const int token = corner + static_cast<uint32_t>(line) * window->line_step +
                        static_cast<uint32_t>(column) * window->axes[2].dilation.value();
      if (kByQuery)
        return {line < reach[1].size() && column < reach[2].size() ? token : -1, position};
      const auto slot = [&](int a, int at) {
        return own[a] - window->axes[a].template first_slot<true>(reach[a].begin + at, in[a].count);
      };
      return {token, slot(1, line) * window->axes[2].size + slot(2, column)};
    }

    JAXKNN_PORTABLE int divide(int& position, int a) const {
      if (kByQuery) return window->sizes[a].divide(position);
      const uint32_t whole = position, extent = larger(reach[a].size(), 1);
      position = whole / extent;
      return whole - position * extent;
    }
  };

  template <Side kSide>
  JAXKNN_PORTABLE auto rows(const Batch& batch, int entry) const {
    return [this, mask = mask(kSide, batch, entry), frame = frames.at<const int>(batch, entry)](
               int token) { return Row<kSide>(this, mask, frame, token); };
  }

  JAXKNN_PORTABLE auto keys_of(const Batch& batch, int entry) const {
    return rows<Side::kQueries>(batch, entry);
  }

  JAXKNN_PORTABLE auto queries_of(const Batch& batch, int entry) const {
    return rows<Side::kKeys>(batch, entry);
  }
};

}  // namespace jaxknn
