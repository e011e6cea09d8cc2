// A thread's view of a problem's arrays.
#pragma once

#include "common/problem.h"
#include "cuda/device/column.cuh"
#include "cuda/gather/layout.cuh"
#include "geometry/link.h"

namespace jaxknn::gpu {

// One head's per-pair numbers in one batch entry.
template <class T>
class Pairs {
 public:
  using Real = RealOf<T>;

  JAXKNN_DEVICE Pairs(const PairOperand& operand, char* data, int head, bool present)
      : operand_(operand), data_(data), head_(head), present_(present) {}

  // Starts to read the number of a link of a token on `kSide`; only `number` waits for it.
  template <Side kSide>
  JAXKNN_DEVICE Real fetch(int own_token, const Link& link) const {
    if (!present_ || link.token < 0) return 0;
    const int64_t at =
        operand_.offset(kSide == Side::kQueries ? own_token : link.token, link.slot, head_);
    if constexpr (sizeof(T) == 2) {
      if (is_narrow()) return bit_cast<float>(uint32_t{as<T>()[at].bits});
    }
    return as<Real>()[at];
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

  JAXKNN_DEVICE void write(int query, const Link& link, Real number) const {
    if (!present_ || link.slot < 0) return;
    const int64_t at = operand_.offset(query, link.slot, head_);
    if (is_narrow()) {
      as<T>()[at] = narrow<T>(number);
    } else {
      as<Real>()[at] = number;
    }
  }

 private:
  JAXKNN_DEVICE bool is_narrow() const { return sizeof(T) == 2 && operand_.narrow; }

  template <class Stored>
  JAXKNN_DEVICE Stored* as() const {
    return reinterpret_cast<Stored*>(data_);
  }

  const PairOperand& operand_;
  char* data_;
  int head_;
  bool present_;
};

// A base for kernels that have no build for plain problems.
struct OneBuild {};

// What a thread keeps while it goes from token to token: its batch entry, head and columns.
// If kPlain, the problem is plain, and the key has as many heads as the query or it is by query.
template <class L, bool kPlain>
struct Place {
  const Problem& p;
  int entry;
  int head;  // on the kernel's own side
  Lanes lanes;
  // Whether a tensor-core kernel has been here. Then only rows of features are written again.
  bool redoes = false;

  JAXKNN_DEVICE bool has(const Operand& option) const { return !kPlain && option; }
  JAXKNN_DEVICE int group() const { return kPlain ? 1 : p.group.value(); }

  JAXKNN_DEVICE Rows<L> rows(const Operand& array, int dim, int at_head) const {
    return Rows<L>(data<typename L::Element>(array), at_head, array.token_bytes, dim, lanes);
  }

  template <class T = typename L::Real>
  JAXKNN_DEVICE Column<T> column(const Operand& array, int at_head) const {
    return Column<T>(data<T>(array), at_head, array.token_bytes);
  }

  JAXKNN_DEVICE Pairs<typename L::Element> bias(const PairOperand& array, int at_head) const {
    return {array, data<char>(array), at_head, has(array)};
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

  // The factor of a link's weight in the output.
  JAXKNN_DEVICE typename L::Real dropout(int query, int at_head, const Link& link) const {
    if (!hooks().drops() || link.token < 0) return 1;
    const uint32_t seed = column<uint32_t>(p.dropout_seeds, at_head)[query];
    return hooks().dropout(seed, static_cast<uint32_t>(link.number));
  }

  template <class T>
  JAXKNN_DEVICE T* data(const Operand& array) const {
    return array.at<T, kPlain>(p.batch, entry);
  }
};

}  // namespace jaxknn::gpu
