// For each line "keys size dilation stride causal periodic clipped before queries length offset",
// prints two lines of "query slot key bias_index": the links as the rows by query give them, and as
// those by key do.
#include <iostream>

#include "geometry/window.h"

using namespace jaxknn;

template <Side kSide>
void print_links(const Window& window, const int* frame, int tokens) {
  Window relative = window;
  relative.relative = true;
  relative.complete();
  for (int token = 0; token < tokens; ++token) {
    const Window::Row<kSide> row(&window, {}, frame, token), bias_row(&relative, {}, frame, token);
    for (int position = 0; position < row.size; ++position) {
      const Link link = link_at(row, position);
      if (link.token < 0) continue;
      const bool by_query = kSide == Side::kQueries;
      std::cout << (by_query ? token : link.token) << ' ' << link.slot << ' '
                << (by_query ? link.token : token) << ' ' << link_at(bias_row, position).slot
                << ' ';
    }
  }
  std::cout << '\n';
}

int main() {
  int keys, size, dilation, stride, causal, periodic, clipped, before, queries, length, offset;
  for (int count = 0; std::cin >> keys >> size >> dilation >> stride >> causal >> periodic >>
                      clipped >> before >> queries >> length >> offset;) {
    Window window{};
    const int a = count++ % kAxes;
    window.axes[a] = WindowAxis(queries, keys, size, smaller(dilation, keys), stride, causal,
                                periodic, clipped, before);
    int frame[2 * kAxes] = {1, 1, 1};
    frame[a] = length, frame[kAxes + a] = offset;
    if (queries != keys || length != keys || offset != 0)
      window.frames.data = reinterpret_cast<char*>(frame);
    window.complete();
    print_links<Side::kQueries>(window, window.frames.at<int>(0), queries);
    print_links<Side::kKeys>(window, window.frames.at<int>(0), keys);
  }
}
