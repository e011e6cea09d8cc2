// An index table: every query lists the same number of keys.
#pragma once

#include "common/operand.h"
#include "geometry/link.h"

namespace jaxknn {

// Every stored number is checked as it is read, so no content can lead out of bounds.
struct Table {
  Operand indices;      // [queries, slots]
  Operand key_offsets;  // [keys + 1]: each key's range in key_order
  Operand key_order;    // [pairs]: query * slots + slot, sorted by key
  Divisor slots;
  int keys;
  int pairs;

  struct KeysOfQuery {
    const int* next;
    int slot, size, keys;

    JAXKNN_PORTABLE Link peek(int ahead) const {
      const int key = ahead < size - slot ? next[ahead] : -1;
      return {in_range(key, keys) ? key : -1, slot + ahead};
    }
    JAXKNN_PORTABLE void skip(int count) { next += count, slot += count; }
  };

  struct QueriesOfKey {
    const int* next;
    int left, size, pairs;
    Divisor slots;

    JAXKNN_PORTABLE Link peek(int ahead) const {
      const int pair = ahead < left ? next[ahead] : -1;
      const int query = slots.quotient(pair);
      const uint32_t slot = pair - static_cast<uint32_t>(query) * slots.value();
      return {in_range(pair, pairs) ? query : -1, static_cast<int>(slot)};
    }
    JAXKNN_PORTABLE void skip(int count) { next += count, left -= count; }
  };

  JAXKNN_PORTABLE auto keys_of(const Batch& batch, int entry) const {
    const int* table = indices.at<const int>(batch, entry);
    return [this, table](int query) {
      return KeysOfQuery{table + query * slots.value(), 0, slots.value(), keys};
    };
  }

  JAXKNN_PORTABLE auto queries_of(const Batch& batch, int entry) const {
    const int* offsets = key_offsets.at<const int>(batch, entry);
    const int* order = key_order.at<const int>(batch, entry);
    return [this, offsets, order](int key) {
      const int begin = smaller(larger(offsets[key], 0), pairs);
      const int size = smaller(larger(offsets[key + 1], begin), pairs) - begin;
      return QueriesOfKey{order + begin, size, size, pairs, slots};
    };
  }
};

}  // namespace jaxknn
