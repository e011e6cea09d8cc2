#include "cuda/backend.h"
#include "ffi/handler.h"

namespace jaxknn {
namespace {

XLA_FFI_DEFINE_HANDLER(kHandler, (handle<gpu::Backend, gpu::Stream, false>),
                       bind_call<ffi::PlatformStream<gpu::Stream>>(),
                       {ffi::Traits::kCmdBufferCompatible});
// A CUDA graph would replay the launches without the handler.
XLA_FFI_DEFINE_HANDLER(kRecorder, (handle<gpu::Backend, gpu::Stream, true>),
                       bind_call<ffi::PlatformStream<gpu::Stream>>());

}  // namespace
}  // namespace jaxknn

NB_MODULE(_cuda, module) {
  jaxknn::add_handlers(module, jaxknn::kHandler, jaxknn::kRecorder);
  module.attr("architectures") = JAXKNN_CUDA_ARCHITECTURES;
  module.attr("toolkit_version") = jaxknn::gpu::toolkit_version();
  module.def("driver_version", &jaxknn::gpu::driver_version);
}
