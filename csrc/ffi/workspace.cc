// Sizes a call's workspace with a dry run: it takes its scratch memory, and launches nothing.
#include "ffi/decode.h"
#include "search/steps.h"

namespace jaxknn {
namespace {

// As a backend, and as a search's device.
struct DryRun {
  static constexpr bool kHasFilter = true;

  // clang-format off
  template <class... Any> void for_each(const Any&...) const {}
  template <class... Any> void build(const Any&...) const {}
  template <class... Any> void sort(const Any&...) const {}
  template <class... Any> void neighbors(const Any&...) const {}
  template <class... Any> void sample(const Any&...) const {}
  template <class... Any> void images(const Any&...) const {}
  template <class... Any> const bool* filter(const Any&...) const { return nullptr; }
  // clang-format on

  Choice attend(const AttentionTask&) const { return {}; }
  Choice match(const MatchTask&) const { return {}; }
  Choice transpose(const Transposition&) const { return {}; }
  Choice search(const Search& s, const Arena& arena) const {
    return run_search(s, arena, *this), s.method;
  }
};

}  // namespace

int64_t workspace_bytes(Call call, bool on_gpu, int64_t most_bytes) {
  char* const nowhere = reinterpret_cast<char*>(256);  // never read, but null would mean absent
  for (auto& [name, buffer] : call.buffers) buffer.data = nowhere;
  int64_t peak = 0;
  dispatch(call, Arena({nowhere, most_bytes}, &peak), DryRun(), on_gpu);
  return peak;
}

}  // namespace jaxknn
