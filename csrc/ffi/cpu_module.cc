#include <nanobind/nanobind.h>

#include "cpu/backend.h"
#include "ffi/handler.h"

namespace jaxknn {
namespace {

struct PooledBackend : cpu::Backend {
  explicit PooledBackend(ffi::ThreadPool pool)
      : Backend{cpu::Workers(
            static_cast<int>(pool.num_threads()),
            [pool](std::function<void()> task) mutable { pool.Schedule(std::move(task)); })} {}
};

XLA_FFI_DEFINE_HANDLER(kHandler, (handle<PooledBackend, ffi::ThreadPool>),
                       bind_call<ffi::ThreadPool>());

}  // namespace
}  // namespace jaxknn

NB_MODULE(_cpu, module) {
  module.attr("handler") = nanobind::capsule(reinterpret_cast<void*>(jaxknn::kHandler));
  module.attr("jaxlib_version") = JAXKNN_JAXLIB_VERSION;
  module.def("vector_bytes", &jaxknn::cpu::vector_bytes);
  module.def("limit_vector_bytes", &jaxknn::cpu::limit_vector_bytes);
}
