// A thread's view of a problem's arrays.
#pragma once

#include "common/problem.h"
#include "cuda/device/column.cuh"
#include "cuda/device/grid.h"
#include "cuda/gather/layout.cuh"
#include "geometry/link.h"

namespace jaxknn::gpu {

// One head's per-pair numbers in one batch entry.
template <class T>
class Pairs {
 public:
  using Real = RealOf<T>;

  JAXKNN_DEVICE Pairs(const PairOperand& operand, char* data, int head, bool present)
      : operand_(operand), present_(present) {
    first_ = data + head * operand.head_stride * bytes();
  }

  JAXKNN_DEVICE Pairs shifted(int heads) const { return {operand_, first_, heads, present_}; }

  // Those that a token on `kSide` reads.
  template <Side kSide = Side::kQueries>
  JAXKNN_DEVICE Pairs of(int token) const {
    Pairs own = *this;
    if (kSide == Side::kQueries && present_) own.first_ = kept(of_query(token));
    return own;
  }

  // The first of a table's query, which are read once and would each wait for device memory.
  JAXKNN_DEVICE void prefetch(int slots) const {
    const int slot = threadIdx.x % kWarpSize;
    if (slot < slots) gpu::prefetch(in_slot(first_, {0, slot}));
  }

  // Starts to read the number of one of that token's links; only `number` waits for it.
  template <Side kSide = Side::kQueries>
  JAXKNN_DEVICE Real fetch(const Link& link) const {
    if (!present_ || link.token < 0) return 0;
    const char* const at = in_slot(kSide == Side::kQueries ? first_ : of_query(link.token), link);
    if constexpr (sizeof(T) == 2) {
      if (is_narrow()) return bit_cast<float>(uint32_t{reinterpret_cast<const T*>(at)->bits});
    }
    return *reinterpret_cast<const Real*>(at);
  }

  JAXKNN_DEVICE Real number(Real fetched) const {
    if constexpr (sizeof(T) == 2) {
      if (is_narrow()) return unpack(T{}, bit_cast<uint32_t>(fetched), 0);
    }
    return fetched;
  }

  // A link whose number is `empty` becomes an empty slot, so that its row is never read.
  JAXKNN_DEVICE Real number(Real fetched, Link& link, Real empty) const {
    if (!present_) return 0;
    const Real found = number(fetched);
    if (found == empty) link.token = -1;
    return found;
  }

  // For a query.
  JAXKNN_DEVICE void write(const Link& link, Real number) const {
    if (!present_ || link.slot < 0) return;
    if (is_narrow()) {
      *reinterpret_cast<T*>(in_slot(first_, link)) = narrow<T>(number);
    } else {
      *reinterpret_cast<Real*>(in_slot(first_, link)) = number;
    }
  }

 private:
  JAXKNN_DEVICE bool is_narrow() const { return sizeof(T) == 2 && operand_.narrow; }
  JAXKNN_DEVICE int64_t bytes() const { return is_narrow() ? sizeof(T) : sizeof(Real); }

  JAXKNN_DEVICE char* of_query(uint32_t query) const {
    return first_ + query * (operand_.query_stride * bytes());
  }
  JAXKNN_DEVICE char* in_slot(char* row, const Link& link) const {
    return advance(row, link.slot, operand_.slot_stride * bytes());
  }

  const PairOperand& operand_;
  char* first_;
  bool present_;
};

// A base for kernels that have no build for plain problems.
struct OneBuild {};

// What a thread keeps while it goes from token to token: its batch entry, head and columns.
// If kPlain, the problem has no option but the layout's, and the key has as many heads as the query
// or it is by query.
template <class L, bool kPlain>
struct Place {
  const Problem& p;
  int entry;
  int head;  // on the kernel's own side
  Lanes lanes;
  // Whether a tensor-core kernel has been here. Then only rows of features are written again.
  bool redoes = false;

  JAXKNN_DEVICE bool has(const Operand& option) const { return !kPlain && option; }
  JAXKNN_DEVICE bool drops() const {
    return kPlain ? L::kOption == Options::kDropout : p.mods.weight.applies;
  }
  JAXKNN_DEVICE int group() const { return kPlain ? 1 : p.group.value(); }

  JAXKNN_DEVICE Rows<L> rows(const Operand& array, int dim, int at_head) const {
    return Rows<L>(data<typename L::Element>(array), at_head, array.token_bytes, dim, lanes);
  }

  template <class T = typename L::Real>
  JAXKNN_DEVICE Column<T> column(const Operand& array, int at_head) const {
    return Column<T>(data<T>(array), at_head, array.token_bytes);
  }

  JAXKNN_DEVICE Pairs<typename L::Element> bias(const PairOperand& array, int at_head) const {
    if (L::kOption != Options::kBias) return {array, data<char>(array), at_head, has(array)};
    return {array, data<char>(array), at_head, &array == &p.bias || array};
  }

  JAXKNN_DEVICE Pairs<typename L::Element> pairs(int at_head) const {
    return {p.pairs, data<char>(p.pairs), at_head, true};
  }

  // One query's numbers by slot, for an inner loop that knows how they are stored.
  template <class Stored>
  JAXKNN_DEVICE Column<Stored> pairs_of(int query) const {
    Stored* const first = data<Stored>(p.pairs) + p.pairs.offset(query, 0, head);
    return Column<Stored>(kept(first), 0, p.pairs.slot_stride * sizeof(Stored));
  }

  template <bool kBare = kPlain>
  JAXKNN_DEVICE Hooks<Math, typename L::Real, kBare> hooks() const {
    return {p.mods, *data<typename L::Real>(p.scale)};
  }

  // A function from a query to its dropout seed in this head, or a later one.
  JAXKNN_DEVICE auto seeds(int at_head) const {
    return [all = column<uint32_t>(p.dropout_seeds, at_head), drops = drops()](int query,
                                                                               int later = 0) {
      return drops && query >= 0 ? all.shifted(later)[query] : 0;
    };
  }

  // The factor of a link's weight in the output.
  JAXKNN_DEVICE typename L::Real dropout(uint32_t seed, const Link& link) const {
    const Hooks<Math, typename L::Real> all = {p.mods};
    return drops() ? all.dropout(seed, static_cast<uint32_t>(link.number)) : 1;
  }

  template <class T>
  JAXKNN_DEVICE T* data(const Operand& array) const {
    return array.at<T, kPlain>(p.batch, entry);
  }
};

}  // namespace jaxknn::gpu
