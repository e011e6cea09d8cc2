// From a Call to a kernel's arguments. Throws std::invalid_argument on any buffer that does not
// fit.
#pragma once

#include "common/problem.h"
#include "ffi/call.h"
#include "geometry/geometry.h"
#include "geometry/match.h"
#include "search/search.h"

namespace jaxknn {

class Reader;

// The sizes, the query and the key.
Problem decode_features(const Reader& in, Pass pass);

AttentionTask decode_attention(const Call& call);
MatchTask decode_match(const Call& call);
Transposition decode_transposition(const Call& call);
Search decode_search(const Call& call);

// Runs a call on a backend: cpu::Backend or gpu::Backend.
template <class Backend>
void dispatch(const Call& call, const Backend& backend) {
  if (call.operation == "transpose") return backend.transpose(decode_transposition(call));
  for (const char* name : {"neighbors", "sample", "order"}) {
    if (call.operation == name) return backend.search(decode_search(call));
  }
  for (const char* name : {"match_forward", "match_backward"}) {
    if (call.operation == name) return backend.match(decode_match(call));
  }
  backend.attend(decode_attention(call));
}

}  // namespace jaxknn
