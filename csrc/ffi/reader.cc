#include "ffi/reader.h"

#include <algorithm>
#include <iterator>
#include <numeric>
#include <sstream>

#include "ffi/schema.h"

namespace jaxknn {
namespace {

const std::map<std::string, Options> kOptions = {{"", Options::kNone},
                                                 {"bias", Options::kBias},
                                                 {"dropout", Options::kDropout},
                                                 {"pair_terms", Options::kPairTerms},
                                                 {"other", Options::kAll}};

std::vector<std::string> words_of(const std::string& text) {
  std::istringstream stream(text);
  return {std::istream_iterator<std::string>(stream), {}};
}

int64_t product_of(Shape::const_iterator first, Shape::const_iterator last) {
  return std::accumulate(first, last, int64_t{1}, std::multiplies());
}

}  // namespace

Reader::Reader(const Call& call) : call(call), batch_shape_(call.batch_rank, 1) {
  require(kOperations.count(call.operation), call.operation, "is not an operation");
  const auto& [operands, outputs, bound] = kOperations.at(call.operation);
  std::vector<std::string> given;
  for (const std::string* list : {&operands, &outputs}) {
    for (const std::string& word : words_of(*list)) {
      const std::string name = word.substr(0, word.find('?'));
      require(has(name) || name != word, name, "is missing");
      if (has(name)) given.push_back(name);
      if (has(name) && list == &outputs) results.push_back(name);
    }
  }
  for (const auto& [name, buffer] : call.buffers) {
    if (name == "workspace" || name == "ballast") continue;  // see _runtime/native.py
    require(std::count(given.begin(), given.end(), name), name,
            "is not a buffer of this operation");
    require(static_cast<int>(buffer.shape.size()) >= call.batch_rank, name, "lacks batch axes");
    for (int axis = 0; axis < call.batch_rank; ++axis) {
      if (buffer.shape[axis] != 1) batch_shape_[axis] = buffer.shape[axis];
    }
  }
  if (std::count(batch_shape_.begin(), batch_shape_.end(), 0)) batch.size = 0;
  for (int axis = call.batch_rank; axis-- > 0 && batch.size > 0;) {
    if (batch_shape_[axis] == 1) continue;
    batch.size = to_int(batch.size * batch_shape_[axis], "the batch");
    batch.extents[batch.rank++] = Divisor(static_cast<int>(batch_shape_[axis]));
  }
  for (const char* name : {"points", "key"}) {
    if (has(name)) dtype = call.buffers.at(name).dtype;
  }
  for (const std::string& name : given) check(name);
}

void Reader::check(const std::string& name) {
  const auto& [type, option, axes] = kBuffers.at(kBuffers.count(name) ? name : name.substr(2));
  const Buffer& buffer = call.buffers.at(name);
  const auto is_float = [&, &type = type] {
    if (type == "column")
      return buffer.dtype == (dtype == DType::kBFloat16 ? dtype : real_of(dtype));
    return (type != "real" && buffer.dtype == dtype) ||
           (type != "feature" && buffer.dtype == real_of(dtype));
  };
  const bool fits = type == "int32" ? buffer.dtype == DType::kInt32 : is_float();
  require(fits, name, "has the wrong dtype");

  const std::vector<std::string> names = words_of(axes);
  const Shape core = core_shape(name);
  require(core.size() == names.size(), name, "has the wrong number of axes");
  // The neighborhood says how long the axes of pairs are.
  const bool has_rows = names.size() > 2 && names[1] == "slots";
  const size_t first = axes == "queries slots heads" ? 3 : has_rows ? 2 : 0;
  for (size_t axis = first; axis < core.size(); ++axis) {
    const int64_t length = std::isdigit(names[axis][0]) ? std::stoi(names[axis]) : core[axis];
    require(extents_.emplace(names[axis], length).first->second == core[axis], name,
            "has the wrong shape");
  }

  const Operand operand = (*this)[name];
  options = options | kOptions.at(option);
  if (operand.shared_axes != 0) options = Options::kAll;
  if (!names.empty() && (names.back() == "dim" || names.back() == "value_dim")) {
    const uintptr_t bits =
        reinterpret_cast<uintptr_t>(operand.data) | core.back() * size_of(dtype) | alignment;
    alignment = static_cast<int>(bits & -bits);
  }
}

bool Reader::is_result(const std::string& name) const {
  return std::count(results.begin(), results.end(), name) != 0;
}

int64_t Reader::entries(const std::string& name) const {
  const Shape& shape = call.buffers.at(name).shape;
  return product_of(shape.begin(), shape.begin() + call.batch_rank);
}

Operand Reader::operator[](const std::string& name) const {
  if (!has(name)) return {};
  const Buffer& found = call.buffers.at(name);
  const Shape core = core_shape(name);
  Operand result;
  result.entry_bytes = size_of(found.dtype) * product_of(core.begin(), core.end());
  if (!core.empty() && core[0] > 0)
    result.token_bytes = static_cast<int>(result.entry_bytes / core[0]);
  if (result.entry_bytes == 0 || batch.size == 0) return result;
  result.data = static_cast<char*>(found.data);
  int bit = 0;
  for (int axis = call.batch_rank; axis-- > 0;) {
    if (batch_shape_[axis] == 1) continue;
    if (found.shape[axis] != batch_shape_[axis]) {
      require(!is_result(name) && found.shape[axis] == 1, name, "has the wrong batch shape");
      result.shared_axes |= 1u << bit;
    }
    ++bit;
  }
  // Shared by the whole batch is the usual case, and needs no division.
  if (bit > 0 && result.shared_axes + 1 == 1u << bit) result.shared_axes = result.entry_bytes = 0;
  return result;
}

Operand Reader::pair_rows(const std::string& name, int rows, int slots) const {
  if (!has(name)) return {};
  const Shape core = core_shape(name);
  require(core[0] == rows && core[1] == slots, name, "has the wrong shape");
  Operand result = (*this)[name];
  result.token_bytes = static_cast<int>(product_of(core.begin() + 2, core.end()) *
                                        size_of(call.buffers.at(name).dtype));
  return result;
}

PairOperand Reader::pairs(const std::string& name, int rows, int slots) const {
  if (!has(name)) return {};
  const Shape core = core_shape(name), whole = {rows, slots, extent("heads")};
  for (int axis = 0; axis < 3; ++axis)
    require(core[axis] == whole[axis] || (core[axis] == 1 && !is_result(name)), name,
            "has the wrong shape");
  PairOperand result{(*this)[name]};
  result.query_stride = core[0] == 1 ? 0 : core[1] * core[2];
  result.slot_stride = core[1] == 1 ? 0 : static_cast<int>(core[2]);
  result.head_stride = core[2] == 1 ? 0 : 1;
  result.narrow = size_of(call.buffers.at(name).dtype) == 2;
  return result;
}

}  // namespace jaxknn
