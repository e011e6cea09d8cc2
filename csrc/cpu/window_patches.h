// A window's patches are boxes of its grid. See patches.h for what the members do.
#pragma once

#include <algorithm>

#include "cpu/met.h"

namespace jaxknn::cpu {

// How a grid is cut into patches.
struct WindowPatching {
  const Window& window;
  int bits[kAxes];      // of a lane's number, that tell its place along each axis
  Divisor runs[kAxes];  // of a line
  int count, slots;

  WindowPatching(const Window& window, Side side, int lanes) : window(window), slots(window.slots) {
    const int all = __builtin_ctz(lanes);
    double lowest = INFINITY;
    for (int first = 0; first <= all; ++first) {
      for (int second = 0; first + second <= all; ++second) {
        const int tried[kAxes] = {first, second, all - first - second};
        double patches = 1, met = 1;
        for (int a = 0; a < kAxes; ++a) {
          const int places = window.axes[a].places(side), extent = 1 << tried[a];
          patches *= ceil_div(places, extent);
          met *= window.axes[a].typical_reach(side, places / 2 / extent * extent, extent);
        }
        if (patches * (met + 16) >= lowest) continue;
        lowest = patches * (met + 16), std::copy_n(tried, kAxes, bits);
      }
    }
    count = 1;
    for (int a = 0; a < kAxes; ++a) {
      runs[a] = Divisor(ceil_div(window.axes[a].places(side), 1 << bits[a]));
      count *= runs[a].value() * window.axes[a].dilation.value();
    }
  }
};

template <class M, Side kSide>
class WindowPatch {
 public:
  using Real = typename M::Real;
  using V = typename M::V;
  using Ints = typename M::Ints;
  static constexpr int kLanes = M::kWidth, kSign = kSide == Side::kQueries ? 1 : -1;

  WindowPatch(const WindowPatching& patching, const Batch& batch, int entry, int box, int* token)
      : window_(patching.window), mask_(window_.mask(kSide, batch, entry)) {
    const int* const frame = window_.frames.at<const int>(batch, entry);
    // The patches of one sublattice follow each other, since they meet the same rows.
    int run[kAxes];
    for (int a = kAxes - 1; a >= 0; --a) run[a] = patching.runs[a].divide(box);
    Ints lanes, tokens = {}, past = {};
    for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane;
    for (int a = kAxes - 1, step = 1; a >= 0; --a) {
      const WindowAxis& axis = window_.axes[a];
      const Line& line = in_[a] = window_.line(frame, a, axis.dilation.divide(box));
      const int extent = 1 << patching.bits[a], begin = line.stored(kSide).begin + run[a] * extent;
      reach_[a] = axis.reach(kSide, {begin, begin + extent}, line);
      steps_[a] = kSign * step;
      // By place, and then for each lane.
      Ints begins = {}, ends = {}, offsets = {}, parts = {};
      for (int i = 0, own = begin; i < extent; ++i, ++own) {
        const Interval met = line.real(kSide).has(own) ? axis.reach(kSide, own, line) : Interval{};
        begins[i] = met.begin, ends[i] = met.end;
        if (met.size() > 0) offsets[i] = (axis.size - 1 - kSign * (own - reach_[a].begin)) * step;
        if (own < line.stored(kSide).end) parts[i] = window_.stored_part(kSide, line, a, own);
      }
      const Ints place = lanes & (extent - 1);
      begins_[a] = look_up(begins, place), ends_[a] = look_up(ends, place);
      offset_ += look_up(offsets, place), tokens += look_up(parts, place);
      places_[a] = place + begin, past |= line.stored(kSide).end - 1 - places_[a];
      lanes >>= patching.bits[a], step *= axis.offsets();
    }
    for (int lane = 0; lane < kLanes; ++lane) {
      token[lane] = past[lane] < 0 ? -1 : tokens[lane];
      if (token[lane] < 0) continue;
      const int label = labels_[lane] = mask_.label(token[lane]);
      if (label >= 0) lowest_ = smaller(lowest_, label), highest_ = larger(highest_, label);
    }
  }

  template <class IsVisible>
  void find_more(Met<M>& met, const Real* bias, IsVisible is_visible) const {
    // Negative in the lanes that miss. GCC would combine 64-byte comparisons lane by lane.
    const auto margin = [&](int a, int at) { return (at - begins_[a]) | (ends_[a] - 1 - at); };
    const auto part = [&](int a, int at) {
      return window_.token_part(opposite(kSide), in_, a, at);
    };
    const auto shift = [&](int a, int at) { return (at - reach_[a].begin) * steps_[a]; };
    const auto resume = [&](int a) { return reach_[a].begin + std::exchange(met.next[a], 0); };
    for (int z = resume(0); z < reach_[0].end; ++z) {
      for (int y = resume(1); y < reach_[1].end; ++y) {
        const Ints in_line = margin(0, z) | margin(1, y);
        const int line = part(0, z) + part(1, y), line_offset = shift(0, z) + shift(1, y);
        for (int x = resume(2); x < reach_[2].end; ++x) {
          const int i = met.count, other = line + part(2, x);
          const int label = mask_.others ? mask_.others[other] : 0;
          if (label < lowest_ || label > highest_ || !is_visible(other)) continue;
          const Ints apart = labels_ ^ label;
          const Ints missed = (in_line | margin(2, x) | apart | -apart) >> (8 * sizeof(Real) - 1);
          V numbers = {};
          met.token[i] = other, met.place[i][0] = z, met.place[i][1] = y, met.place[i][2] = x;
          if (bias) {
            const Ints entry = met.entry[i] = (offset_ + line_offset + shift(2, x)) & ~missed;
            JAXKNN_UNROLL_ALL
            for (int lane = 0; lane < kLanes; ++lane) numbers[lane] = bias[entry[lane]];
          }
          met.bias[i] = missed != 0 ? kMinusInfinity<Real> + V{} : numbers;
          if (++met.count < kBlock) continue;
          for (int a = 0; a < kAxes; ++a)
            met.next[a] = met.place[i][a] - reach_[a].begin + (a == 2);
          return;
        }
      }
    }
  }

  typename M::Words own_slot_parts() const {
    typename M::Words parts = {};
    for (int lane = 0; lane < kLanes; ++lane) {
      int place[kAxes];
      for (int a = 0; a < kAxes; ++a) place[a] = places_[a][lane];
      parts[lane] = window_.slot_part(kSide, in_, place);
    }
    return parts;
  }
  typename M::Words slot_parts(const Met<M>& met, int i) const {
    return typename M::Words{} + window_.slot_part(opposite(kSide), in_, met.place[i]);
  }

 private:
  static Ints look_up(const Ints& table, const Ints& at) {
    Ints found;
    JAXKNN_UNROLL_ALL
    for (int lane = 0; lane < kLanes; ++lane) found[lane] = table[at[lane]];
    return found;
  }

  const Window& window_;
  const MaskMod mask_;
  Ints labels_ = {};
  int lowest_ = INT32_MAX, highest_ = -1;  // of those that meet anything
  Window::Sublattice in_;
  Interval reach_[kAxes];
  int steps_[kAxes];
  Ints places_[kAxes], begins_[kAxes], ends_[kAxes];
  Ints offset_ = {};  // each lane's entry in the position bias, for the first token in reach
};

}  // namespace jaxknn::cpu
