// Checks a Call against the schema, and hands out its buffers as operands.
#pragma once

#include "common/problem.h"
#include "ffi/call.h"

namespace jaxknn {

inline void require(bool condition, const std::string& subject, const char* fault) {
  if (!condition) throw std::invalid_argument(subject + " " + fault);
}

inline int to_int(int64_t count, const std::string& subject) {
  require(count <= INT32_MAX, subject, "is too large for 32-bit indices");
  return static_cast<int>(count);
}

class Reader {
 public:
  explicit Reader(const Call& call);

  const Call& call;
  Batch batch;
  DType dtype = DType::kFloat32;  // of the features
  Options options = Options::kNone;
  int alignment = 16;

  bool has(const std::string& name) const { return call.buffers.count(name) != 0; }

  // The length of an axis, by its name in the schema; 0 if no buffer has it.
  int64_t extent(const std::string& axis) const {
    return extents_.count(axis) ? extents_.at(axis) : 0;
  }
  int count(const std::string& axis) const { return to_int(extent(axis), axis); }

  // For an axis whose length follows from others.
  void expect(const std::string& axis, int64_t length) const {
    require(!extents_.count(axis) || extent(axis) == length, axis, "has the wrong length");
  }

  // Empty if the call lacks it.
  Operand operator[](const std::string& name) const;

  // For a buffer that the schema lets a call leave out, but not this call.
  Operand needed(const std::string& name) const {
    require(has(name), name, "is missing");
    return (*this)[name];
  }

  // A per-pair array, whose first two axes are the neighborhood's to say.
  PairOperand pairs(const std::string& name, int rows, int slots) const;
  // The same with a row of features for each pair. Its tokens are the flat pairs.
  Operand pair_rows(const std::string& name, int rows, int slots) const;

  // Whether the whole batch has one such array, or none.
  bool is_shared(const std::string& name) const { return !has(name) || entries(name) == 1; }

  // The axes after the batch.
  Shape core_shape(const std::string& name) const {
    const Shape& shape = call.buffers.at(name).shape;
    return {shape.begin() + call.batch_rank, shape.end()};
  }

  std::vector<std::string> results;  // those that the call has

 private:
  void check(const std::string& name);
  bool is_result(const std::string& name) const;
  int64_t entries(const std::string& name) const;

  Shape batch_shape_;
  std::map<std::string, int64_t> extents_;
};

}  // namespace jaxknn
