// An index table: every query lists the same number of keys.
#pragma once

#include "common/operand.h"
#include "geometry/link.h"
#include "geometry/ranges.h"

namespace jaxknn {

// Every stored number is checked as it is read, so no content can lead out of bounds.
struct Table {
  Operand indices;      // [queries, slots]
  Operand key_offsets;  // [keys + 1]: each key's range in key_order
  Operand key_order;    // [pairs]: query * slots + slot, sorted by key
  Divisor slots;
  int keys;
  int pairs;

  template <Side kSide>
  static constexpr bool kRagged = kSide == Side::kKeys;

  struct KeysOfQuery {
    const int* indices;
    int size, keys;

    JAXKNN_PORTABLE int fetch(uint32_t slot) const { return indices[slot]; }
    JAXKNN_PORTABLE Link link(int key, int slot) const {
      return {in_range(key, keys) ? key : -1, slot};
    }
  };

  struct QueriesOfKey {
    const int* order;
    int size, pairs;
    Divisor slots;

    JAXKNN_PORTABLE int fetch(uint32_t position) const { return order[position]; }
    JAXKNN_PORTABLE Link link(int pair, int) const {
      const int query = slots.quotient(pair);
      const uint32_t slot = pair - static_cast<uint32_t>(query) * slots.value();
      return {in_range(pair, pairs) ? query : -1, static_cast<int>(slot)};
    }
  };

  JAXKNN_PORTABLE auto keys_of(const Batch& batch, int entry) const {
    const int* table = indices.at<const int>(batch, entry);
    return [this, table](int query) {
      return KeysOfQuery{kept(table + query * slots.value()), slots.value(), keys};
    };
  }

  JAXKNN_PORTABLE auto queries_of(const Batch& batch, int entry) const {
    const int* order = key_order.at<const int>(batch, entry);
    return [this, order, all = ranges(Side::kKeys, batch, entry)](int key) {
      const Range range = all.of(key);
      return QueriesOfKey{kept(order + range.begin), range.size, pairs, slots};
    };
  }

  JAXKNN_PORTABLE Ranges ranges(Side, const Batch& batch, int entry) const {
    return {key_offsets.at<const int>(batch, entry), keys, pairs};
  }
};

}  // namespace jaxknn
