// A call's neighborhood, and the seals on its arrays.
#include <istream>

#include "ffi/decode.h"

namespace jaxknn {
namespace {

// As in jaxknn/_base/checks.py.
constexpr int64_t kMaxAxis = 1 << 30, kMaxSlots = 1 << 24;

Table decode_table(const Reader& in, const Problem& p, bool by_key) {
  const int slots = in.count("slots"), pairs = to_int(int64_t{p.queries} * slots, "the table");
  in.expect("pairs", pairs);
  Table table = {in.needed("indices"), {}, {}, Divisor(slots), p.keys, pairs};
  if (by_key)
    table.key_offsets = in.needed("key_offsets"), table.key_order = in.needed("key_order");
  return table;
}

// From "blocks" and the two blocks' sizes, and how many runs of queries lie end to end.
Blocks decode_blocks(const Reader& in, const Problem& p, bool by_key, std::istream& words) {
  int query_block = 0, key_block = 0, runs = 0;
  words >> query_block >> key_block >> runs;
  const int slots = in.count("slots");
  require(words && 0 < query_block && 0 < key_block && 0 < runs && p.queries % runs == 0 &&
              int64_t{larger(p.queries, p.keys)} * p.key_heads < kMaxAxis &&
              int64_t{larger(p.queries, key_block)} * slots < kMaxAxis,
          "the blocks", "do not fit their tokens");
  const int run = p.queries / runs, run_blocks = ceil_div(run, query_block);
  const int key_blocks = ceil_div(p.keys, key_block), query_blocks = runs * run_blocks;
  const int pairs = to_int(int64_t{query_blocks} * p.key_heads * slots, "block_indices");
  in.expect("query_blocks", query_blocks), in.expect("pairs", pairs);
  in.expect("key_bounds", key_blocks * p.key_heads + 1);
  Table table = {in.needed("block_indices"), {},   {}, Divisor(slots),
                 key_blocks * p.key_heads,   pairs};
  if (by_key)
    table.key_offsets = in.needed("key_offsets"), table.key_order = in.needed("key_order");
  return {table,
          in["last_keys"],
          Divisor(p.key_heads),
          Divisor(clamp(run, 1, query_block)),
          Divisor(key_block),
          Divisor(run),
          Divisor(run_blocks),
          query_blocks,
          key_blocks,
          p.keys};
}

Edges decode_edges(const Reader& in, const Problem& p, bool by_key) {
  const auto sorted = [&](const std::string& side, const char* others, int tokens) {
    return Edges::Sorted{in.needed(side + "_offsets"), in.needed(side + "_order"),
                         in.needed(others), tokens};
  };
  return {{sorted("query", "sorted_senders", p.queries),
           by_key ? sorted("key", "sorted_receivers", p.keys) : Edges::Sorted{{}, {}, {}, p.keys}},
          in.needed("senders"),
          in.needed("receivers"),
          in.count("pairs")};
}

// From "window" and, for each axis, the arguments of WindowAxis.
Window decode_window(const Reader& in, const Problem& p, std::istream& words) {
  Window window{};
  int64_t queries = 1, keys = 1, slots = 1;
  for (WindowAxis& axis : window.axes) {
    int length = 0, key_length = 0, size = 0, dilation = 0, stride = 0, before = 0;
    bool causal = false, periodic = false, clipped = false;
    words >> length >> key_length >> size >> dilation >> stride >> causal >> periodic >> clipped >>
        before;
    require(words && 0 < stride && stride <= size && (slots *= size) <= kMaxSlots && 0 < dilation &&
                dilation <= key_length && 0 < length && larger(length, key_length) <= kMaxAxis &&
                causal + periodic + clipped <= 1 &&
                (before == size / 2 ||
                 (in_range(before, size) && stride == 1 && (periodic || clipped))),
            "the window", "is not valid");
    axis =
        WindowAxis(length, key_length, size, dilation, stride, causal, periodic, clipped, before);
    const bool is_dense = size == key_length && stride == 1 && !causal && !clipped;
    const bool lengths_fit = in.has("frames") ? int64_t{length} + key_length < 2 * kMaxAxis
                                              : length == key_length || is_dense;
    require(axis.holds_window(key_length) && lengths_fit && !(periodic && length != key_length) &&
                !(periodic && length % (stride * dilation) != 0),
            "the window", "does not fit its grid");
    queries = to_int(queries * length, "the grid"), keys = to_int(keys * key_length, "the grid");
  }
  require(queries == p.queries && keys == p.keys, "the grid", "differs from the arrays'");
  require(in.has("query_labels") == in.has("key_labels"), "query_labels", "come with key_labels");
  window.labels[0] = in["query_labels"], window.labels[1] = in["key_labels"];
  window.frames = in["frames"];
  window.relative = in.has("position_bias");
  window.complete();
  in.expect("offsets", window.offsets);
  return window;
}

// The arrays under each seal, in the order of its rows: as in jaxknn/_neighborhoods/.
using Sealed = std::map<std::string, std::vector<std::string>>;
const Sealed kSealedInTable = {{"key_seal", {"indices", "key_offsets", "key_order"}}};
const Sealed kSealedInEdges = {
    {"query_seal", {"senders", "receivers", "query_offsets", "query_order", "sorted_senders"}},
    {"key_seal", {"key_offsets", "key_order", "sorted_receivers"}}};

// For a pass that reads no order by query.
const Sealed kSealedInEdgesByKey = {{"query_seal", {"senders", "receivers"}},
                                    {"key_seal", kSealedInEdges.at("key_seal")}};

Seal decode_seal(const Reader& in, const Sealed& sealed) {
  Seal seal{};
  seal.batch = in.batch, seal.chunks = in.count("chunks");
  for (const auto& [name, rows] : sealed) {
    for (int row = 0; in.has(name) && row < static_cast<int>(rows.size()); ++row) {
      uint32_t words = 1;
      const Operand array = in.needed(rows[row]);
      for (int64_t length : in.core_shape(rows[row])) words *= length;
      seal.arrays[seal.array_count++] = {array, in[name], words, row};
    }
  }
  for (const std::string& name : in.results) {
    if (const Operand result = in[name]) seal.results[seal.result_count++] = result;
  }
  return seal;
}

// Its length tells the size of its tiles. Its first words seal it to the indices.
Unions decode_unions(const Reader& in, const Problem& p, const Table& table, Seal& seal) {
  seal.chunks = smaller(table.pairs / 4096 + 1, 256);  // as in jaxknn/_neighborhoods/seals.py
  in.expect("chunks", seal.chunks);
  seal.arrays[seal.array_count++] = {table.indices, in["unions"],
                                     static_cast<uint32_t>(table.pairs), 0};
  Unions found = Unions::of(p.queries, p.keys, table.pairs, seal.chunks, 1);
  while (found.start[2] != in.extent("union_words") && found.mask_words < 4)
    found = Unions::of(p.queries, p.keys, table.pairs, seal.chunks, 2 * found.mask_words);
  in.expect("union_words", found.start[2]);
  found.words = in["unions"];
  return found;
}

}  // namespace

Geometry decode_geometry(const Reader& in, const Problem& p, const std::string& kind, bool by_key,
                         std::istream& words) {
  if (kind == "blocks") {
    require(in.has("value") && !in.has("bias") && !in.has("key_seal"), kind,
            "have only fused passes with no bias");
    return decode_blocks(in, p, by_key, words);
  }
  in.expect("query_bounds", p.queries + int64_t{1}), in.expect("key_bounds", p.keys + int64_t{1});
  if (kind == "edges") return decode_edges(in, p, by_key);
  if (kind == "table") return decode_table(in, p, by_key);
  require(kind == "window", kind, "is not a geometry");
  return decode_window(in, p, words);
}

void decode_seals(const Reader& in, AttentionTask& task) {
  const Sealed& in_edges = is_to_keys(task.pass) ? kSealedInEdgesByKey : kSealedInEdges;
  task.seal =
      decode_seal(in, std::holds_alternative<Edges>(task.geometry) ? in_edges : kSealedInTable);
  if (!in.has("unions")) return;
  const Table* const table = std::get_if<Table>(&task.geometry);
  require(table, "unions", "go with a table");
  task.unions = decode_unions(in, task.problem, *table, task.seal);
}

}  // namespace jaxknn
