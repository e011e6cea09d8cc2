// For each line "length size dilation stride causal periodic", prints two lines of
// "query slot key bias_index": the links as the rows by query give them, and as those by key do.
#include <iostream>

#include "geometry/window.h"

using namespace jaxknn;

template <Side kSide>
void print_links(const Window& window, int length) {
  Window relative = window;
  relative.relative = true;
  relative.complete();
  for (int token = 0; token < length; ++token) {
    const Window::Row<kSide> row(&window, {}, token), bias_row(&relative, {}, token);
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
  int length, size, dilation, stride, causal, periodic;
  for (int count = 0; std::cin >> length >> size >> dilation >> stride >> causal >> periodic;) {
    Window window{};
    for (WindowAxis& axis : window.axes) axis = WindowAxis(1, 1, 1, 1, 1, false, false);
    window.axes[count++ % kAxes] =
        WindowAxis(length, length, size, dilation, stride, causal, periodic);
    window.complete();
    print_links<Side::kQueries>(window, length);
    print_links<Side::kKeys>(window, length);
  }
}
