// The best k of the items that one query is offered.
#pragma once

#include <algorithm>
#include <vector>

#include "search/images.h"

namespace jaxknn::cpu {

// A few are kept in order. More wait in no order, and are cut back to k whenever they are twice
// that.
template <class Item>
class Best {
 public:
  Item worst;  // only what comes before it can enter

  explicit Best(int k)
      : k_(k),
        items_(2 * k + (k > kMostInOrder ? kFan : 0)),
        spare_(k > kMostInOrder ? 2 * k : 0) {}

  void start(const Item& limit) { filled_ = 0, worst = k_ == 0 ? Item::least() : limit; }

  bool is_full() const { return filled_ >= k_; }

  void offer(const Item& item) {
    if (!(item < worst)) return;
    if (k_ > kMostInOrder) {
      items_[filled_++] = item;
      if (filled_ == 2 * k_) cut();
      return;
    }
    filled_ = smaller(filled_ + 1, k_);
    insert(item, filled_ - 1);
    if (filled_ == k_) worst = items_[k_ - 1];
  }

  // Leaves the last one in `worst`.
  template <class Answer>
  void write(const Answer& answer) {
    if (filled_ > k_) cut();
    if (k_ > kMostInOrder) sort();
    if (filled_ > 0) worst = items_[filled_ - 1];
    for (int rank = 0; rank < k_; ++rank)
      answer.write(rank, rank < filled_ ? items_[rank] : Item{});
  }

 private:
  static constexpr int kMostInOrder = 32, kMostCounted = 160;

  static float key_of(const Image& image) { return static_cast<float>(image.distance); }
  template <class Real>
  static float key_of(const Candidate<Real>& point) {
    return static_cast<float>(point.squared);
  }

  void insert(const Item item, int place) {
    for (; place > 0 && item < items_[place - 1]; --place) items_[place] = items_[place - 1];
    items_[place] = item;
  }

  // A quickselect whose partition has no branch to mispredict. It leaves ties and runs of bad
  // pivots to the library's.
  void cut() {
    Item *begin = items_.data(), *end = begin + filled_, *const last = begin + k_ - 1;
    Item* const rest = spare_.data();
    for (int round = 0; round < 24 && end - begin > 3; ++round) {
      const int64_t count = end - begin;
      const float a = key_of(*begin), b = key_of(begin[count / 2]), c = key_of(end[-1]);
      const float pivot = clamp(c, smaller(a, b), larger(a, b));
      int64_t less = 0;
      // Comparing ahead keeps each store's address from waiting for a load.
      for (int64_t first = 0; first < count; first += kFan) {
        uint32_t are_less = 0;
        for (int i = 0; i < kFan; ++i)
          are_less |= static_cast<uint32_t>(key_of(begin[first + i]) < pivot) << i;
        for (int64_t i = first; i < smaller(first + kFan, count); ++i, are_less >>= 1)
          begin[less] = rest[i - less] = begin[i], less += are_less & 1;
      }
      std::copy_n(rest, count - less, begin + less);
      if (less == 0) break;
      (begin + less <= last ? begin : end) = begin + less;
    }
    std::nth_element(begin, last, end);
    filled_ = k_, worst = *last;
  }

  // Counting has no branch to mispredict. It leaves only the ties to be put in order.
  void sort() {
    if (filled_ > kMostCounted) return std::sort(items_.begin(), items_.begin() + filled_);
    constexpr int kAtOnce = 16;
    float keys[kMostCounted] = {};
    int ties[kMostCounted] = {};
    for (int i = 0; i < filled_; ++i) keys[i] = key_of(items_[i]);
    for (int first = 0; first < filled_; first += kAtOnce) {
      int ranks[kAtOnce] = {};
      for (int other = 0; other < filled_; ++other) {
        for (int i = 0; i < kAtOnce; ++i) ranks[i] += keys[other] < keys[first + i];
      }
      for (int i = 0; i < smaller(kAtOnce, filled_ - first); ++i)
        spare_[ranks[i] + ties[ranks[i]]++] = items_[first + i];
    }
    for (int i = 0; i < filled_; ++i) insert(spare_[i], i);
  }

  int k_, filled_ = 0;
  std::vector<Item> items_, spare_;
};

}  // namespace jaxknn::cpu
