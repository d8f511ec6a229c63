// Each thread takes one head of one packed row at a time, and goes through its queries in blocks.
// A block's scores reach from the first query's window to the last query, so what is masked is
// mostly never computed.

#include <cmath>

#include "kernels/cpu/isa/vector.h"

namespace trimtab::cpu::TRIMTAB_ISA {
namespace {

/// The scratch parts, in the order that ops/workspace.cpp declares them.
enum Part : std::uint8_t {
  kKeys,
  kValues,
  kQueries,
  kResult,
  kScores,
  kDout,
  kDscores,
  kDkeys,
  kDvalues
};

/// One head of one row.
class Task {
 public:
  Task(const Call& call, int64_t index, int thread) : call_(call), thread_(thread) {
    const auto [q, k, v, row_ends] = call.operands<4>();
    dim_ = call.attrs<AttentionAttrs>().head_dim;
    const int64_t row = index / (q.cols / dim_);
    head_ = index % (q.cols / dim_);
    first_ = row == 0 ? 0 : *row_ends.row<std::int32_t>(row - 1);
    length_ = *row_ends.row<std::int32_t>(row) - first_;
    scale_ = 1 / std::sqrt(static_cast<float>(dim_));
    const int64_t shared_head = head_ / (q.cols / k.cols);
    keys_ = widened(k.block(first_, length_, shared_head * dim_, dim_), kKeys);
    values_ = widened(v.block(first_, length_, shared_head * dim_, dim_), kValues);
  }

  void forward() const {
    const auto [q, k, v, row_ends, out, logsumexp] = call_.operands<6>();
    for (int64_t begin = 0; begin < length_; begin += tile::kQueries) {
      const int64_t end = std::min(begin + tile::kQueries, length_);
      const Matrix p = scores(widened(mine(q, begin, end), kQueries), seen(keys_, begin, end));
      for (int64_t i = begin; i < end; ++i) {
        logsumexp.row<float>(first_ + i)[head_] = softmax(keep_visible(p, begin, i), visible(i), 1);
      }
      write_product(p, seen(values_, begin, end), mine(out, begin, end));
    }
  }

  /// Leaves this head's share of the keys' and values' gradients in scratch.
  void backward() const {
    const auto [q, k, v, row_ends, out, logsumexp, dout, dq] = call_.operands<8>();
    const Matrix dkeys = per_head(call_, kDkeys, head_).row_block(first_, length_);
    const Matrix dvalues = per_head(call_, kDvalues, head_).row_block(first_, length_);
    // Going backwards, the last block overwrites the keys that it reaches: all, without a window.
    const int64_t last = (length_ - 1) / tile::kQueries * tile::kQueries;
    for (const Matrix& total : {dkeys, dvalues})
      std::fill_n(total.row<float>(0), first_key(last) * dim_, 0.0F);
    for (int64_t begin = last; begin >= 0; begin -= tile::kQueries) {
      const int64_t end = std::min(begin + tile::kQueries, length_);
      const auto add_product = [&](const Matrix& a, const Matrix& b, const Matrix& total) {
        const Matrix reached = seen(total, begin, end);
        multiply(call_,
                 {a, b, reached, {.transpose_a = true}, end == length_ ? Matrix{} : reached});
      };
      const Matrix queries = widened(mine(q, begin, end), kQueries);
      const Matrix d = widened(mine(dout, begin, end), kDout);
      const Matrix p = scores(queries, seen(keys_, begin, end));
      const Matrix ds = scratch(kDscores).matrix(p.rows, p.cols);
      multiply(call_, {d, seen(values_, begin, end), ds, {.transpose_b = true}});
      for (int64_t i = begin; i < end; ++i) {
        softmax_backward(keep_visible(p, begin, i), keep_visible(ds, begin, i), visible(i),
                         logsumexp.row<float>(first_ + i)[head_]);
      }
      add_product(p, d, dvalues);
      add_product(ds, queries, dkeys);
      write_product(ds, seen(keys_, begin, end), mine(dq, begin, end));
    }
  }

  /// One query head's [tokens, head_dim] of the dkeys or dvalues scratch.
  static Matrix per_head(const Call& call, Part part, int64_t head) {
    const Matrix& q = call.matrices[0];
    const int64_t dim = call.attrs<AttentionAttrs>().head_dim;
    return call.scratch[part].matrix(q.rows * (q.cols / dim), dim).row_block(head * q.rows, q.rows);
  }

 private:
  [[nodiscard]] Scratch scratch(Part part) const {
    return call_.scratch[part].share(thread_, call_.threads);
  }

  /// This head's columns of some of the row's tokens.
  [[nodiscard]] Matrix mine(const Matrix& matrix, int64_t begin, int64_t end) const {
    return matrix.block(first_ + begin, end - begin, head_ * dim_, dim_);
  }

  [[nodiscard]] Matrix widened(const Matrix& block, Part part) const {
    if (block.dtype == DType::F32) return block;
    const Matrix wide = scratch(part).matrix(block.rows, block.cols);
    convert(block, wide);
    return wide;
  }

  /// How many keys a query sees.
  [[nodiscard]] int64_t visible(int64_t query) const {
    const int64_t window = call_.attrs<AttentionAttrs>().window;
    return window > 0 ? std::min(window, query + 1) : query + 1;
  }

  [[nodiscard]] int64_t first_key(int64_t query) const { return query + 1 - visible(query); }

  /// Of a matrix with a row for each key, those that a block of queries sees.
  [[nodiscard]] Matrix seen(const Matrix& keys, int64_t begin, int64_t end) const {
    return keys.row_block(first_key(begin), end - first_key(begin));
  }

  /// Zeroes a query's masked scores in the block from `begin`, and returns the others' start.
  [[nodiscard]] float* keep_visible(const Matrix& block, int64_t begin, int64_t query) const {
    float* row = block.row<float>(query - begin);
    float* start = row + (first_key(query) - first_key(begin));
    std::fill(row, start, 0.0F);
    std::fill(start + visible(query), row + block.cols, 0.0F);
    return start;
  }

  [[nodiscard]] Matrix scores(const Matrix& queries, const Matrix& keys) const {
    const Matrix result = scratch(kScores).matrix(queries.rows, keys.rows);
    multiply(call_, {queries, keys, result, {.transpose_b = true, .alpha = scale_}});
    return result;
  }

  void write_product(const Matrix& a, const Matrix& b, const Matrix& out) const {
    const Matrix wide = out.dtype == DType::F32 ? out : scratch(kResult).matrix(out.rows, out.cols);
    multiply(call_, {a, b, wide});
    if (wide.data != out.data) convert(wide, out);
  }

  /// Turns a query's scores into probabilities, and their gradient into that of its dot products.
  void softmax_backward(float* p, float* ds, int64_t count, float logsumexp) const {
    Vec expected(0);
    for_vectors(count, [&](int64_t j, auto lanes) {
      const Vec probability =
          Vec::set(Vec(0), exp_flushed(load(p + j, lanes) - Vec(logsumexp)), lanes);
      store(p + j, probability, lanes);
      expected = expected + probability * load(ds + j, lanes);
    });
    const Vec mean(sum_lanes(expected));
    const Vec scale(scale_);
    for_vectors(count, [=](int64_t j, auto lanes) {
      store(ds + j, load(p + j, lanes) * (load(ds + j, lanes) - mean) * scale, lanes);
    });
  }

  const Call& call_;
  int thread_;
  int64_t dim_;
  int64_t head_;
  int64_t first_;
  int64_t length_;
  float scale_;
  Matrix keys_;
  Matrix values_;
};

int64_t task_count(const Call& call) { return call.matrices[3].rows * call.matrices[5].cols; }

/// Adds up the shares of the query heads that use each key or value head.
void sum_groups(const Call& call, Part part, const Matrix& out) {
  const int64_t dim = call.attrs<AttentionAttrs>().head_dim;
  const int64_t group = call.matrices[0].cols / out.cols;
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

void attention(const Call& call) {
  parallel_tasks(task_count(call), call.threads,
                 [&](int64_t task, int thread) { Task(call, task, thread).forward(); });
}

void attention_backward(const Call& call) {
  parallel_tasks(task_count(call), call.threads,
                 [&](int64_t task, int thread) { Task(call, task, thread).backward(); });
  sum_groups(call, kDkeys, call.matrices[8]);
  sum_groups(call, kDvalues, call.matrices[9]);
}

}  // namespace

void add_attention_kernels(KernelSet& set) {
  set[OpKind::Attention] = attention;
  set[OpKind::AttentionBackward] = attention_backward;
}

}  // namespace trimtab::cpu::TRIMTAB_ISA
