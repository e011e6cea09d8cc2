// A thread's view of a problem's arrays.
#pragma once

#include "common/problem.h"
#include "cuda/gather/layout.cuh"
#include "geometry/link.h"

namespace jaxknn::gpu {

// One head's per-pair numbers in one batch entry.
template <class T>
class Pairs {
 public:
  using Real = RealOf<T>;

  __device__ __forceinline__ Pairs(const PairOperand& operand, const Batch& batch, int entry,
                                   int head)
      : operand_(operand), data_(operand.at<char>(batch, entry)), head_(head) {}

  // The number of a link of a token on `kSide`. A link whose number is `empty` becomes an empty
  // slot, so that its row is never read.
  template <Side kSide>
  __device__ __forceinline__ Real read(int own_token, Link& link, Real empty) const {
    if (link.token < 0) return empty;
    const int query = kSide == Side::kQueries ? own_token : link.token;
    const int64_t at = operand_.offset(query, link.slot, head_);
    const Real number = is_narrow() ? widen(as<T>()[at]) : as<Real>()[at];
    if (number == empty) link.token = -1;
    return number;
  }

  __device__ __forceinline__ void write(int query, const Link& link, Real number) const {
    if (link.slot < 0) return;
    const int64_t at = operand_.offset(query, link.slot, head_);
    if (is_narrow()) {
      as<T>()[at] = narrow<T>(number);
    } else {
      as<Real>()[at] = number;
    }
  }

 private:
  __device__ __forceinline__ bool is_narrow() const { return sizeof(T) == 2 && operand_.narrow; }

  template <class Stored>
  __device__ __forceinline__ Stored* as() const {
    return reinterpret_cast<Stored*>(data_);
  }

  const PairOperand& operand_;
  char* data_;
  int head_;
};

// What a thread keeps while it goes from token to token: its batch entry, head and columns.
template <class L>
struct Place {
  const Problem& p;
  int entry;
  int head;  // on the kernel's own side
  Lanes lanes;

  __device__ __forceinline__ Rows<L> query_rows(const Operand& array, int dim, int at_head) const {
    return Rows<L>(array.at<typename L::Element>(p.batch, entry), at_head, p.heads, dim, lanes);
  }

  __device__ __forceinline__ Rows<L> key_rows(const Operand& array, int dim, int at_head) const {
    return Rows<L>(array.at<typename L::Element>(p.batch, entry), at_head, p.key_heads, dim, lanes);
  }

  template <class T = typename L::Real>
  __device__ __forceinline__ Column<T> column(const Operand& array, int at_head) const {
    return Column<T>(array.at<T>(p.batch, entry), at_head, p.heads);
  }

  template <class T = typename L::Element>
  __device__ __forceinline__ Pairs<T> pairs(const PairOperand& array, int at_head) const {
    return Pairs<T>(array, p.batch, entry, at_head);
  }

  __device__ __forceinline__ typename L::Real scale() const {
    return *p.scale.at<const typename L::Real>(p.batch, entry);
  }
};

}  // namespace jaxknn::gpu
