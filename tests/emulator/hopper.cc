// Barriers in shared memory, and Hopper's TMA unit and matrix products. Each finishes as late as
// it may, so that a missing wait or an early release shows.
#include <deque>
#include <map>

#include "cuda/device/hopper_ptx.cuh"

namespace jaxknn::gpu {
namespace {

struct Barrier {
  int arrivals, missing;
  uint32_t parity = 0;
  std::vector<PendingCopy> copies;
};
std::map<Shared, Barrier> barriers;
std::vector<PendingProduct> products[1024];

bool leads() { return threadIdx.x % 32 == 0; }

Shared swizzled(Shared address, int row_bytes) {
  return address ^ address / 128 % (row_bytes / 16) * 16;
}

// An element of the matrix that a descriptor names. Only rows of 128 bytes are in use.
float element(const PendingProduct& product, uint64_t descriptor, int row, int column) {
  const auto field = [&](int first) {
    return static_cast<Shared>(descriptor >> first & 0x3fff) * 16;
  };
  const Shared address =
      field(0) + column / 64 * field(16) + row / 8 * field(32) + row % 8 * 128 + column % 64 * 2;
  const uint16_t bits = shared_at<uint16_t>(swizzled(address, 128));
  return product.is_float16 ? unpack(Float16{}, bits, 0) : unpack(BFloat16{}, bits, 0);
}

void finish(const PendingProduct& product) {
  const int lane = threadIdx.x % 32, first_row = threadIdx.x % 128 / 32 * 16 + lane / 4;
  float a[2][16];
  if (product.a_words) {
    Words own;
    std::memcpy(&own, product.a_words, sizeof own);
    const auto all = from_all_lanes("wgmma", own);
    for (int i = 0; i < 32; ++i) {
      const int h = i / 16, k = i % 16;
      const uint32_t word = all[lane / 4 * 4 + k % 8 / 2].word[k / 8 * 2 + h];
      a[h][k] =
          product.is_float16 ? unpack(Float16{}, word, k % 2) : unpack(BFloat16{}, word, k % 2);
    }
  } else {
    for (int i = 0; i < 32; ++i)
      a[i / 16][i % 16] = element(product, product.a, first_row + i / 16 * 8, i % 16);
  }
  for (int i = 0; i < product.columns / 4; ++i) {
    const int column = i / 2 * 8 + lane % 4 * 2 + i % 2;
    float* const c = product.c + i / 2 * 4 + i % 2;
    double sums[2] = {product.adds ? c[0] : 0, product.adds ? c[2] : 0};
    for (int k = 0; k < 16; ++k) {
      const double b = product.a_words ? element(product, product.b, k, column)
                                       : element(product, product.b, column, k);
      sums[0] += a[0][k] * b, sums[1] += a[1][k] * b;
    }
    c[0] = static_cast<float>(sums[0]), c[2] = static_cast<float>(sums[1]);
  }
}

}  // namespace

TensorMap make_tensor_map(const MapShape& shape) {
  static std::deque<MapShape> shapes;
  for (int a = 0; a < kMapAxes; ++a) {
    if (shape.spans[a] > MapShape::kMaxSpan || shape.steps[a] > MapShape::kMaxStep ||
        (a > 0 && shape.byte_strides[a] % 16 != 0)) {
      emulator::fail("a tensor map that the driver would refuse");
    }
  }
  TensorMap map;
  const MapShape* const kept = &shapes.emplace_back(shape);
  std::memcpy(map.opaque, &kept, sizeof kept);
  return map;
}

void make_barrier(Shared barrier, int arrivals) { barriers[barrier] = {arrivals, arrivals}; }

void arrive(Shared address) {
  sync_warp();
  Barrier& barrier = barriers.at(address);
  if (--barrier.missing == 0) barrier.missing = barrier.arrivals, barrier.parity ^= 1;
}

void expect_own_copies(Shared barrier) {
  auto &own = pending_copies[threadIdx.x], &all = barriers.at(barrier).copies;
  all.insert(all.end(), own.begin(), own.end());
  own.clear();
}

void wait_for_phase(Shared address, uint32_t parity) {
  sync_warp();
  Barrier& barrier = barriers.at(address);
  emulator::wait_until([&] { return barrier.parity != parity; });
  for (const PendingCopy& copy : barrier.copies) std::memcpy(copy.to, &copy.data, copy.bytes);
  barrier.copies.clear();
  sync_warp();
}

void arrive_and_wait(Shared barrier) {
  const uint32_t parity = barriers.at(barrier).parity;
  arrive(barrier);
  wait_for_phase(barrier, parity);
}

void copy_box(Shared to, const TensorMap& map, const int (&at)[kMapAxes], int bytes,
              Shared barrier) {
  if (!leads()) return;
  const MapShape* shape;
  std::memcpy(&shape, map.opaque, sizeof shape);
  for (int done = 0; done < bytes; done += 16) {
    const char* from = static_cast<const char*>(shape->data);
    bool inside = true;
    int rest = done / 2;
    for (int a = 0; a < kMapAxes; ++a) {
      const int extent = shape->spans[a] / shape->steps[a];
      const int64_t index = at[a] + int64_t{rest % extent} * shape->steps[a];
      inside &= static_cast<uint64_t>(index) < shape->lengths[a];
      from += index * shape->byte_strides[a], rest /= extent;
    }
    if (rest != 0) emulator::fail("more bytes expected than a box has");
    Words& target = shared_at<Words>(swizzled(to + done, 2 * shape->spans[0]));
    barriers.at(barrier).copies.push_back({&target, inside ? load_words(from) : Words{}, 16});
    target = {{~0u, ~0u, ~0u, ~0u}};
  }
}

void start_product(const PendingProduct& product) { products[threadIdx.x].push_back(product); }

void wait_for_products() {
  for (const PendingProduct& product : products[threadIdx.x]) finish(product);
  products[threadIdx.x].clear();
}

}  // namespace jaxknn::gpu
