// The part of the XLA handler that the CPU and CUDA modules share.
#pragma once

#include <exception>
#include <string>
#include <string_view>

#include "ffi/decode.h"
#include "xla/ffi/api/ffi.h"

namespace jaxknn {

namespace ffi = xla::ffi;

// One handler serves every target: its attributes say what to do and name the buffers.
template <class Context>
auto bind_call() {
  return ffi::Ffi::Bind()
      .Ctx<Context>()
      .RemainingArgs()
      .RemainingRets()
      .template Attr<std::string_view>("operation")
      .template Attr<std::string_view>("geometry")
      .template Attr<std::string_view>("names")
      .template Attr<int64_t>("batch_rank");
}

inline Buffer to_buffer(const ffi::AnyBuffer& buffer) {
  static const std::map<ffi::DataType, DType> dtypes = {
      {ffi::F32, DType::kFloat32},   {ffi::F64, DType::kFloat64}, {ffi::F16, DType::kFloat16},
      {ffi::BF16, DType::kBFloat16}, {ffi::S32, DType::kInt32},   {ffi::PRED, DType::kBool}};
  const auto found = dtypes.find(buffer.element_type());
  if (found == dtypes.end()) throw std::invalid_argument("a buffer has an unsupported dtype");
  const auto shape = buffer.dimensions();
  return {found->second, {shape.begin(), shape.end()}, buffer.untyped_data()};
}

template <class Backend, class Context>
ffi::Error handle(Context context, ffi::RemainingArgs operands, ffi::RemainingRets results,
                  std::string_view operation, std::string_view geometry, std::string_view names,
                  int64_t batch_rank) {
  // An exception that escapes into XLA crashes the process.
  try {
    Call call{std::string(operation), std::string(geometry), static_cast<int>(batch_rank), {}};
    const auto add = [&](const ffi::AnyBuffer& buffer) {
      const std::string_view name = names.substr(0, names.find(' '));
      names.remove_prefix(smaller(name.size() + 1, names.size()));
      call.buffers.emplace(name, to_buffer(buffer));
    };
    for (size_t i = 0; i < operands.size(); ++i) add(operands.get<ffi::AnyBuffer>(i).value());
    for (size_t i = 0; i < results.size(); ++i) add(*results.get<ffi::AnyBuffer>(i).value());
    dispatch(call, Backend(context));
    return ffi::Error::Success();
  } catch (const std::exception& error) {
    return ffi::Error::Internal("jaxknn " + std::string(operation) + ": " + error.what());
  }
}

}  // namespace jaxknn
