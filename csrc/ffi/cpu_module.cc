#include <nanobind/stl/map.h>

#include "cpu/backend.h"
#include "cpu/pages.h"
#include "cuda/choice.h"
#include "ffi/handler.h"

namespace jaxknn {
namespace {

struct PooledBackend : cpu::Backend {
  explicit PooledBackend(ffi::ThreadPool pool)
      : Backend{cpu::Workers(
            static_cast<int>(pool.num_threads()),
            [pool](std::function<void()> task) mutable { pool.Schedule(std::move(task)); })} {}
};

template <bool kRecords>
ffi::Error handle_on_cpu(ffi::ThreadPool pool, ffi::RemainingArgs operands,
                         ffi::RemainingRets results, ffi::Dictionary attributes) {
  for (size_t i = 0; i < results.size(); ++i) {
    const ffi::AnyBuffer result = *results.get<ffi::AnyBuffer>(i).value();
    cpu::prefer_huge_pages(result.untyped_data(), result.size_bytes());
  }
  return handle<PooledBackend, ffi::ThreadPool, kRecords>(pool, operands, results, attributes);
}

XLA_FFI_DEFINE_HANDLER(kHandler, handle_on_cpu<false>, bind_call<ffi::ThreadPool>());
XLA_FFI_DEFINE_HANDLER(kRecorder, handle_on_cpu<true>, bind_call<ffi::ThreadPool>());

// Each buffer is its dtype's name and its shape.
int64_t size_workspace(const std::string& operation, const std::string& geometry, int batch_rank,
                       const std::map<std::string, std::tuple<std::string, Shape>>& buffers,
                       bool on_gpu, int64_t most_bytes) {
  Call call{operation, geometry, batch_rank, {}};
  for (const auto& [name, type] : buffers)
    call.buffers[name] = {dtype_named(std::get<0>(type)), std::get<1>(type), nullptr};
  return workspace_bytes(call, on_gpu, most_bytes);
}

}  // namespace
}  // namespace jaxknn

// It plans for the GPU too, since lowering needs no CUDA build.
NB_MODULE(_cpu, module) {
  jaxknn::add_handlers(module, jaxknn::kHandler, jaxknn::kRecorder);
  module.attr("call_format") = jaxknn::kCallFormat;
  module.attr("buffers") = jaxknn::kBuffers;
  module.attr("operations") = jaxknn::kOperations;
  module.attr("fixed_workspace") = jaxknn::kFixedWorkspace;
  module.def("workspace_bytes", &jaxknn::size_workspace);
  module.def("gpu_row_multiple", &jaxknn::gpu::row_multiple);
  module.attr("jaxlib_version") = JAXKNN_JAXLIB_VERSION;
  module.def("vector_bytes", &jaxknn::cpu::vector_bytes);
  module.def("limit_vector_bytes", &jaxknn::cpu::limit_vector_bytes);
}
