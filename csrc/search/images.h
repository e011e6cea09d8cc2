// Every periodic image within a radius, in a cell of any shape.
//
// The points are wrapped into the cell around the origin, and go into a tree. A query then looks
// into that tree once for each translation of the cell that its ball can reach:
//
//   vector = (wrapped_j - wrapped_i) + translation @ cell,   shift = translation - wraps_j +
//   wraps_i
//
// All of it is in float64, so that wrapping costs a float32 point nothing. Every product that is
// added is an explicit `fma`, so the CPU and the GPU round alike, and (j, i) gets minus (i, j)'s
// vector.
#pragma once

#include "search/tree.h"

namespace jaxknn {

struct Triple {
  double at[3];

  JAXKNN_PORTABLE double dot(const Triple& other) const {
    return std::fma(at[2], other.at[2], std::fma(at[1], other.at[1], at[0] * other.at[0]));
  }
  JAXKNN_PORTABLE Triple plus(double factor, const Triple& other) const {
    return {{std::fma(factor, other.at[0], at[0]), std::fma(factor, other.at[1], at[1]),
             std::fma(factor, other.at[2], at[2])}};
  }
  JAXKNN_PORTABLE Triple magnitudes() const {
    return {{std::fabs(at[0]), std::fabs(at[1]), std::fabs(at[2])}};
  }
  // Less its part along another, which may be 0.
  JAXKNN_PORTABLE Triple across(const Triple& other) const {
    const double squared = other.dot(other);
    return plus(squared > 0 ? -dot(other) / squared : 0, other);
  }
};

// An open axis has zeros.
struct Lattice {
  Triple rows[3];
  Triple duals[3];  // their products with a point are its fractional coordinates
  double reach[3];  // the radius in those, with room for rounding
  bool is_usable;

  JAXKNN_PORTABLE Triple moved(Triple point, const int (&cells)[3]) const {
    JAXKNN_UNROLL
    for (int a = 0; a < 3; ++a) point = point.plus(cells[a], rows[a]);
    return point;
  }
};

struct Atom {
  int wraps[3];
  bool is_stranded;  // valid, but in an unusable cell
};

// A call's arrays in the workspace, each [batch, ...].
struct Crystals {
  Search s;
  Lattice* lattices;
  Triple* wrapped;
  int* segments;  // negative unless the point is searched
  Atom* atoms;

  Crystals(const Search& s, Arena& arena)
      : s(s),
        lattices(arena.take<Lattice>(int64_t{s.batch.size} * s.cell_count)),
        wrapped(arena.take<Triple>(int64_t{s.batch.size} * s.point_count)),
        segments(arena.take<int>(int64_t{s.batch.size} * s.point_count)),
        atoms(arena.take<Atom>(int64_t{s.batch.size} * s.point_count)) {}

  Search wrapped_search() const {
    Search inner = s;
    inner.dim = 3;
    inner.points = {reinterpret_cast<char*>(wrapped), int64_t{sizeof(Triple)} * s.point_count};
    inner.segment_ids = {reinterpret_cast<char*>(segments), int64_t{sizeof(int)} * s.point_count};
    return inner;
  }

  JAXKNN_PORTABLE double read(const Operand& array, int entry, int64_t at) const {
    return s.dtype == DType::kFloat64 ? array.at<const double>(s.batch, entry)[at]
                                      : array.at<const float>(s.batch, entry)[at];
  }
  JAXKNN_PORTABLE Triple read_row(const Operand& array, int entry, int64_t row) const {
    Triple found;
    JAXKNN_UNROLL
    for (int a = 0; a < 3; ++a) found.at[a] = a < s.dim ? read(array, entry, row * s.dim + a) : 0;
    return found;
  }
  JAXKNN_PORTABLE void write(const Operand& array, int entry, int64_t at, double value) const {
    if (s.dtype == DType::kFloat64) {
      array.at<double>(entry)[at] = value;
    } else {
      array.at<float>(entry)[at] = static_cast<float>(value);
    }
  }
};

struct MakeLattices {
  Crystals c;

  JAXKNN_PORTABLE void operator()(int entry, int number) const {
    constexpr double kMostCells = 100;
    const Search& s = c.s;
    const int* const periodic = s.periodic.at<const int>(s.batch, entry) + int64_t{number} * s.dim;
    const double radius = larger(0.0, c.read(s.radius, entry, 0));
    Lattice found = {};
    Triple span = {};
    for (int a = 0; a < s.dim; ++a) {
      if (periodic[a]) found.rows[a] = c.read_row(s.cells, entry, int64_t{number} * s.dim + a);
      span = span.plus(1, found.rows[a].magnitudes());
    }
    found.is_usable = true;
    for (int a = 0; a < s.dim; ++a) {
      if (!periodic[a]) continue;
      const Triple first = found.rows[(a + 1) % 3], second = found.rows[(a + 2) % 3].across(first);
      // Twice, for a row that lies near the others' plane.
      const Triple height = found.rows[a].across(first).across(second).across(first).across(second);
      const double squared = height.dot(height), cells = radius / std::sqrt(squared);
      found.duals[a] = Triple{}.plus(1 / squared, height);
      // A fractional coordinate's error, for a point 2^20 cells away. Dependent rows make it large.
      const double condition = span.dot(found.duals[a].magnitudes());
      found.reach[a] = std::fma(0x1p-28, condition, std::fma(0x1p-20, cells, cells));
      found.is_usable &= cells <= kMostCells && condition < 0x1p26 && squared < kInfinity<double>;
    }
    c.lattices[int64_t{entry} * s.cell_count + number] = found;
  }
};

struct WrapPoints {
  Crystals c;

  JAXKNN_PORTABLE void operator()(int entry, int index) const {
    const Search& s = c.s;
    Triple point = c.read_row(s.points, entry, index);
    const int segment = s.segment_ids ? s.segment_ids.at<const int>(s.batch, entry)[index] : 0;
    bool is_valid = in_range(segment, s.cell_count);
    for (double x : point.at) is_valid &= std::fabs(x) < kInfinity<double>;
    Atom atom = {};
    if (is_valid) {
      const Lattice& lattice = c.lattices[int64_t{entry} * s.cell_count + segment];
      atom.is_stranded = !lattice.is_usable, is_valid = lattice.is_usable;
      int back[3];
      JAXKNN_UNROLL
      for (int a = 0; a < 3; ++a) {
        const double fraction = point.dot(lattice.duals[a]);
        is_valid &= std::fabs(fraction) <= 0x1p20;
        atom.wraps[a] = is_valid ? static_cast<int>(std::rint(fraction)) : 0,
        back[a] = -atom.wraps[a];
      }
      point = lattice.moved(point, back);
    }
    const int64_t at = int64_t{entry} * s.point_count + index;
    c.wrapped[at] = point, c.segments[at] = is_valid ? segment : -1, c.atoms[at] = atom;
  }
};

// One neighbor.
struct alignas(16) Image {
  double distance = kInfinity<double>;  // as it is returned
  uint32_t index = kNoIndex;
  uint32_t translation = 0;  // a byte for each axis, the first on top, with 128 for 0

  JAXKNN_PORTABLE static Image least() { return {-1, 0, 0}; }

  JAXKNN_PORTABLE bool operator<(const Image& other) const {
    const auto rest = [](const Image& x) { return uint64_t{x.index} << 32 | x.translation; };
    return (distance < other.distance) |
           ((distance == other.distance) & (rest(*this) < rest(other)));
  }
};

// One point's search. `Lanes` goes through the children of a node or the points of a leaf, as a
// warp or as a loop: `ballot(holds)` has a bit for each, and `offer(bits, make)` takes those images
// that have an index.
class ImageQuery {
 public:
  JAXKNN_PORTABLE ImageQuery(const Crystals& c, const Tree<double, 3>& trees, int entry,
                             int position)
      : c_(c),
        trees_(trees),
        entry_(entry),
        cloud_(trees.cloud[entry]),
        index_(cloud_.indices[position]),
        segment_(cloud_.segments[position]),
        radius_(c.read(c.s.radius, entry, 0)),
        limit_(radius_ * radius_ * (1 + 0x1p-20)),
        own_(wrapped(index_)) {}

  template <class Lanes>
  JAXKNN_PORTABLE void find(Lanes& lanes) {
    if (segment_ == kNoSegment || !(radius_ >= 0)) return;
    home_ = cloud_.positions_of(segment_, segment_);
    int first[3], last[3], at[3];
    JAXKNN_UNROLL
    for (int a = 0; a < 3; ++a) {
      const Triple dual = lattice().duals[a];
      // A point may lie far out along an open axis.
      const double error = smaller(own_.magnitudes().dot(dual.magnitudes()) * 0x1p-46, 1.0);
      const double fraction = clamp(own_.dot(dual), -2.0, 2.0),
                   reach = 0.5 + lattice().reach[a] + error;
      first[a] = static_cast<int>(std::ceil(fraction - reach));
      last[a] = static_cast<int>(std::floor(fraction + reach));
    }
    for (at[0] = first[0]; at[0] <= last[0]; ++at[0]) {
      for (at[1] = first[1]; at[1] <= last[1]; ++at[1]) {
        for (at[2] = first[2]; at[2] <= last[2]; ++at[2]) {
          step_ = lattice().moved({}, at);
          translation_ = kNoTranslation + at[0] * 65536 + at[1] * 256 + at[2];
          visit<Tree<double, 3>::kMaxLevels - 1>(lanes, 0);
        }
      }
    }
  }

  JAXKNN_PORTABLE void write(int slot, const Image& image) const {
    const Search& s = c_.s;
    const int64_t at = int64_t{index_} * s.width + slot;
    uint32_t index = image.index;
    double distance = kEmptyDistance;
    Triple vector = {};
    int shift[3] = {};
    if (index != kNoIndex) {
      JAXKNN_UNROLL
      for (int a = 0; a < 3; ++a)
        shift[a] = static_cast<int>(image.translation >> 8 * (2 - a) & 255) - 128;
      const Triple step = lattice().moved({}, shift), other = wrapped(index);
      const Atom from = atom(index_), to = atom(index);
      JAXKNN_UNROLL
      for (int a = 0; a < 3; ++a)
        vector.at[a] = other.at[a] - own_.at[a] + step.at[a],
        shift[a] += from.wraps[a] - to.wraps[a];
      distance = image.distance;
    } else if (slot == 0 && atom(index_).is_stranded) {
      index = index_, distance = NAN, vector = {{NAN, NAN, NAN}};
    }
    s.found.at<uint32_t>(entry_)[at] = index;
    c_.write(s.distances, entry_, at, distance);
    JAXKNN_UNROLL
    for (int a = 0; a < 3; ++a) {
      if (a < s.dim && s.shifts) s.shifts.at<int>(entry_)[at * s.dim + a] = shift[a];
      if (a < s.dim && s.vectors) c_.write(s.vectors, entry_, at * s.dim + a, vector.at[a]);
    }
  }

  JAXKNN_PORTABLE void write_count(int64_t count) const {
    if (atom(index_).is_stranded || count > INT32_MAX) count = INT32_MAX;
    if (c_.s.counts) c_.s.counts.at<int>(entry_)[index_] = static_cast<int>(count);
  }

 private:
  static constexpr uint32_t kNoTranslation = 0x808080;

  JAXKNN_PORTABLE const Lattice& lattice() const {
    return c_.lattices[int64_t{entry_} * c_.s.cell_count + segment_];
  }
  JAXKNN_PORTABLE Triple wrapped(int index) const {
    return c_.wrapped[int64_t{entry_} * c_.s.point_count + index];
  }
  JAXKNN_PORTABLE Atom atom(int index) const {
    return c_.atoms[int64_t{entry_} * c_.s.point_count + index];
  }

  // It rises with the coordinate, so it bounds a box's points as computed.
  JAXKNN_PORTABLE double side(const double* point, int a) const {
    return point[a * kFan] - own_.at[a] + step_.at[a];
  }

  // Goes through the children, on `kLevel`, of one parent.
  template <int kLevel, class Lanes>
  JAXKNN_PORTABLE void visit(Lanes& lanes, int parent) const {
    constexpr int kBits = kFanBits * (kLevel + 1);
    uint32_t near = 1u << (home_.begin >> kBits) % kFan;
    if (home_.begin >> kBits != (home_.end - 1) >> kBits) {
      const double* const boxes = trees_.boxes + int64_t{entry_} * 6 * trees_.nodes +
                                  (trees_.starts[kLevel] / kFan + parent) * 6 * kFan;
      near = lanes.ballot([&](int i) {
        const auto gap = [&](int a) {
          return greatest(greatest(side(boxes + i, a), -side(boxes + 3 * kFan + i, a)), 0.0);
        };
        return home_.overlaps(kLevel, parent * kFan + i) & (measure<false, 3>(gap) <= limit_);
      });
    }
    for (; near != 0; near &= near - 1) {
      const int child = parent * kFan + lanes.lowest(near);
      if constexpr (kLevel == 0) {
        visit_leaf(lanes, child * kFan);
      } else {
        visit<kLevel - 1>(lanes, child);
      }
    }
  }

  template <class Lanes>
  JAXKNN_PORTABLE void visit_leaf(Lanes& lanes, int first) const {
    const double* const points = cloud_.point<3>(first);
    const auto squared = [&](int i) {
      return measure<false, 3>([&](int a) { return side(points + i, a); });
    };
    const uint32_t near =
        lanes.ballot([&](int i) { return home_.overlaps(-1, first + i) & (squared(i) <= limit_); });
    if (near == 0) return;
    lanes.offer(near, [&](int i) {
      const double exact = std::sqrt(squared(i));
      const double distance = c_.s.narrow ? static_cast<float>(exact) : exact;
      const uint32_t index = cloud_.indices[first + i];
      const bool is_self = index == index_ && translation_ == kNoTranslation;
      return Image{distance, distance <= radius_ && !is_self ? index : kNoIndex, translation_};
    });
  }

  const Crystals& c_;
  const Tree<double, 3>& trees_;
  const int entry_;
  const Cloud<double> cloud_;
  const uint32_t index_, segment_;
  const double radius_, limit_;  // the latter is squared, and a little more
  const Triple own_;
  Home home_;
  Triple step_;  // of the translation at hand
  uint32_t translation_;
};

}  // namespace jaxknn
