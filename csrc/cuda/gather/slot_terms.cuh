// A pass by key with no dot products, for bfloat16 rows that are long beside their lists. The pass
// by query leaves each slot's p and ds, rounded as the tensor cores would take them, and each row's
// excess in place of its delta. Then
//
//   dk = scale * sum of (ds - p excess) q,   dv = sum of p do
//
// It has the lanes of attention.cuh, and no shared memory.
#pragma once

#include "cuda/gather/dot_terms.cuh"

namespace jaxknn::gpu {

template <class L>
inline constexpr bool kMayLeaveTerms =
    std::is_same_v<typename L::Element, BFloat16> && L::kHasPlain && L::kTerms == TermKind::kNone;

// Where the pass by query leaves one row's. The weight's sign tells whether it is dropped, and a
// hidden slot's word is 0.
template <class L>
class SlotWords {
 public:
  template <bool kPlain>
  JAXKNN_DEVICE SlotWords(const Place<L, kPlain>& at, const Job<L>& job, int query) {
    if constexpr (kMayLeaveTerms<L>) {
      const Operand& all = at.p.slot_terms;
      words_ = Column(all.at<uint32_t>(at.entry), at.head, all.token_bytes)
                   .from(query * at.p.pair_stride);
      least_slot_ = kept(all && job.writes_pairs() ? 0 : INT32_MAX);
    }
  }

  JAXKNN_DEVICE void write(const Link& link, float weight, bool is_kept, float d_score) const {
    if (kMayLeaveTerms<L> && link.slot >= least_slot_)
      words_[link.slot] = pack(BFloat16{}, is_kept ? weight : 0 - weight, d_score);
  }

 private:
  Column<uint32_t> words_ = {nullptr, 0, 0};
  int least_slot_ = 0;
};

template <class L>
struct BackwardFromTerms : OneBuild {
  static constexpr Side kSide = Side::kKeys;
  static constexpr int kLeanRegisters = L::registers(80, L::kInFlight == 4 ? 168 : 128);

  struct Numbers {
    uint32_t word;
    float excess;
  };

  static RowSums results(const Problem& p) { return {{p.d_key, p.d_value}, {p.dim, p.value_dim}}; }

  template <class ForEachJob>
  JAXKNN_DEVICE static void run(const Place<L, false>& any, ForEachJob for_each_job) {
    const Problem& p = any.p;
    const Place<L, true> own = {p, any.entry, any.head, any.lanes};  // for what no batch shares
    const auto d_keys = own.rows(p.d_key, p.dim, own.head);
    const auto d_values = own.rows(p.d_value, p.value_dim, own.head);
    const auto queries = any.rows(p.query, p.dim, own.head).hot();
    const auto d_outputs = any.rows(p.d_output, p.value_dim, own.head).hot();
    const auto words = own.template column<uint32_t>(p.slot_terms, own.head);
    const auto row_terms = own.template column<RowTerms<float>>(p.row_terms, own.head);
    const float scale = any.hooks().scale;
    const float gain = any.drops() ? p.mods.weight.gain.template as<float>() : 1;

    for_each_job([&](int token, const auto& links, const Job<L>& job) {
      Sum<L> d_key, d_value;
      const auto read = [&](const Link& link) {
        if (link.token < 0) return Numbers{};
        return Numbers{words[link.token * p.pair_stride + link.slot], row_terms[link.token].delta};
      };
      links.template for_each<L>(read, [&](const Link& link, const Numbers& numbers) {
        Gathered<L> query(queries), d_output(d_outputs);
        gather<L>(numbers.word == 0 ? -1 : link.token, own.lanes, query, d_output);
        const float weight = unpack(BFloat16{}, numbers.word, 0);
        const float excess = numbers.word == 0 ? 0 : numbers.excess;
        query.add_to(d_key, fma(-fabs(weight), excess, unpack(BFloat16{}, numbers.word, 1)));
        d_output.add_to(d_value, max_or_nan(weight, 0.0f));
      });
      d_key.scale(scale), d_value.scale(gain);
      job.finish_key(p, token, d_keys, d_key, d_values, d_value);
    });
  }
};

}  // namespace jaxknn::gpu
