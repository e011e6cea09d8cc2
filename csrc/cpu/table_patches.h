// A table's patches, where heads are grouped and each query picks many of the keys. See patches.h
// for what the members do.
//
// By query, a patch is a run of one group's heads. By key, it is a run of keys, which meets the
// queries of any of them. As with blocks, each (query, head) is a query of its own.
#pragma once

#include "cpu/met.h"

namespace jaxknn::cpu {

struct TablePatching {
  const Table& table;
  int key_heads, group;
  int runs;  // of a group, or of the keys
  int count, slots;

  TablePatching(const Table& table, Problem& p, Side side, int lanes)
      : table(table), key_heads(p.key_heads), group(p.group.value()), slots(table.slots.value()) {
    runs = ceil_div(side == Side::kQueries ? group : p.keys, lanes);
    count = (side == Side::kQueries ? p.queries : 1) * key_heads * runs;
    p.make_heads_tokens();
  }
};

template <class M, Side kSide>
class TablePatch {
 public:
  using V = typename M::V;
  using Ints = typename M::Ints;
  static constexpr bool kByQuery = kSide == Side::kQueries;
  static constexpr int kLanes = M::kWidth;

  TablePatch(const TablePatching& patching, const Batch& batch, int entry, int number, int* token)
      : patching_(patching), key_head_(number / patching.runs % patching.key_heads) {
    const Table& table = patching.table;
    const int first = number % patching.runs * kLanes, group = number / patching.runs;
    listed_ = kByQuery ? table.keys_of(batch, entry)(group / patching.key_heads).indices
                       : table.key_order.at<const int>(batch, entry);
    for (int lane = 0; lane < kLanes; ++lane) {
      const int own = first + lane;
      if constexpr (kByQuery) {
        token[lane] = own < patching.group ? group * patching.group + own : -1;
      } else {
        token[lane] = own < table.keys ? own * patching.key_heads + key_head_ : -1;
        left_[lane] = own < table.keys ? table.ranges(kSide, batch, entry).of(own) : Range{};
      }
    }
  }

  // By key, it uses the lanes' lists up. With one head, a patch is walked only once.
  template <class IsVisible>
  void find_more(Met<M>& met, const typename M::Real*, IsVisible is_visible) {
    const auto add = [&](int other, const Ints& slots) {
      met.token[met.count] = other, met.entry[met.count] = slots;
      met.bias[met.count++] = slots < 0 ? kMinusInfinity<typename M::Real> + V{} : V{};
    };
    if constexpr (kByQuery) {
      for (int& slot = met.next[0]; slot < patching_.slots && met.count < kBlock; ++slot) {
        if (in_range(listed_[slot], patching_.table.keys))
          add(listed_[slot] * patching_.key_heads + key_head_, Ints{} + slot);
      }
    } else {
      for (int& member = met.next[0]; met.count < kBlock; member = (member + 1) % patching_.group) {
        if (member == 0 && !take_query()) return;
        const int other = (query_ * patching_.key_heads + key_head_) * patching_.group + member;
        if (is_visible(other)) add(other, slots_);
      }
    }
  }

  typename M::Words own_slot_parts() const { return typename M::Words{}; }
  typename M::Words slot_parts(const Met<M>& met, int i) const {
    return __builtin_convertvector(met.entry[i], typename M::Words);
  }

 private:
  // Takes the lowest query off the front of each list that has it. A repeat comes up again.
  bool take_query() {
    const Table& table = patching_.table;
    int queries[kLanes], slots[kLanes];
    query_ = INT32_MAX;
    for (int lane = 0; lane < kLanes; ++lane) {
      const Range& left = left_[lane];
      const int pair = left.size > 0 ? listed_[left.begin] : -1;
      queries[lane] = in_range(pair, table.pairs) ? pair : -1;
      if (queries[lane] < 0) continue;
      slots[lane] = table.slots.divide(queries[lane]), query_ = smaller(query_, queries[lane]);
    }
    for (int lane = 0; lane < kLanes; ++lane) {
      slots_[lane] = queries[lane] == query_ ? slots[lane] : -1;
      if (queries[lane] == query_) ++left_[lane].begin, --left_[lane].size;
    }
    return query_ != INT32_MAX;
  }

  const TablePatching& patching_;
  const int key_head_;
  const int* listed_;  // a query's keys, or all pairs by key
  Range left_[kLanes];
  int query_ = 0;
  Ints slots_ = {};  // in which that query has each lane's key, or -1
};

}  // namespace jaxknn::cpu
