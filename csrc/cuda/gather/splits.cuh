// Cuts very long rows into pieces, so that a hub does not keep one warp busy while the rest wait.
//
// Piece i is the part of a long row from position i * length in the sorted list of pairs; the
// row's first piece also takes what lies before that. A piece leaves its sums in a record, and
// merge.cu adds each row's records in a fixed order.
#pragma once

#include "common/problem.h"
#include "cuda/backend.h"
#include "cuda/gather/layout.cuh"
#include "geometry/ranges.h"

namespace jaxknn::gpu {

// What a kernel sums over a row: up to two rows of features, and a number. A record holds a
// softmax's total and peak, or a ScaleShare, and then the features.
struct RowSums {
  static constexpr int kNumbers = 3;

  Operand features[2];
  int dims[2];
  Operand number;
  Operand residue;
  bool is_softmax;  // whether the number is the log-sum-exp, and not a ScaleShare

  JAXKNN_PORTABLE int record_size() const { return kNumbers + dims[0] + dims[1]; }
};

// For a row's first piece, the row and how many pieces it has. For other pieces, no pieces.
struct PieceLead {
  int token, pieces;
};

struct Pieces {
  static constexpr int kMinLength = 128;

  Divisor length;
  int count;  // for each batch entry
  int heads;
  int record_size;
  // [batch]: a token whose row is long, if there is one, and else anything. Checking it spares the
  // pieces their searches, and needs no launch to clear it.
  int* witnesses;
  PieceLead* leads;  // [batch, count]
  char* records;     // [batch, count, heads, record_size]

  // The shortest pieces whose records fit in the problem's workspace.
  static Pieces plan(const Problem& p, const RowSums& sums, int heads, int pairs) {
    Pieces pieces{Divisor(INT32_MAX), 0, heads, sums.record_size()};
    const int64_t real_bytes = larger(size_of(p.dtype), 4);
    const int64_t bytes = sizeof(PieceLead) + real_bytes * heads * pieces.record_size;
    const int64_t room = (p.workspace.bytes / p.batch.size - 8) / bytes;
    if (room < 2 || pairs <= kMinLength) return pieces;
    const int64_t length = larger<int64_t>(ceil_div<int64_t>(pairs, room), kMinLength);
    pieces.length = Divisor(static_cast<int>(length));
    pieces.count = static_cast<int>(ceil_div<int64_t>(pairs, length));
    pieces.witnesses = reinterpret_cast<int*>(p.workspace.data);
    pieces.leads = reinterpret_cast<PieceLead*>(p.workspace.data) + p.batch.size;
    pieces.records = reinterpret_cast<char*>(pieces.leads + int64_t{p.batch.size} * pieces.count);
    return pieces;
  }

  __device__ __forceinline__ bool is_long(int size) const { return size > length.value(); }

  template <class G>
  __device__ __forceinline__ bool any_long(const G& geometry, Side side, const Problem& p,
                                           int entry) const {
    const int token = witnesses[entry];
    return in_range(token, side == Side::kQueries ? p.queries : p.keys) &&
           is_long(geometry.ranges(side, p.batch, entry).of(token).size);
  }

  template <class Real>
  __device__ __forceinline__ Real* record(int entry, int piece, int head) const {
    return reinterpret_cast<Real*>(records) +
           ((int64_t{entry} * count + piece) * heads + head) * record_size;
  }
};

// The links that a piece covers, counted from the start of its token's row. It may have none.
struct Piece {
  int token;
  Range links = {};
  PieceLead lead = {};

  template <class G>
  __device__ __forceinline__ Piece(const Pieces& pieces, const G& geometry, Side side,
                                   const Batch& batch, int entry, int index) {
    const auto ranges = geometry.ranges(side, batch, entry);
    const int length = pieces.length.value();
    token = ranges.owner(index * length);
    const Range row = ranges.of(token);
    const int start = index * length - row.begin;
    if (!pieces.is_long(row.size) || !in_range(start, row.size)) return;
    const int begin = start < length ? 0 : start;
    links = {begin, start + smaller(length, row.size - start) - begin};
    if (start < length) lead = {token, pieces.length.quotient(row.size - start - 1) + 1};
  }
};

// What becomes of a thread's work on one (token, head).
template <class L>
struct Job {
  using Real = typename L::Real;

  Lanes lanes;
  bool active;   // lanes past the end of a tile repeat a real token for the warp's shuffles
  Real* record;  // for a piece

  __device__ __forceinline__ bool writes_pairs() const {
    return active && lanes.index < L::kInFlight && lanes.slab == 0;
  }

  __device__ __forceinline__ void write(const Sum<L>& sum, int dim,
                                        const Real (&numbers)[RowSums::kNumbers] = {}) const {
    sum.store(record + RowSums::kNumbers, dim, lanes);
    if (lanes.leads()) record[0] = numbers[0], record[1] = numbers[1], record[2] = numbers[2];
  }

  // A key's two gradients go to its rows, or to the piece's record.
  __device__ __forceinline__ void finish_key(const Problem& p, int token, const Rows<L>& d_keys,
                                             const Sum<L>& d_key, const Rows<L>& d_values,
                                             const Sum<L>& d_value) const {
    if (!active) return;
    if (!record) return d_keys.store(token, d_key), d_values.store(token, d_value);
    write(d_key, p.dim);
    d_value.store(record + RowSums::kNumbers + p.dim, p.value_dim, lanes);
  }
};

void merge_pieces(const Problem& p, const Pieces& pieces, const RowSums& sums, Stream stream);

}  // namespace jaxknn::gpu
