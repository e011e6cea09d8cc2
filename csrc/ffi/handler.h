// The part of the XLA handler that the CPU and CUDA modules share.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <mutex>
#include <string_view>
#include <utility>

#include "ffi/decode.h"
#include "ffi/schema.h"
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
      .template Attrs<ffi::Dictionary>();
}

// Each recorded call's operation, family and reason, until Python takes them.
inline std::mutex records_mutex;
inline std::vector<std::tuple<std::string, std::string, std::string>> records;

inline auto take_records() {
  const std::lock_guard lock(records_mutex);
  return std::exchange(records, {});
}

inline Buffer to_buffer(const ffi::AnyBuffer& buffer) {
  static const std::map<ffi::DataType, DType> dtypes = {{ffi::F32, DType::kFloat32},
                                                        {ffi::F64, DType::kFloat64},
                                                        {ffi::F16, DType::kFloat16},
                                                        {ffi::BF16, DType::kBFloat16},
                                                        {ffi::S32, DType::kInt32}};
  const auto found = dtypes.find(buffer.element_type());
  if (found == dtypes.end()) throw std::invalid_argument("a buffer has an unsupported dtype");
  const auto shape = buffer.dimensions();
  return {found->second, {shape.begin(), shape.end()}, buffer.untyped_data()};
}

template <class Backend, class Context, bool kRecords>
ffi::Error handle(Context context, ffi::RemainingArgs operands, ffi::RemainingRets results,
                  ffi::Dictionary attributes) {
  const auto read = [&](const char* name, auto otherwise) {
    const auto found = attributes.get<decltype(otherwise)>(name);
    return found.has_value() ? found.value() : otherwise;
  };
  if (read("format", int64_t{0}) != kCallFormat) {
    return ffi::Error::InvalidArgument(
        "This function was exported by another version of jaxknn. Export it again with this one.");
  }
  const auto text = [&](const char* name) { return read(name, std::string_view()); };
  Call call{std::string(text("operation")),
            std::string(text("geometry")),
            static_cast<int>(read("batch_rank", int64_t{0})),
            {}};
  // An exception that escapes into XLA crashes the process.
  try {
    std::string_view names = text("names");
    const auto add = [&](const ffi::AnyBuffer& buffer) {
      const std::string_view name = names.substr(0, names.find(' '));
      names.remove_prefix(smaller(name.size() + 1, names.size()));
      call.buffers.emplace(name, to_buffer(buffer));
    };
    for (size_t i = 0; i < operands.size(); ++i) add(operands.get<ffi::AnyBuffer>(i).value());
    for (size_t i = 0; i < results.size(); ++i) add(*results.get<ffi::AnyBuffer>(i).value());
    const Choice choice = dispatch(call, Backend(context));
    if (kRecords) {
      const std::lock_guard lock(records_mutex);
      records.emplace_back(call.operation, choice.name(), choice.reason);
    }
    return ffi::Error::Success();
  } catch (const std::exception& error) {
    return ffi::Error::Internal("jaxknn " + call.operation + ": " + error.what());
  }
}

inline void add_handlers(nanobind::module_& module, XLA_FFI_Handler* plain,
                         XLA_FFI_Handler* recording) {
  module.attr("handler") = nanobind::capsule(reinterpret_cast<void*>(plain));
  module.attr("recording_handler") = nanobind::capsule(reinterpret_cast<void*>(recording));
  module.def("take_records", &take_records);
}

}  // namespace jaxknn
