// Each thread takes one key head of one packed row at a time, with the value heads that share it.
// All is in fp32, and the letters are those of ops/kinds/delta_rule.h. Keys lie above queries in
// one tile, so that one product serves both.

#include "ops/kinds/delta_rule.h"

#include <array>
#include <cmath>

#include "kernels/cpu/isa/panels.h"

namespace trimtab::cpu::TRIMTAB_ISA {
namespace {

constexpr int64_t kChunk = ops::DeltaRuleShape::kChunk;
/// A smaller decay counts as 0: its products would turn denormal, which is very slow.
constexpr float kLeastDecay = 1e-14F;

using PerToken = std::array<float, kChunk>;

float flushed(float decay) { return decay < kLeastDecay ? 0 : decay; }

float dot(const float* a, const float* b, int64_t count) {
  Vec sum(0);
  for_vectors(count,
              [&](int64_t j, auto lanes) { sum = sum + load(a + j, lanes) * load(b + j, lanes); });
  return sum_lanes(sum);
}

/// out = factor in, or with `adding` that much more than it was.
void scale(const float* in, float factor, float* out, int64_t count, bool adding = false) {
  for_vectors(count, [=](int64_t j, auto lanes) {
    const Vec term = load(in + j, lanes) * Vec(factor);
    store(out + j, adding ? term + load(out + j, lanes) : term, lanes);
  });
}

void scale_rows(const Matrix& in, const PerToken& factors, const Matrix& out, float sign = 1) {
  for (int64_t i = 0; i < in.rows; ++i)
    scale(in.row<float>(i), sign * factors[i], out.row<float>(i), in.cols);
}

void clear(const Matrix& tile) {
  for (int64_t i = 0; i < tile.rows; ++i) std::fill_n(tile.row<float>(i), tile.cols, 0.0F);
}

/// Replaces x by the solution of (I + A) y = x, or of that with A transposed. It reads and writes a
/// tile's padding too.
void solve(const Matrix& a, bool transposed, const Matrix& x) {
  constexpr int64_t kVectors = kPanel / kLanes;
  const int64_t start = transposed ? x.rows - 1 : 0;
  const int64_t step = transposed ? -1 : 1;
  const int64_t along = transposed ? a.stride : 1;
  for (int64_t col = 0; col < x.cols; col += kPanel) {
    for (int64_t i = start; i >= 0 && i < x.rows; i += step) {
      const float* factors = transposed ? a.row<float>(0) + i : a.row<float>(i);
      float* row = x.row<float>(i) + col;
      Vec sums[kVectors];
      for (int64_t v = 0; v < kVectors; ++v) sums[v] = Vec::loadu(row + v * kLanes);
      for (int64_t j = start; j != i; j += step) {
        const Vec factor(-factors[j * along]);
        const float* solved = x.row<float>(j) + col;
        for (int64_t v = 0; v < kVectors; ++v)
          sums[v] = at::vec::fmadd(factor, Vec::loadu(solved + v * kLanes), sums[v]);
      }
      for (int64_t v = 0; v < kVectors; ++v) sums[v].store(row + v * kLanes);
    }
  }
}

template <class Call>
class Task {
 public:
  Task(const Call& call, int64_t index, int thread)
      : call_(call), shape_(ops::DeltaRuleShape::of(call)), thread_(thread) {
    const int64_t key_heads = shape_.heads / shape_.group;
    const int64_t row = index / key_heads;
    key_head_ = index % key_heads;
    first_ = row == 0 ? 0 : *call.row_ends.template row<std::int32_t>(row - 1);
    length_ = *call.row_ends.template row<std::int32_t>(row) - first_;
    continues_ = call.first_state && *call.positions.template row<std::int32_t>(0) > 0;
  }

  void forward() {
    goes_on_ = static_cast<bool>(call_.last_state);
    if (continues_) convert(of_group(call_.first_state), states());
    for (int64_t chunk = 0; chunk * kChunk < length_; ++chunk) {
      begin_chunk(chunk, /*with_queries=*/true);
      for (int64_t member = 0; member < shape_.group; ++member) {
        begin_head(member);
        const Matrix read = update_state(/*with_queries=*/true);
        const Matrix out = lower(read);
        if (has_state()) scale_rows(out, from_start_, out);
        multiply(weights_of_pairs(), false, u(), false, out, /*adding=*/has_state());
        convert(out, of_values(call_.out));
      }
    }
    if (goes_on_) convert(states(), of_group(call_.last_state));
  }

  void backward() {
    const int64_t chunks = ceil_div(length_, kChunk);
    if (continues_) convert(of_group(call_.first_state), states());
    for (int64_t chunk = 0; chunk < chunks; ++chunk) {
      begin_chunk(chunk, /*with_queries=*/false);
      for (int64_t member = 0; member < shape_.group; ++member) {
        begin_head(member);
        if (has_state()) convert(state(), kept().row_block(0, shape_.key_dim));
        update_state(/*with_queries=*/false);
        convert(u(), kept().row_block(shape_.key_dim, count_));
      }
    }
    goes_on_ = static_cast<bool>(call_.dstate);
    if (goes_on_) convert(of_group(call_.dstate), states());
    for (int64_t chunk = chunks; chunk-- > 0;) {
      begin_chunk(chunk, /*with_queries=*/true);
      const Matrix dkq = tile(DKeysQueries, 2 * count_, shape_.key_dim);
      const Matrix dpairs = tile(DSharedPairs, 2 * count_, count_);
      clear(dkq);
      clear(dpairs);
      for (int64_t member = 0; member < shape_.group; ++member) {
        begin_head(member);
        backward_of_head(dkq, dpairs);
      }
      multiply(dpairs, false, upper(keys_queries()), false, dkq, /*adding=*/true);
      multiply(dpairs, true, keys_queries(), false, upper(dkq), /*adding=*/true);
      convert(upper(dkq), of_keys(call_.dk));
      convert(lower(dkq), of_keys(call_.dq));
    }
    if (goes_on_)
      continues_ ? convert(states(), of_group(call_.dstate)) : clear(of_group(call_.dstate));
  }

 private:
  /// Where each starts in the scratch, in chunks of rows. The forward has those up to `Spare`.
  enum Tile : std::uint8_t {
    KeysQueries = 0,
    SharedPairs = 2,  ///< K K' above Q K'.
    Read = 4,
    Decays = 6,
    System = 7,  ///< A.
    Solved = 8,  ///< U.
    Spare = 9,
    DKeysQueries = 10,
    DSharedPairs = 12,
    DPairs = 14,
    Carried = 16,
    Decayed = 18,
  };

  [[nodiscard]] Scratch own(const Scratch& part) const {
    return part.share(thread_, call_.threads);
  }
  [[nodiscard]] Matrix tile(Tile which, int64_t rows, int64_t cols) const {
    const int64_t first = which * kChunk;
    return own(call_.scratch.tiles)
        .matrix(first + rows, cpu_tile::padded_stride(shape_.width()))
        .block(first, rows, 0, cols);
  }
  [[nodiscard]] Matrix upper(const Matrix& both) const { return both.row_block(0, count_); }
  [[nodiscard]] Matrix lower(const Matrix& both) const { return both.row_block(count_, count_); }
  [[nodiscard]] Matrix keys_queries() const {
    return tile(KeysQueries, 2 * count_, shape_.key_dim);
  }
  [[nodiscard]] Matrix u() const { return tile(Solved, count_, shape_.value_dim); }
  /// The head's state, and in the second half of the backward its gradient.
  [[nodiscard]] Matrix state() const {
    return states().row_block(head_ % shape_.group * shape_.key_dim, shape_.key_dim);
  }
  [[nodiscard]] Matrix states() const {
    return own(call_.scratch.states).matrix(shape_.group * shape_.key_dim, shape_.value_dim);
  }
  /// The same heads' part of an operand with the states of all.
  [[nodiscard]] Matrix of_group(const Matrix& all) const {
    Matrix part = states();
    part.data = all.row<float>(0) + key_head_ * shape_.group * shape_.state();
    return part;
  }
  /// The state at the chunk's start, above U.
  [[nodiscard]] Matrix kept() const {
    const int64_t rows = shape_.key_dim + kChunk;
    const int64_t first = (chunk_ * shape_.group + head_ % shape_.group) * rows;
    return own(call_.scratch.history).matrix(first + rows, shape_.value_dim).row_block(first, rows);
  }

  [[nodiscard]] Matrix mine(const Matrix& operand, int64_t head, int64_t width) const {
    return operand.block(first_ + chunk_ * kChunk, count_, head * width, width);
  }
  [[nodiscard]] Matrix of_keys(const Matrix& operand) const {
    return mine(operand, key_head_, shape_.key_dim);
  }
  [[nodiscard]] Matrix of_values(const Matrix& operand) const {
    return mine(operand, head_, shape_.value_dim);
  }
  [[nodiscard]] float& of_token(const Matrix& operand, int64_t i) const {
    return operand.row<float>(first_ + chunk_ * kChunk + i)[head_];
  }
  [[nodiscard]] bool has_state() const { return chunk_ > 0 || continues_; }
  [[nodiscard]] bool ends_row() const { return !goes_on_ && (chunk_ + 1) * kChunk >= length_; }

  void multiply(const Matrix& a, bool transpose_a, const Matrix& b, bool transpose_b,
                const Matrix& out, bool adding) const {
    multiply_panels(strips_of(a, transpose_a, Bf16Method::Widen, {}),
                    pack_panels(b, transpose_b, Bf16Method::Widen, own(call_.scratch.panels)), out,
                    1, adding);
  }

  void begin_chunk(int64_t chunk, bool with_queries) {
    chunk_ = chunk;
    count_ = std::min(kChunk, length_ - chunk * kChunk);
    const int64_t rows = with_queries ? 2 * count_ : count_;
    const Matrix kq = keys_queries();
    convert(of_keys(call_.k), upper(kq));
    if (with_queries) convert(of_keys(call_.q), lower(kq));
    multiply(kq.row_block(0, rows), false, upper(kq), true, tile(SharedPairs, rows, count_),
             /*adding=*/false);
  }

  /// Works out D and A. A row of D is the one before it, decayed once more.
  void begin_head(int64_t member) {
    head_ = key_head_ * shape_.group + member;
    const Matrix decays = tile(Decays, count_, kChunk);
    const Matrix pairs = tile(SharedPairs, count_, count_);
    const Matrix a = tile(System, count_, count_);
    Vec latest[kChunk / kLanes];
    for (Vec& part : latest) part = Vec(0);
    float since_start = 1;
    for (int64_t i = 0; i < count_; ++i) {
      const float decay = flushed(std::exp(of_token(call_.log_decay, i)));
      from_start_[i] = since_start = flushed(since_start * decay);
      beta_[i] = of_token(call_.beta, i);
      for (int64_t j = 0; j < kChunk; j += kLanes) {
        Vec& part = latest[j / kLanes];
        part = part * Vec(decay);
        part = Vec::blendv(part, Vec(0), part < Vec(kLeastDecay));
        (part * Vec(beta_[i]) * Vec::loadu(pairs.row<float>(i) + j)).store(a.row<float>(i) + j);
        part = Vec::blendv(part, Vec(1), Vec::arange(static_cast<float>(j - i), 1.0F) == Vec(0));
        part.store(decays.row<float>(i) + j);
      }
    }
    std::copy_n(decays.row<float>(count_ - 1), count_, to_end_.begin());
  }

  /// D Q K'.
  [[nodiscard]] Matrix weights_of_pairs() const {
    const Matrix weights = tile(Spare, count_, count_);
    const Matrix pairs = lower(tile(SharedPairs, 2 * count_, count_));
    const Matrix decays = tile(Decays, count_, count_);
    for (int64_t i = 0; i < count_; ++i) {
      for (int64_t j = 0; j < count_; j += kLanes) {
        (Vec::loadu(pairs.row<float>(i) + j) * Vec::loadu(decays.row<float>(i) + j))
            .store(weights.row<float>(i) + j);
      }
    }
    return weights;
  }

  /// Solves for U, and takes the state to the chunk's end. Returns K S above Q S, of the state at
  /// its start, unless that is the row's.
  Matrix update_state(bool with_queries) const {  // NOLINT(modernize-use-nodiscard)
    const Matrix read = tile(Read, with_queries ? 2 * count_ : count_, shape_.value_dim);
    convert(of_values(call_.v), u());
    if (has_state()) {
      multiply(keys_queries().row_block(0, read.rows), false, state(), false, read,
               /*adding=*/false);
      for (int64_t i = 0; i < count_; ++i)
        scale(read.row<float>(i), -from_start_[i], u().template row<float>(i), read.cols, true);
    }
    scale_rows(u(), beta_, u());
    solve(tile(System, count_, count_), /*transposed=*/false, u());
    if (ends_row()) return read;
    const Matrix decayed = tile(Spare, count_, shape_.value_dim);
    scale_rows(u(), to_end_, decayed);
    float* const all = state().template row<float>(0);
    if (has_state()) scale(all, from_start_[count_ - 1], all, shape_.state());
    multiply(upper(keys_queries()), true, decayed, false, state(), /*adding=*/has_state());
    return read;
  }

  /// Adds to the gradients of K above Q, and of K K' above Q K'.
  void backward_of_head(const Matrix& dkq, const Matrix& dshared) const {
    const Matrix solved = kept().row_block(shape_.key_dim, count_);
    const Matrix keys = upper(keys_queries());
    // The gradients of the system's right side, and below it of the output.
    const Matrix both = tile(Read, 2 * count_, shape_.value_dim);
    const Matrix z = upper(both);
    convert(of_values(call_.dout), lower(both));
    if (!ends_row()) {
      multiply(keys, false, state(), false, z, /*adding=*/false);
      scale_rows(z, to_end_, z);
    }
    multiply(weights_of_pairs(), true, lower(both), false, z, /*adding=*/!ends_row());
    solve(tile(System, count_, count_), /*transposed=*/true, z);
    for (int64_t i = 0; i < count_; ++i)
      of_token(call_.dlog_beta, i) = dot(z.row<float>(i), solved.row<float>(i), z.cols);
    const Matrix dpairs = tile(DPairs, 2 * count_, count_);
    multiply(both, false, solved, true, dpairs, /*adding=*/false);
    scale_rows(z, beta_, z);
    convert(z, of_values(call_.dv));

    PerToken dto_end{};  // as are the next, of the logarithms
    PerToken dfrom_start{};
    if (!ends_row()) {
      const Matrix dkeys = tile(Decayed, count_, shape_.key_dim);
      multiply(solved, false, state(), true, dkeys, /*adding=*/false);
      for (int64_t i = 0; i < count_; ++i) {
        dto_end[i] = to_end_[i] * dot(dkeys.row<float>(i), keys.row<float>(i), keys.cols);
        scale(dkeys.row<float>(i), to_end_[i], dkq.row<float>(i), keys.cols, /*adding=*/true);
      }
    }
    if (has_state()) dfrom_start = through_start(both, dkq);
    through_pairs(dpairs, dshared, dfrom_start, dto_end);
  }

  /// Takes the state's gradient to the chunk's start, and returns that of the logarithm of c.
  [[nodiscard]] PerToken through_start(const Matrix& both, const Matrix& dkq) const {
    const Matrix start = kept().row_block(0, shape_.key_dim);
    const Matrix kq = keys_queries();
    scale_rows(upper(both), from_start_, upper(both), -1);
    scale_rows(lower(both), from_start_, lower(both));
    const Matrix carried = tile(Carried, 2 * count_, shape_.key_dim);
    multiply(both, false, start, true, carried, /*adding=*/false);
    PerToken dfrom_start{};
    for (int64_t i = 0; i < 2 * count_; ++i) {
      dfrom_start[i % count_] += dot(carried.row<float>(i), kq.row<float>(i), kq.cols);
      scale(carried.row<float>(i), 1, dkq.row<float>(i), kq.cols, /*adding=*/true);
    }
    if (!ends_row()) {
      float* const all = state().template row<float>(0);
      scale(all, from_start_[count_ - 1], all, shape_.state());
      dfrom_start[count_ - 1] += dot(all, start.row<float>(0), shape_.state());
    }
    multiply(kq, true, both, false, state(), /*adding=*/!ends_row());
    return dfrom_start;
  }

  /// A token's decay is a factor in each pair that lies across it, and so its gradient is the sum
  /// of theirs. Differences of running sums would lose it where it is small.
  void through_pairs(const Matrix& dpairs, const Matrix& dshared, const PerToken& dfrom_start,
                     PerToken across) const {
    const Matrix shared = tile(SharedPairs, 2 * count_, count_);
    const Matrix decays = tile(Decays, count_, count_);
    float later = 0;
    for (int64_t i = count_; i-- > 0;) {
      const float* decay = decays.row<float>(i);
      const auto add = [&](int64_t row, int64_t count, float factor) {
        for_vectors(count, [&](int64_t j, auto lanes) {
          const Vec d = load(dpairs.row<float>(row) + j, lanes) * load(decay + j, lanes) * factor;
          float* total = dshared.row<float>(row) + j;
          store(total, load(total, lanes) + d, lanes);
          float* sums = across.data() + j;
          store(sums, load(sums, lanes) + d * load(shared.row<float>(row) + j, lanes), lanes);
        });
      };
      add(i, i, -beta_[i]);
      add(count_ + i, i + 1, 1);
      later += dfrom_start[i];
      Vec sum(0);
      for_vectors(i, [&](int64_t j, auto lanes) { sum = sum + load(across.data() + j, lanes); });
      of_token(call_.dlog_decay, i) = later + sum_lanes(sum);
    }
  }

  const Call& call_;
  ops::DeltaRuleShape shape_;
  int thread_;
  int64_t key_head_;
  int64_t first_;
  int64_t length_;
  bool continues_;        ///< From a state that is given.
  bool goes_on_ = false;  ///< The last state is wanted, or has a gradient.
  int64_t chunk_ = 0;
  int64_t count_ = 0;  ///< Of the chunk's tokens.
  int64_t head_ = 0;
  PerToken beta_{};
  PerToken from_start_{};  ///< c.
  PerToken to_end_{};      ///< D's last row.
};

void for_tasks(const auto& call, const auto& body) {
  parallel_tasks(call.row_ends.rows * (call.k.cols / call.attrs.key_dim), call.threads,
                 [&](int64_t index, int thread) { body(Task(call, index, thread)); });
}

float logistic(float x) { return 1 / (1 + std::exp(std::min(-x, 64.0F))); }

void delta_gates(const CallOf<ops::DeltaGates>& call) {
  for_rows(call.a, [&]<class T>(T, int64_t i) {
    for_vectors(call.a.cols, [&](int64_t j, auto lanes) {
      const Vec x = load(call.a.row<T>(i) + j, lanes) + load(call.bias.row<float>(0) + j, lanes);
      const Vec softplus = at::vec::maximum(x, Vec(0)) + exp_flushed(x.abs().neg()).log1p();
      const Vec rate = load(call.log_rate.row<float>(0) + j, lanes).exp();
      store(call.log_decay.row<float>(i) + j, (rate * softplus).neg(), lanes);
      store(call.beta.row<float>(i) + j, sigmoid(load(call.b.row<T>(i) + j, lanes)), lanes);
    });
  });
}

void delta_gates_backward(const CallOf<ops::DeltaGatesBackward>& call) {
  for_column_ranges(call.a, [&]<class T>(T, int64_t first, int64_t count) {
    for (int64_t j = first; j < first + count; ++j) {
      const float rate = std::exp(call.log_rate.row<float>(0)[j]);
      const float bias = call.bias.row<float>(0)[j];
      double dlog_rate = 0;
      double dbias = 0;
      for (int64_t i = 0; i < call.a.rows; ++i) {
        const float d = call.dlog_decay.row<float>(i)[j];
        const float da = -d * rate * logistic(static_cast<float>(call.a.row<T>(i)[j]) + bias);
        call.da.row<T>(i)[j] = da;
        call.db.row<T>(i)[j] =
            call.dlog_beta.row<float>(i)[j] * logistic(-static_cast<float>(call.b.row<T>(i)[j]));
        dlog_rate += d * call.log_decay.row<float>(i)[j];
        dbias += da;
      }
      if (call.dlog_rate) call.dlog_rate.row<float>(0)[j] += static_cast<float>(dlog_rate);
      if (call.dbias) call.dbias.row<float>(0)[j] += static_cast<float>(dbias);
    }
  });
}

}  // namespace

void add_delta_rule_kernels(KernelSet& set) {
  set.add<ops::DeltaGates>(delta_gates);
  set.add<ops::DeltaGatesBackward>(delta_gates_backward);
  set.add<ops::DeltaRule>(
      [](const auto& call) { for_tasks(call, [](auto task) { task.forward(); }); });
  set.add<ops::DeltaRuleBackward>(
      [](const auto& call) { for_tasks(call, [](auto task) { task.backward(); }); });
}

}  // namespace trimtab::cpu::TRIMTAB_ISA
