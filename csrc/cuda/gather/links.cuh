// Walks a token's row of links, and reads and writes the numbers that belong to its pairs.
#pragma once

#include "common/problem.h"
#include "cuda/gather/layout.cuh"
#include "geometry/geometry.h"

namespace jaxknn::gpu {

template <int kCount>
struct Links {
  int token[kCount];
  int slot[kCount];
  bool dense;
  int left;  // links from the first of these to the end of the row
};

// Calls `body` on a row's links, kCount at a time, until the warp's longest row has ended.
template <int kCount, class Row, class Body>
__device__ __forceinline__ void for_each_links(Row row, Body body, bool whole = false) {
  Links<kCount> links;
  links.left = row.size;
#pragma unroll 1
  for (int steps = warp_max(row.size); steps > 0; steps -= kCount) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const Link link = row.peek(i);
      links.token[i] = link.token;
      links.slot[i] = link.slot;
    }
#ifdef FAST
    bool full = whole;
#pragma unroll
    for (int i = 0; i < kCount; ++i) full &= links.token[i] >= 0;
    if (warp_all(full)) {
      links.dense = true;
#pragma unroll
      for (int i = 0; i < kCount; ++i) __builtin_assume(links.token[i] >= 0);
      body(links);
    } else
#endif
    {
    links.dense = false;
    body(links);
    }
    row.skip(kCount);
    links.left -= kCount;
  }
}

// One head's per-pair numbers in one batch entry.
template <class T>
class Pairs {
 public:
  using Real = RealOf<T>;

  __device__ __forceinline__ Pairs(const PairOperand& operand, const Batch& batch, int entry,
                                   int head)
      : operand_(operand), data_(operand.at<char>(batch, entry)), head_(head) {}

  // Reads the number of each link of a token on `kSide`. A link whose number is `empty` becomes
  // an empty slot, so that its row is never read.
  template <Side kSide, int kCount>
  __device__ __forceinline__ void gather(int own_token, Real empty, Links<kCount>& links,
                                         Real (&values)[kCount]) const {
    const auto read = [&](auto* numbers) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const int query = kSide == Side::kQueries ? own_token : links.token[i];
        const int64_t at = operand_.offset(query, links.slot[i], head_);
        values[i] = links.token[i] < 0 ? empty : widen(numbers[at]);
      }
    };
    with_numbers(read);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (values[i] == empty) links.token[i] = -1;
    }
  }

  // Writes the number of each of a query's slots, the empty ones too.
  template <int kCount>
  __device__ __forceinline__ void scatter(int query, const Links<kCount>& links,
                                          const Real (&values)[kCount]) const {
    with_numbers([&](auto* numbers) {
      using Stored = std::remove_pointer_t<decltype(numbers)>;
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        if (i >= links.left) continue;
        numbers[operand_.offset(query, links.slot[i], head_)] = narrow<Stored>(values[i]);
      }
    });
  }

 private:
  template <class Body>
  __device__ __forceinline__ void with_numbers(Body body) const {
    if (sizeof(T) == 2 && operand_.narrow) return body(reinterpret_cast<T*>(data_));
    body(reinterpret_cast<Real*>(data_));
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
