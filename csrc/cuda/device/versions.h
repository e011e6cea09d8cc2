// Versions of CUDA, as 1000 * major + 10 * minor.
#pragma once

namespace jaxknn::gpu {

int toolkit_version();

// The newest that the installed driver runs; 0 without one.
int driver_version();

}  // namespace jaxknn::gpu
