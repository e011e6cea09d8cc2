// From a Call to a kernel's arguments. Throws std::invalid_argument on any buffer that does not
// fit.
//
// A decoder takes all scratch memory from the arena, so the same code also sizes the workspace.
#pragma once

#include <iosfwd>

#include "common/arena.h"
#include "ffi/reader.h"
#include "geometry/geometry.h"
#include "geometry/match.h"
#include "search/search.h"

namespace jaxknn {

// What attention and matches share.
Problem decode_features(const Reader& in);

AttentionTask decode_attention(const Reader& in, Arena& arena, bool on_gpu);
// Its parts. `words` follow the geometry's kind in the call's attribute.
Geometry decode_geometry(const Reader& in, const Problem& p, const std::string& kind, bool by_key,
                         std::istream& words);
void decode_seals(const Reader& in, AttentionTask& task);
void take_workspace(const Reader& in, AttentionTask& task, int64_t pairs, Arena& arena,
                    bool on_gpu);

MatchTask decode_match(const Reader& in, Arena& arena, bool on_gpu);
Transposition decode_transposition(const Reader& in, Arena& arena, bool on_gpu);
Search decode_search(const Reader& in, bool on_gpu);

// Runs a call on a backend, such as cpu::Backend or gpu::Backend.
template <class Backend>
Choice dispatch(const Call& call, Arena arena, const Backend& backend,
                bool on_gpu = Backend::kIsGpu) {
  const Reader in(call);
  if (call.operation == "transpose")
    return backend.transpose(decode_transposition(in, arena, on_gpu));
  if (in.has("points")) return backend.search(decode_search(in, on_gpu), arena);
  if (in.has("centers")) return backend.match(decode_match(in, arena, on_gpu));
  return backend.attend(decode_attention(in, arena, on_gpu));
}

// With the call's own workspace.
template <class Backend>
Choice dispatch(const Call& call, const Backend& backend) {
  const auto found = call.buffers.find("workspace");
  if (found == call.buffers.end()) return dispatch(call, Arena({}), backend);
  const Buffer& words = found->second;
  require(words.dtype == DType::kInt32 && words.shape.size() == 1, "workspace",
          "is not int32 words");
  return dispatch(call, Arena({static_cast<char*>(words.data), 4 * words.shape[0]}), backend);
}

// From the call's shapes and dtypes alone. Throws if it cannot do with `most_bytes`.
int64_t workspace_bytes(Call call, bool on_gpu, int64_t most_bytes);

}  // namespace jaxknn
