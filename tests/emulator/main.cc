// emulator OPERATION GEOMETRY BATCH_RANK BUFFER...
//
// A BUFFER is "in|out NAME DTYPE EXTENT...". The inputs' bytes come on stdin, and the outputs'
// leave on stdout. The family that ran and its reason go to stderr.
#include <iostream>
#include <list>
#include <sstream>

#include "cuda/backend.h"
#include "ffi/decode.h"

namespace jaxknn::gpu {
void run_planted(const Call& call);
}

extern "C" const char* __asan_default_options() { return "detect_leaks=0:redzone=1024"; }

int main(int count, char** arguments) try {
  jaxknn::Call call{arguments[1], arguments[2], std::stoi(arguments[3]), {}};
  std::list<std::vector<char>> inputs, outputs;
  for (int i = 4; i < count; ++i) {
    std::istringstream words(arguments[i]);
    std::string direction, name, dtype;
    words >> direction >> name >> dtype;
    jaxknn::Buffer buffer{jaxknn::dtype_named(dtype), {}, nullptr};
    int64_t bytes = size_of(buffer.dtype);
    for (int64_t extent; words >> extent; bytes *= extent) buffer.shape.push_back(extent);
    // What a kernel leaves unwritten comes back as NaN or -1.
    auto& memory = (direction == "in" ? inputs : outputs).emplace_back(bytes, '\xff');
    if (direction == "in") std::cin.read(memory.data(), bytes);
    buffer.data = memory.data();
    call.buffers[name] = buffer;
  }

  if (call.operation == "planted") {
    jaxknn::gpu::run_planted(call);
  } else {
    const jaxknn::Choice choice = dispatch(call, jaxknn::gpu::Backend(nullptr));
    std::cerr << choice.name() << ':' << choice.reason;
  }
  for (const auto& memory : outputs) std::cout.write(memory.data(), memory.size());
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
