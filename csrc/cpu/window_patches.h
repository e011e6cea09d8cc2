// A window's patches are boxes of its grid. See patches.h for what the members do.
#pragma once

#include "cpu/met.h"

namespace jaxknn::cpu {

// How a grid is cut into patches.
struct WindowPatching {
  const Window& window;
  int extent[kAxes];
  int boxes[kAxes];  // along each axis, with those of every dilation group

  WindowPatching(const Window& window, Side side, int lanes) : window(window) {
    double lowest = INFINITY;
    for (int first = 1; first <= lanes; first *= 2) {
      for (int second = 1; first * second <= lanes; second *= 2) {
        const int tried[kAxes] = {first, second, lanes / first / second};
        int runs[kAxes];
        double patches = 1, met = 1;
        for (int a = 0; a < kAxes; ++a) {
          const WindowAxis& axis = window.axes[a];
          const int places = axis.places(side);
          runs[a] = ceil_div(places, tried[a]);
          patches *= runs[a];
          met *= axis.typical_reach(side, places / 2 / tried[a] * tried[a], tried[a]);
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
    for (int lane = 0; lane < kLanes; ++lane) token[lane] = 0;
    for (int a = kAxes - 1, inner = 1, step = 1; a >= 0; --a) {
      const WindowAxis& axis = window_.axes[a];
      int run = box % patching.boxes[a];
      box /= patching.boxes[a];
      const Line& line = in_[a] = window_.line(frame, a, axis.dilation.divide(run));
      const int begin = line.stored(kSide).begin + run * patching.extent[a];
      reach_[a] = axis.reach(kSide, {begin, begin + patching.extent[a]}, line);
      steps_[a] = kSign * step;
      for (int lane = 0; lane < kLanes; ++lane) {
        const int own = place_[lane][a] = begin + lane / inner % patching.extent[a];
        const Interval met = line.real(kSide).has(own) ? axis.reach(kSide, own, line) : Interval{};
        begins_[a][lane] = met.begin, ends_[a][lane] = met.end;
        if (met.size() > 0)
          offset_[lane] += (axis.size - 1 - kSign * (own - reach_[a].begin)) * step;
        if (own >= line.stored(kSide).end) token[lane] = -1;
      }
      inner *= patching.extent[a], step *= axis.offsets();
    }
    for (int lane = 0; lane < kLanes; ++lane) {
      if (token[lane] < 0) continue;
      token[lane] = window_.token_at(kSide, in_, place_[lane]);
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
    for (int lane = 0; lane < kLanes; ++lane)
      parts[lane] = window_.slot_part(kSide, in_, place_[lane]);
    return parts;
  }
  uint32_t slot_part(const Met<M>& met, int i) const {
    return window_.slot_part(opposite(kSide), in_, met.place[i]);
  }

 private:
  const Window& window_;
  const MaskMod mask_;
  Ints labels_ = {};
  int lowest_ = INT32_MAX, highest_ = -1;  // of those that meet anything
  Window::Sublattice in_;
  int place_[kLanes][kAxes];
  Interval reach_[kAxes];
  int steps_[kAxes];
  Ints begins_[kAxes], ends_[kAxes];
  Ints offset_ = {};  // each lane's entry in the position bias, for the first token in reach
};

}  // namespace jaxknn::cpu
