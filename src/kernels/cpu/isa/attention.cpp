// Each thread takes one head of one packed row at a time. It takes a span of queries against each
// span of keys that they see, so its scratch does not grow with the row. Within those, a block of
// scores reaches from its first query's window to its last query: what is masked is mostly never
// computed.

#include "kernels/attention.h"

#include <cmath>
#include <limits>

#include "kernels/cpu/isa/dropout.h"
#include "kernels/cpu/isa/panels.h"

namespace trimtab::cpu::TRIMTAB_ISA {
namespace {

using cpu_tile::kSpan;

/// The score of a key that a query does not see.
constexpr float kMasked = -std::numeric_limits<float>::infinity();

/// Positions in a row.
struct Range {
  int64_t begin;
  int64_t end;

  [[nodiscard]] int64_t size() const { return end - begin; }

  void for_parts(int64_t most, const auto& body) const {
    for (int64_t i = begin; i < end; i += most) body(Range{i, std::min(i + most, end)});
  }
};

/// One query head's [tokens, head_dim] of the dkeys or dvalues scratch.
Matrix per_head(const AttentionCall& call, const Scratch& part, int64_t head) {
  const int64_t keys = call.k.rows;
  const int64_t dim = call.attrs.head_dim;
  return part.matrix(keys * (call.q.cols / dim), dim).row_block(head * keys, keys);
}

std::array<float, kSpan> row_dots(const Matrix& a, const Matrix& b) {
  std::array<float, kSpan> dots{};
  for_rows(a, [&]<class T>(T, int64_t i) {
    Vec sum(0);
    for_vectors(a.cols, [&](int64_t j, auto lanes) {
      sum = sum + load(a.row<T>(i) + j, lanes) * load(b.row<T>(i) + j, lanes);
    });
    dots[i] = sum_lanes(sum);
  });
  return dots;
}

/// One head of one row. `Weight` is the type in which weights, and their gradients, are multiplied.
template <class Weight>
class Task {
 public:
  Task(const AttentionCall& call, Bf16Method method, int64_t index, int thread)
      : call_(call), parts_(call.scratch.cpu), method_(method), thread_(thread) {
    dim_ = call.attrs.head_dim;
    const int64_t row = index / (call.q.cols / dim_);
    head_ = index % (call.q.cols / dim_);
    const auto part_of = [&](const Matrix& ends) {
      return Range{row == 0 ? 0 : *ends.row<std::int32_t>(row - 1), *ends.row<std::int32_t>(row)};
    };
    const Range queries = part_of(call.row_ends);
    const Range keys = part_of(key_ends_of(call));
    length_ = keys.size();
    asking_ = {length_ - queries.size(), length_};
    first_ = queries.end - length_;
    first_held_ = keys.begin;
    scale_ = static_cast<float>(call.attrs.score_scale());
    const int64_t shared_head = head_ / (call.q.cols / call.k.cols);
    keys_ = call.k.block(first_held_, length_, shared_head * dim_, dim_);
    values_ = call.v.block(first_held_, length_, shared_head * dim_, dim_);
  }

  void forward() const {
    asking_.for_parts(kSpan, [&](Range span) {
      const Matrix sums = zero_sums(span);
      std::array<Softmax, kSpan> softmaxes;
      for_key_spans(span, [&](Range held) {
        const Panels keys = packed(keys_, held, /*transposed=*/true, parts_.keys);
        const Panels values = packed(values_, held, /*transposed=*/false, parts_.values);
        for_blocks(span, held, [&](Range queries, Range seen) {
          const int64_t skipped = seen.begin - held.begin;
          const Matrix p =
              dots(mine(call_.q, queries), keys.from(0, skipped), seen, scale_, parts_.scores);
          for (int64_t i = queries.begin; i < queries.end; ++i) {
            weigh(p.row<float>(i - queries.begin), i, seen, softmaxes[i - span.begin],
                  sums.row<float>(i - span.begin));
          }
          add_product(p, values.from(skipped, 0),
                      sums.row_block(queries.begin - span.begin, queries.size()));
        });
      });
      for (int64_t i = 0; i < span.size(); ++i) {
        const auto [top, total] = softmaxes[i];
        call_.logsumexp.row<float>(first_ + span.begin + i)[head_] = top + std::log(total);
        rescale(sums.row<float>(i), std::isnan(top) ? top : 1 / total);
      }
      convert(sums, mine(call_.out, span));
    });
  }

  /// Leaves this head's share of the keys' and values' gradients in scratch.
  void backward(const Matrix& dout, const Matrix& dq) const {
    const Matrix dkeys = per_head(call_, parts_.dkeys, head_).row_block(first_held_, length_);
    const Matrix dvalues = per_head(call_, parts_.dvalues, head_).row_block(first_held_, length_);
    for (const Matrix& total : {dkeys, dvalues})
      std::fill_n(total.row<float>(0), length_ * dim_, 0.0F);
    asking_.for_parts(kSpan, [&](Range span) {
      const Matrix sums = zero_sums(span);
      const std::array<float, kSpan> means = row_dots(mine(dout, span), mine(call_.out, span));
      for_key_spans(span, [&](Range held) {
        const Panels keys = packed(keys_, held, /*transposed=*/true, parts_.keys);
        const Panels values = packed(values_, held, /*transposed=*/true, parts_.values);
        const Panels key_rows = packed(keys_, held, /*transposed=*/false, parts_.key_rows);
        for_blocks(span, held, [&](Range queries, Range seen) {
          const int64_t skipped = seen.begin - held.begin;
          const Matrix q = mine(call_.q, queries);
          const Matrix d = mine(dout, queries);
          const Matrix p = dots(q, keys.from(0, skipped), seen, scale_, parts_.scores);
          const Matrix ds = dots(d, values.from(0, skipped), seen, 1, parts_.dscores);
          for (int64_t i = queries.begin; i < queries.end; ++i) {
            weigh_backward(p.row<float>(i - queries.begin), ds.row<float>(i - queries.begin), i,
                           seen, means[i - span.begin]);
          }
          add_transposed_product(p, d, dvalues.row_block(seen.begin, seen.size()));
          add_transposed_product(ds, q, dkeys.row_block(seen.begin, seen.size()));
          add_product(ds, key_rows.from(skipped, 0),
                      sums.row_block(queries.begin - span.begin, queries.size()));
        });
      });
      convert(sums, mine(dq, span));
    });
  }

 private:
  /// Of the keys that a query has met so far: the largest score, and the sum of their weights.
  struct Softmax {
    float top = std::numeric_limits<float>::lowest();
    float total = 0;
  };

  [[nodiscard]] Scratch scratch(const Scratch& part) const {
    return part.share(thread_, call_.threads);
  }

  /// This head's columns of some of the row's tokens.
  [[nodiscard]] Matrix mine(const Matrix& matrix, Range tokens) const {
    return matrix.block(first_ + tokens.begin, tokens.size(), head_ * dim_, dim_);
  }

  [[nodiscard]] int64_t first_key(int64_t query) const {
    const int64_t window = call_.attrs.window;
    return window > 0 ? std::max<int64_t>(0, query + 1 - window) : 0;
  }

  void for_key_spans(Range queries, const auto& body) const {
    Range{first_key(queries.begin) / cpu_tile::kWidestPanel * cpu_tile::kWidestPanel, queries.end}
        .for_parts(kSpan, body);
  }

  /// Calls body(queries, keys) for the blocks of scores. Their keys start where a panel does.
  void for_blocks(Range span, Range held, const auto& body) const {
    span.for_parts(cpu_tile::queries(length_), [&](Range queries) {
      const Range seen{std::max(held.begin, first_key(queries.begin) / kPanel * kPanel),
                       std::min(held.end, queries.end)};
      if (seen.size() > 0) body(queries, seen);
    });
  }

  [[nodiscard]] Panels packed(const Matrix& matrix, Range rows, bool transposed,
                              const Scratch& part) const {
    return pack_panels(matrix.row_block(rows.begin, rows.size()), transposed, method_,
                       scratch(part));
  }

  [[nodiscard]] Matrix zero_sums(Range queries) const {
    const Matrix sums = scratch(parts_.sums).matrix(queries.size(), dim_);
    std::fill_n(sums.row<float>(0), queries.size() * dim_, 0.0F);
    return sums;
  }

  void rescale(float* sums, float factor) const {
    for_vectors(dim_, [=](int64_t j, auto lanes) {
      store(sums + j, load(sums + j, lanes) * Vec(factor), lanes);
    });
  }

  /// Of each row of the block with the keys, or values, that it sees. Rows are whole vectors.
  [[nodiscard]] Matrix dots(const Matrix& block, const Panels& keys, Range seen, float scale,
                            const Scratch& part) const {
    const Matrix room = scratch(part).matrix(block.rows, cpu_tile::padded_stride(seen.size()));
    multiply_panels(strips_of(block, /*transposed=*/false, method_, scratch(parts_.strips)), keys,
                    room.block(0, block.rows, 0, round_up(seen.size(), kLanes)), scale,
                    /*adding=*/false);
    return room.block(0, block.rows, 0, seen.size());
  }

  /// Sets what a query does not see in its row of a block.
  void hide(float* row, int64_t query, Range seen, float value) const {
    const int64_t width = round_up(seen.size(), kLanes);
    const auto place = [&](int64_t key) { return std::clamp<int64_t>(key - seen.begin, 0, width); };
    std::fill(row, row + place(first_key(query)), value);
    std::fill(row + place(std::min(query + 1, seen.end)), row + width, value);
  }

  /// Calls `body` with what applies any dropout to a vector of a query's row of a block.
  C10_ALWAYS_INLINE void with_dropout(int64_t query, Range seen, const auto& body) const {
    if (call_.attrs.dropout == 0) {
      body([](const Vec& x, int64_t /*j*/) { return x; });
      return;
    }
    const Mask mask(call_.head_keys.row<std::uint32_t>(first_ + query) + 2 * head_,
                    call_.attrs.dropout);
    body([=](const Vec& x, int64_t j) { return x * mask.at(seen.begin + j); });
  }

  /// Turns a query's scores into weights relative to its largest so far, as its `sums` then are.
  void weigh(float* row, int64_t query, Range seen, Softmax& softmax, float* sums) const {
    cap(row, round_up(seen.size(), kLanes), call_.attrs.softcap);
    hide(row, query, seen, kMasked);
    Vec tops(softmax.top);
    for (int64_t j = 0; j < seen.size(); j += kLanes)
      tops = at::vec::maximum(tops, Vec::loadu(row + j));
    const float top = largest_lane(tops);
    if (softmax.total != 0 && top != softmax.top) {
      const float factor = std::exp(std::max(softmax.top - top, -64.0F));
      softmax.total *= factor;
      rescale(sums, factor);
    }
    Vec total(0);
    with_dropout(query, seen, [&](const auto& dropped) {
      for (int64_t j = 0; j < seen.size(); j += kLanes) {
        const Vec weights = exp_flushed(Vec::loadu(row + j) - Vec(top));
        total = total + weights;
        store(reinterpret_cast<Weight*>(row) + j, dropped(weights, j), kLanes);
      }
    });
    softmax = {top, softmax.total + sum_lanes(total)};
  }

  /// Turns a query's scores into weights, and their gradient into that of its dot products. `mean`
  /// is the weighted one of that gradient.
  void weigh_backward(float* p, float* ds, int64_t query, Range seen, float mean) const {
    const float softcap = call_.attrs.softcap;
    cap(p, round_up(seen.size(), kLanes), softcap);
    hide(p, query, seen, kMasked);
    const Vec logsumexp(call_.logsumexp.row<float>(first_ + query)[head_]);
    const Vec scale(scale_);
    with_dropout(query, seen, [&](const auto& dropped) {
      for (int64_t j = 0; j < seen.size(); j += kLanes) {
        const Vec scores = Vec::loadu(p + j);
        const Vec weights = exp_flushed(scores - logsumexp);
        Vec gradient = weights * (dropped(Vec::loadu(ds + j), j) - Vec(mean)) * scale;
        if (softcap > 0) gradient = gradient * slope_of_cap(scores, softcap);
        store(reinterpret_cast<Weight*>(p) + j, dropped(weights, j), kLanes);
        store(reinterpret_cast<Weight*>(ds) + j, gradient, kLanes);
      }
    });
  }

  /// total += weights b. A weight past the last is zero, and so may complete a pair.
  void add_product(const Matrix& weights, const Panels& b, const Matrix& total) const {
    multiply_panels(
        {weights.row<float>(0), ceil_div(weights.cols, numbers_in_word(method_)), weights.stride},
        b, total, 1, /*adding=*/true);
  }

  void add_transposed_product(const Matrix& weights, const Matrix& b, const Matrix& total) const {
    const Matrix a = std::is_same_v<Weight, float> ? weights : narrowed_in_place(weights);
    multiply_panels(strips_of(a, /*transposed=*/true, method_, scratch(parts_.strips)),
                    pack_panels(b, /*transposed=*/false, method_, scratch(parts_.block)), total, 1,
                    /*adding=*/true);
  }

  const AttentionCall& call_;
  const ops::CpuAttentionParts<Scratch>& parts_;
  Bf16Method method_;
  int thread_;
  int64_t dim_;
  int64_t head_;
  int64_t first_;       ///< Where position 0 would lie among all queries.
  int64_t first_held_;  ///< Where it lies among all keys.
  int64_t length_;
  Range asking_{};  ///< The positions that have a query.
  float scale_;
  Matrix keys_;
  Matrix values_;
};

/// Attention with dropout stays in fp32, as on a GPU.
void for_tasks(const AttentionCall& call, Bf16Method of_set, const auto& body) {
  const Bf16Method method =
      call.attrs.dropout > 0 ? Bf16Method::Widen : method_for(call.q.dtype, call.k.dtype, of_set);
  parallel_tasks(
      call.row_ends.rows * call.logsumexp.cols, call.threads, [&](int64_t task, int thread) {
        method == Bf16Method::Widen ? body(Task<float>(call, method, task, thread))
                                    : body(Task<c10::BFloat16>(call, method, task, thread));
      });
}

/// Adds up the shares of the query heads that use each key or value head.
void sum_groups(const AttentionCall& call, const Scratch& part, const Matrix& out) {
  const int64_t dim = call.attrs.head_dim;
  const int64_t group = call.q.cols / out.cols;
  const int64_t head_size = out.rows * dim;
  const Matrix shares = per_head(call, part, 0);
  for_rows(out, [&]<class T>(T, int64_t i) {
    for (int64_t head = 0; head < out.cols / dim; ++head) {
      const float* in = shares.row<float>(i) + head * group * head_size;
      for_vectors(dim, [&](int64_t j, auto lanes) {
        Vec total = load(in + j, lanes);
        for (int64_t member = 1; member < group; ++member)
          total = total + load(in + member * head_size + j, lanes);
        store(out.row<T>(i) + head * dim + j, total, lanes);
      });
    }
  });
}

void attention(const AttentionCall& call, Bf16Method method) {
  for_tasks(call, method, [](const auto& task) { task.forward(); });
}

void attention_backward(const AttentionBackwardCall& call, Bf16Method method) {
  const AttentionCall forward = forward_part(call);
  for_tasks(forward, method, [&](const auto& task) { task.backward(call.dout, call.dq); });
  sum_groups(forward, call.scratch.cpu.dkeys, call.dk);
  sum_groups(forward, call.scratch.cpu.dvalues, call.dv);
}

}  // namespace

void add_attention_kernels(KernelSet& set) {
  with_method(set.bf16, [&]<Bf16Method kMethod> {
    set.add<ops::Attention>([](const auto& call) { attention(call, kMethod); });
    set.add<ops::AttentionBackward>([](const auto& call) { attention_backward(call, kMethod); });
  });
}

}  // namespace trimtab::cpu::TRIMTAB_ISA
