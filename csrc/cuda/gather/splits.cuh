// Cuts very long rows into splits, so that a hub does not keep one warp busy while the rest wait.
//
// Split i is the part of a long row from position i * length in the sorted list of pairs; the
// row's first split also takes what lies before that. A split leaves its sums in a record, and
// merge.cu adds each row's records in a fixed order.
#pragma once

#include "cuda/backend.h"
#include "cuda/gather/layout.cuh"

namespace jaxknn::gpu {

// What a kernel sums over a row. A record holds the numbers, and then up to three rows of features.
struct RowSums {
  static constexpr int kNumbers = 3;
  // With a maximum, the second row holds the winning slots.
  enum class Numbers { kNone, kSoftmax, kLogitSums, kMaximum };

  Operand features[3];
  int dims[3];
  Numbers numbers;
  bool has_columns;  // whether the second are the rows of FeatureColumns
  bool has_means;    // whether the rows are followed by the mean key, which corrects them

  JAXKNN_PORTABLE int columns() const { return dims[0] + dims[1] + dims[2]; }
  JAXKNN_PORTABLE int record_size() const { return kNumbers + columns() * (has_means ? 2 : 1); }
};

template <class Real>
using BitsOf = std::conditional_t<sizeof(Real) == 8, int64_t, int>;

// A record holds a slot in the bits of a number.
template <class Real>
JAXKNN_DEVICE Real slot_as(int slot) {
  return bit_cast<Real>(BitsOf<Real>{slot});
}
template <class Real>
JAXKNN_DEVICE int slot_in(Real number) {
  return static_cast<int>(bit_cast<BitsOf<Real>>(number));
}

// For a row's first split, the row and how many splits it has. For other splits, no splits.
struct SplitLead {
  int token, splits;
};

struct Splits {
  static constexpr int kMinLength = 128;

  Divisor length;
  int longest_whole;  // of the rows that are not cut, and at least `length`
  int count;          // for each batch entry
  int heads;
  int record_size;
  // [batch]: a token whose row is long, if there is one, and else anything. Checking it spares the
  // splits their searches, and needs no launch to clear it.
  int* witnesses;
  SplitLead* leads;  // [batch, count]
  char* records;     // [batch, count, heads, record_size]

  // The shortest splits whose records fit in the problem's workspace.
  static Splits plan(const Problem& p, const RowSums& sums, int heads, int pairs) {
    Splits splits{Divisor(INT32_MAX), INT32_MAX, 0, heads, sums.record_size()};
    const int64_t real_bytes = larger(size_of(p.dtype), 4);
    const int64_t bytes = sizeof(SplitLead) + real_bytes * heads * splits.record_size;
    const int64_t room = (p.workspace.bytes / p.batch.size - 8) / bytes;
    if (room < 2 || pairs <= kMinLength) return splits;
    const int64_t length = larger<int64_t>(ceil_div<int64_t>(pairs, room), kMinLength);
    splits.length = Divisor(static_cast<int>(length));
    // In a large problem, the work on other rows hides a longer one.
    splits.longest_whole =
        static_cast<int>(clamp<int64_t>(int64_t{pairs} * heads >> 15, length, INT32_MAX));
    splits.count = static_cast<int>(ceil_div<int64_t>(pairs, length));
    splits.witnesses = reinterpret_cast<int*>(p.workspace.data);
    splits.leads = reinterpret_cast<SplitLead*>(p.workspace.data) + p.batch.size;
    splits.records = reinterpret_cast<char*>(splits.leads + int64_t{p.batch.size} * splits.count);
    return splits;
  }

  JAXKNN_DEVICE bool is_long(int size) const { return size > longest_whole; }

  template <class G>
  JAXKNN_DEVICE bool any_long(const G& geometry, Side side, const Problem& p, int entry) const {
    const int token = witnesses[entry];
    return in_range(token, side == Side::kQueries ? p.queries : p.keys) &&
           is_long(geometry.ranges(side, p.batch, entry).of(token).size);
  }

  template <class Real>
  JAXKNN_DEVICE Real* record(int entry, int split, int head) const {
    return reinterpret_cast<Real*>(records) +
           ((int64_t{entry} * count + split) * heads + head) * record_size;
  }
};

// The links that a split covers, counted from the start of its token's row. It may have none.
struct Split {
  int token;
  Range links = {};
  SplitLead lead = {};

  template <class G>
  JAXKNN_DEVICE Split(const Splits& splits, const G& geometry, Side side, const Batch& batch,
                      int entry, int index) {
    const auto ranges = geometry.ranges(side, batch, entry);
    const int length = splits.length.value();
    token = ranges.owner(index * length);
    const Range row = ranges.of(token);
    const int start = index * length - row.begin;
    if (!splits.is_long(row.size) || !in_range(start, row.size)) return;
    const int begin = start < length ? 0 : start;
    links = {begin, start + smaller(length, row.size - start) - begin};
    if (start < length) lead = {token, splits.length.quotient(row.size - start - 1) + 1};
  }
};

// What becomes of a thread's work on one (token, head).
template <class L>
struct Job {
  using Real = typename L::Real;

  Lanes lanes;
  bool active;   // lanes past the end of a tile repeat a real token for the warp's shuffles
  Real* record;  // for a split

  JAXKNN_DEVICE bool writes_pairs() const {
    return active && lanes.index < L::kInFlight && lanes.dim_split == 0;
  }

  JAXKNN_DEVICE void write(const Sum<L>& sum, int dim,
                           const Real (&numbers)[RowSums::kNumbers] = {}) const {
    sum.store(record + RowSums::kNumbers, dim, lanes);
    if (lanes.leads()) record[0] = numbers[0], record[1] = numbers[1], record[2] = numbers[2];
  }

  template <class Own>
  JAXKNN_DEVICE void write_second(const Sum<Own>& sum, int first_dim, int dim) const {
    sum.store(record + RowSums::kNumbers + first_dim, dim, lanes);
  }

  // A key's two gradients go to its rows, or to the split's record.
  JAXKNN_DEVICE void finish_key(const Problem& p, int token, const Rows<L>& d_keys,
                                const Sum<L>& d_key, const Rows<L>& d_values,
                                const Sum<L>& d_value) const {
    if (!active) return;
    if (!record) return d_keys.store(token, d_key), d_values.store(token, d_value);
    write(d_key, p.dim), write_second(d_value, p.dim, p.value_dim);
  }
};

void merge_splits(const Problem& p, const Splits& splits, const RowSums& sums, Stream stream);

}  // namespace jaxknn::gpu
