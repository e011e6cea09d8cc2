#include <nanobind/nanobind.h>

#include "cuda/backend.h"
#include "cuda/built.h"
#include "cuda/device/versions.h"
#include "ffi/handler.h"

namespace jaxknn {
namespace {

XLA_FFI_DEFINE_HANDLER(kHandler, (handle<gpu::Backend, gpu::Stream>),
                       bind_call<ffi::PlatformStream<gpu::Stream>>(),
                       {ffi::Traits::kCmdBufferCompatible});

}  // namespace
}  // namespace jaxknn

NB_MODULE(_cuda, module) {
  module.attr("handler") = nanobind::capsule(reinterpret_cast<void*>(jaxknn::kHandler));
  module.attr("architectures") = JAXKNN_CUDA_ARCHITECTURES;
  module.attr("has_hopper_kernels") = jaxknn::gpu::is_built<jaxknn::BFloat16>("hopper") &&
                                      jaxknn::gpu::is_built<jaxknn::Float16>("hopper");
  module.attr("toolkit_version") = jaxknn::gpu::toolkit_version();
  module.def("driver_version", &jaxknn::gpu::driver_version);
}
