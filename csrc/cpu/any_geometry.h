// Any geometry behind one type, so that the rarer kernels are compiled once and not for each.
#pragma once

#include <utility>
#include <vector>

#include "geometry/geometry.h"

namespace jaxknn::cpu {

class AnyGeometry {
 public:
  struct Row {
    const Link* links;
    int size;

    int fetch(int) const { return 0; }
    Link link(int, int position) const { return links[position]; }
  };

  // Lists a token's links. It keeps those of two consecutive tokens.
  class Rows {
   public:
    Rows(const Geometry& geometry, Side side, const Batch& batch, int entry)
        : geometry_(geometry), side_(side), batch_(batch), entry_(entry) {}

    __attribute__((noinline)) Row operator()(int token) const {
      std::vector<Link>& links = links_[token % 2];
      const auto list = [&](const auto& row) {
        links.resize(row.size, {-1, -1});
        for (int position = 0; position < row.size; ++position)
          links[position] = link_at(row, position);
      };
      const auto list_in = [&](const auto& kind) {
        if (side_ == Side::kQueries) return list(kind.keys_of(batch_, entry_)(token));
        list(kind.queries_of(batch_, entry_)(token));
      };
      if (std::exchange(tokens_[token % 2], token) != token) std::visit(list_in, geometry_);
      return {links.data(), static_cast<int>(links.size())};
    }

   private:
    const Geometry& geometry_;
    const Side side_;
    const Batch& batch_;
    const int entry_;
    mutable std::vector<Link> links_[2];
    mutable int tokens_[2] = {-1, -1};
  };

  explicit AnyGeometry(const Geometry& geometry) : geometry_(geometry) {}

  Rows keys_of(const Batch& batch, int entry) const {
    return {geometry_, Side::kQueries, batch, entry};
  }
  Rows queries_of(const Batch& batch, int entry) const {
    return {geometry_, Side::kKeys, batch, entry};
  }

 private:
  const Geometry& geometry_;
};

}  // namespace jaxknn::cpu
