// From a Call to a kernel's arguments. Throws std::invalid_argument on any buffer that does not fit.
#pragma once

#include "common/problem.h"
#include "ffi/call.h"
#include "geometry/geometry.h"

namespace jaxknn {

struct Gather {
  Pass pass;
  Problem problem;
  Geometry geometry;
};

Gather decode_gather(const Call& call);
Transposition decode_transposition(const Call& call);

// Runs a call on a backend: cpu::Backend or gpu::Backend.
template <class Backend>
void dispatch(const Call& call, const Backend& backend) {
  if (call.operation == "transpose") return backend.transpose(decode_transposition(call));
  const Gather gather = decode_gather(call);
  backend.gather(gather.pass, gather.problem, gather.geometry);
}

}  // namespace jaxknn
