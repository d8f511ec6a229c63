// Each thread takes one head of one packed row at a time, and goes through its queries in blocks.
// A block's scores reach from the first query's window to the last query, so what is masked is
// mostly never computed.

#include "kernels/attention.h"

#include <cmath>
#include <limits>

#include "core/random.h"
#include "kernels/cpu/isa/panels.h"

namespace trimtab::cpu::TRIMTAB_ISA {
namespace {

/// The score of a key that a query does not see.
constexpr float kMasked = -std::numeric_limits<float>::infinity();

/// One head of one row.
class Task {
 public:
  Task(const AttentionCall& call, int64_t index, int thread)
      : call_(call), parts_(call.scratch.cpu), thread_(thread) {
    dim_ = call.attrs.head_dim;
    const int64_t row = index / (call.q.cols / dim_);
    head_ = index % (call.q.cols / dim_);
    first_ = row == 0 ? 0 : *call.row_ends.row<std::int32_t>(row - 1);
    length_ = *call.row_ends.row<std::int32_t>(row) - first_;
    scale_ = 1 / std::sqrt(static_cast<float>(dim_));
    const int64_t shared_head = head_ / (call.q.cols / call.k.cols);
    keys_ = call.k.block(first_, length_, shared_head * dim_, dim_);
    values_ = call.v.block(first_, length_, shared_head * dim_, dim_);
    queries_ = cpu_tile::queries(length_);
  }

  void forward() const {
    const Panels keys = pack_panels(keys_, /*transposed=*/true, scratch(parts_.keys));
    const Panels values = pack_panels(values_, /*transposed=*/false, scratch(parts_.values));
    for (int64_t begin = 0; begin < length_; begin += queries_) {
      const int64_t end = std::min(begin + queries_, length_);
      const Matrix p = dots(widened(mine(call_.q, begin, end), parts_.queries), keys, begin, scale_,
                            parts_.scores);
      for (int64_t i = begin; i < end; ++i) {
        float* weights = keep_visible(p, begin, i, kMasked);
        call_.logsumexp.row<float>(first_ + i)[head_] = softmax(weights, padded(i), 1);
        drop(weights, i);
      }
      write_product(p, values.from(block_start(begin), 0), mine(call_.out, begin, end));
    }
  }

  /// Leaves this head's share of the keys' and values' gradients in scratch.
  void backward(const Matrix& dout, const Matrix& dq) const {
    const Panels keys = pack_panels(keys_, /*transposed=*/true, scratch(parts_.keys));
    const Panels values = pack_panels(values_, /*transposed=*/true, scratch(parts_.values));
    const Panels key_rows = pack_panels(keys_, /*transposed=*/false, scratch(parts_.key_rows));
    const Matrix dkeys = per_head(call_, parts_.dkeys, head_).row_block(first_, length_);
    const Matrix dvalues = per_head(call_, parts_.dvalues, head_).row_block(first_, length_);
    // Going backwards, the last block overwrites the keys that it reaches: all, without a window.
    const int64_t last = (length_ - 1) / queries_ * queries_;
    for (const Matrix& total : {dkeys, dvalues})
      std::fill_n(total.row<float>(0), block_start(last) * dim_, 0.0F);
    for (int64_t begin = last; begin >= 0; begin -= queries_) {
      const int64_t end = std::min(begin + queries_, length_);
      const auto add_product = [&](const Matrix& a, const Matrix& b, const Matrix& total) {
        multiply_panels(Strips::of(a, /*transposed=*/true),
                        pack_panels(b, /*transposed=*/false, scratch(parts_.block)),
                        total.row_block(block_start(begin), a.cols), 1, /*adding=*/begin != last);
      };
      const Matrix queries = widened(mine(call_.q, begin, end), parts_.queries);
      const Matrix d = widened(mine(dout, begin, end), parts_.dout);
      const Matrix p = dots(queries, keys, begin, scale_, parts_.scores);
      const Matrix ds = dots(d, values, begin, 1, parts_.dscores);
      for (int64_t i = begin; i < end; ++i) {
        float* weights = keep_visible(p, begin, i, kMasked);
        float* dweights = keep_visible(ds, begin, i, 0);
        drop(dweights, i);
        softmax_backward(weights, dweights, padded(i),
                         call_.logsumexp.row<float>(first_ + i)[head_]);
        drop(weights, i);
      }
      add_product(p, d, dvalues);
      add_product(ds, queries, dkeys);
      write_product(ds, key_rows.from(block_start(begin), 0), mine(dq, begin, end));
    }
  }

  /// One query head's [tokens, head_dim] of the dkeys or dvalues scratch.
  static Matrix per_head(const AttentionCall& call, const Scratch& part, int64_t head) {
    const Matrix& q = call.q;
    const int64_t dim = call.attrs.head_dim;
    return part.matrix(q.rows * (q.cols / dim), dim).row_block(head * q.rows, q.rows);
  }

 private:
  [[nodiscard]] Scratch scratch(const Scratch& part) const {
    return part.share(thread_, call_.threads);
  }

  /// This head's columns of some of the row's tokens.
  [[nodiscard]] Matrix mine(const Matrix& matrix, int64_t begin, int64_t end) const {
    return matrix.block(first_ + begin, end - begin, head_ * dim_, dim_);
  }

  [[nodiscard]] Matrix widened(const Matrix& block, const Scratch& part) const {
    if (block.dtype == DType::F32) return block;
    const Matrix wide = scratch(part).matrix(block.rows, block.cols);
    convert(block, wide);
    return wide;
  }

  /// How many keys a query sees.
  [[nodiscard]] int64_t visible(int64_t query) const {
    const int64_t window = call_.attrs.window;
    return window > 0 ? std::min(window, query + 1) : query + 1;
  }

  [[nodiscard]] int64_t first_key(int64_t query) const { return query + 1 - visible(query); }

  /// Its visible keys in whole vectors, which spares the softmax its tails.
  [[nodiscard]] int64_t padded(int64_t query) const { return round_up(visible(query), kLanes); }

  /// The first key among the scores of the block from `begin`.
  [[nodiscard]] int64_t block_start(int64_t begin) const {
    return first_key(begin) / kPanel * kPanel;
  }

  /// Returns where a query's visible scores start in the block from `begin`. The others become
  /// `padding` as far as they share a vector with those, and else zero.
  [[nodiscard]] float* keep_visible(const Matrix& block, int64_t begin, int64_t query,
                                    float padding) const {
    float* row = block.row<float>(query - begin);
    float* start = row + (first_key(query) - block_start(begin));
    std::fill(row, start, 0.0F);
    std::fill(start + visible(query), row + block.cols, 0.0F);
    std::fill(start + visible(query), start + padded(query), padding);
    return start;
  }

  /// Applies any dropout to a query's visible weights, or to their gradient.
  void drop(float* weights, int64_t query) const {
    const float probability = call_.attrs.dropout;
    if (probability == 0) return;
    const float kept = 1 / (1 - probability);
    const std::int32_t threshold = dropout::threshold(probability);
    const std::uint32_t* key = call_.head_keys.row<std::uint32_t>(first_ + query) + 2 * head_;
    const std::uint32_t low = key[0];
    const std::uint32_t high = key[1];
    const auto first = static_cast<std::uint32_t>(first_key(query));
    const int64_t count = padded(query);
    for (int64_t j = 0; j < count; j += kLanes) {
      const std::uint32_t position = first + static_cast<std::uint32_t>(j);
      float mask[kLanes];
#pragma GCC unroll 1  // left a loop, it becomes one vector operation
      for (std::uint32_t lane = 0; lane < kLanes; ++lane)
        mask[lane] = dropout::draw(low, high, position + lane) >= threshold ? kept : 0;
      (Vec::loadu(weights + j) * Vec::loadu(mask)).store(weights + j);
    }
  }

  /// Of each row of the block from `begin` with the keys, or values, that the block sees.
  [[nodiscard]] Matrix dots(const Matrix& block, const Panels& keys, int64_t begin, float scale,
                            const Scratch& part) const {
    const int64_t seen = begin + block.rows - block_start(begin);
    const Matrix result = scratch(part)
                              .matrix(block.rows, cpu_tile::score_stride(seen))
                              .block(0, block.rows, 0, seen);
    multiply_panels(Strips::of(block), keys.from(0, block_start(begin)), result, scale,
                    /*adding=*/false);
    return result;
  }

  void write_product(const Matrix& a, const Panels& b, const Matrix& out) const {
    const Matrix wide =
        out.dtype == DType::F32 ? out : scratch(parts_.block).matrix(out.rows, out.cols);
    multiply_panels(Strips::of(a), b, wide, 1, /*adding=*/false);
    if (wide.data != out.data) convert(wide, out);
  }

  /// Turns a query's scores into probabilities, and their gradient into that of its dot products.
  void softmax_backward(float* p, float* ds, int64_t count, float logsumexp) const {
    Vec expected(0);
    for (int64_t j = 0; j < count; j += kLanes) {
      const Vec probability = exp_flushed(Vec::loadu(p + j) - Vec(logsumexp));
      probability.store(p + j);
      expected = expected + probability * Vec::loadu(ds + j);
    }
    const Vec mean(sum_lanes(expected));
    const Vec scale(scale_);
    for (int64_t j = 0; j < count; j += kLanes)
      (Vec::loadu(p + j) * (Vec::loadu(ds + j) - mean) * scale).store(ds + j);
  }

  const AttentionCall& call_;
  const ops::CpuAttentionParts<Scratch>& parts_;
  int thread_;
  int64_t dim_;
  int64_t head_;
  int64_t first_;
  int64_t length_;
  int64_t queries_;  ///< In a block.
  float scale_;
  Matrix keys_;
  Matrix values_;
};

int64_t task_count(const AttentionCall& call) { return call.row_ends.rows * call.logsumexp.cols; }

/// Adds up the shares of the query heads that use each key or value head.
void sum_groups(const AttentionCall& call, const Scratch& part, const Matrix& out) {
  const int64_t dim = call.attrs.head_dim;
  const int64_t group = call.q.cols / out.cols;
  const int64_t head_size = out.rows * dim;
  const Matrix shares = Task::per_head(call, part, 0);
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

void attention(const AttentionCall& call) {
  parallel_tasks(task_count(call), call.threads,
                 [&](int64_t task, int thread) { Task(call, task, thread).forward(); });
}

void attention_backward(const AttentionBackwardCall& call) {
  const AttentionCall forward = forward_part(call);
  parallel_tasks(task_count(forward), call.threads, [&](int64_t task, int thread) {
    Task(forward, task, thread).backward(call.dout, call.dq);
  });
  sum_groups(forward, call.scratch.cpu.dkeys, call.dk);
  sum_groups(forward, call.scratch.cpu.dvalues, call.dv);
}

}  // namespace

void add_attention_kernels(KernelSet& set) {
  set.add<ops::Attention>(attention);
  set.add<ops::AttentionBackward>(attention_backward);
}

}  // namespace trimtab::cpu::TRIMTAB_ISA
