#include "kernels/check/check.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/randint.h>
#include <ATen/ops/randn.h>
#include <ATen/ops/tensor.h>

#include <map>

#include "core/text.h"
#include "kernels/aten/tensors.h"
#include "kernels/card.h"
#include "kernels/check/reference.h"
#include "trimtab/error.h"

namespace trimtab {
namespace {

struct Shape {
  int64_t tokens;
  int64_t width;
  int64_t head_dim;
  int64_t words;
};
constexpr Shape kAligned{40, 128, 64, 264};
constexpr Shape kRagged{21, 30, 10, 101};
/// More than one block of rows, and one chunk of logits.
constexpr Shape kLargeOnCpu{530, 2048, 128, 2056};
constexpr Shape kLargeOnGpu{1100, 4096, 128, 4104};

class Checker {
 public:
  Checker(const Bench& bench, DType dtype) : bench_(bench), dtype_(dtype) {}

  void check(const Shape& shape) {
    shape_ = shape;
    check_buffers();
    check_norms();
    check_layers();
    check_matmuls();
    check_attention(/*window=*/0, /*dropout=*/0);
    check_attention(shape.tokens / 4, /*dropout=*/0);
    check_attention(shape.tokens / 4, /*dropout=*/0.2F);
    check_head();
  }

  [[nodiscard]] std::vector<KernelCheck> checks() const {
    std::vector<KernelCheck> all;
    all.reserve(worst_.size());
    for (const auto& [kind, check] : worst_) all.push_back(check);
    return all;
  }

 private:
  Operand fixed(int64_t rows, int64_t cols, DType dtype = DType::F32) {
    return {at::randn({rows, cols}, random_).to(aten::scalar_type(dtype)), dtype};
  }
  Operand tokens(int64_t cols, DType dtype) {
    return {fixed(shape_.tokens, cols, dtype).values, dtype, Symbol::Tokens, /*margin=*/8};
  }
  Operand tokens(int64_t cols) { return tokens(cols, dtype_); }
  Operand per_token(int64_t cols = 1) { return tokens(cols, DType::F32); }
  Operand indices(int64_t below, int64_t cols = 1) {
    return {at::randint(below, {shape_.tokens, cols}, random_, at::kInt), DType::I32,
            Symbol::Tokens};
  }
  static Operand in_place(Operand addend) {
    addend.in_place = true;
    return addend;
  }

  /// Returns the exact results, rounded to their dtypes.
  std::vector<at::Tensor> run(OpKind kind, const std::vector<Operand>& operands,
                              const Attrs& attrs = {}) {
    const Reference reference(kind, operands, attrs,
                              Reference::narrow_dtype(bench_, kind, operands));
    KernelCheck& worst = worst_.try_emplace(kind, KernelCheck{kind}).first->second;
    try {
      const Trial trial = run_trial(bench_, kind, operands, attrs);
      if (!trial.margins_intact) worst.problem = "it writes outside its operands";
      if (trial.allocated > trial.declared)
        worst.problem =
            cat("it allocates ", trial.allocated, " bytes, but declares ", trial.declared);
      for (const Distance& found : reference.distances(bench_, trial)) {
        if (found.share() <= Distance{worst.error, worst.tolerance}.share()) continue;
        worst.error = found.error;
        worst.tolerance = found.bound;
      }
    } catch (const std::exception& error) {
      const std::string_view message = error.what();  // ATen's go on with a stack trace
      worst.problem = cat("it fails: ", message.substr(0, message.find('\n')));
      if (bench_.target.device == Device::Cuda && !card_works()) {
        throw Error(cat(spec_of(kind).name, " has faulted the GPU, as ", worst.problem,
                        "; try --kernels aten"));
      }
    }
    return reference.results();
  }

  void check_buffers() {
    const int64_t size = shape_.tokens * shape_.width;
    const Operand x = tokens(shape_.width);
    const Operand flat = fixed(1, size);
    const Operand positive{fixed(1, size).values.abs()};
    run(OpKind::Zero, {x});
    run(OpKind::Convert, {per_token(shape_.width), x});
    for (const Nf4Layout& layout : {Nf4Layout{size, 64}, {size, 64, 512}, {size, 2, 2}}) {
      run(OpKind::Dequantize,
          {random_nf4(layout, random_), fixed(shape_.tokens, shape_.width, dtype_)}, layout);
    }
    run(OpKind::Add, {flat, positive});
    run(OpKind::GatherRows, {fixed(7, shape_.width, dtype_), indices(11), x, in_place(x)},
        TableAttrs{2});
    run(OpKind::ScatterAddRows, {fixed(7, shape_.width), indices(11), x}, TableAttrs{2, 3});
    run(OpKind::ColumnSum, {x, fixed(1, shape_.width)});
    for (const bool squares : {false, true})
      run(OpKind::Sum, {positive, fixed(1, 1, DType::F64)}, SumAttrs{squares});
    run(OpKind::AdamW, {flat, fixed(1, size), fixed(1, size), positive, fixed(1, size, dtype_)},
        AdamSettings{0.8, 0.95, 1e-3, 0.2});
  }

  void check_norms() {
    const Operand x = tokens(shape_.width);
    const Operand y = tokens(shape_.width);
    const Operand weight = fixed(1, shape_.width);
    const Operand bias = fixed(1, shape_.width);
    run(OpKind::Residual, {x, bias, y});
    run(OpKind::RmsNorm, {x, weight, y, per_token()}, NormAttrs{0.01F});
    run(OpKind::ResidualNorm, {x, bias, y, weight, y, per_token()}, NormAttrs{0.01F});
    run(OpKind::LayerNorm, {x, weight, y, per_token(), bias}, NormAttrs{0.01F});
    for (const OpKind kind : {OpKind::RmsNormBackward, OpKind::LayerNormBackward})
      run(kind, {y, x, weight, per_token(), tokens(shape_.width), x, bias});
    const Operand of_head = fixed(1, shape_.head_dim);
    const Operand rstd = per_token(shape_.width / shape_.head_dim);
    run(OpKind::HeadNorm, {x, of_head, y, rstd}, NormAttrs{0.01F});
    run(OpKind::HeadNormBackward, {y, x, of_head, rstd, x, fixed(1, shape_.head_dim)});
  }

  void check_layers() {
    const Operand x = tokens(shape_.width);
    const Operand y = tokens(shape_.width);
    run(OpKind::Dropout, {x, indices(INT32_MAX, 2), in_place(y), y}, DropoutAttrs{0.3F, 17});
    run(OpKind::SplitKeys, {indices(INT32_MAX, 2), indices(1, 6)}, DropoutAttrs{0, 17});
    run(OpKind::TransposeHeads, {x, y}, TransposeHeadsAttrs{2, shape_.head_dim / 2});
    run(OpKind::RopeTable, {indices(100000), per_token(6)},
        RopeTableAttrs{{1, 0.03F, 1e-4F}, 1.2F});
    for (const bool inverse : {false, true})
      run(OpKind::Rope, {x, per_token(shape_.head_dim)}, RopeAttrs{inverse});
    run(OpKind::Rope, {x, per_token(shape_.head_dim / 4 * 2)}, RopeAttrs{false, shape_.head_dim});
    for (const bool by_tanh : {false, true}) {
      run(OpKind::Gelu, {x, y}, GeluAttrs{by_tanh});
      run(OpKind::GeluBackward, {x, y}, GeluAttrs{by_tanh});
    }
    const Operand gate_up = tokens(2 * shape_.width);
    run(OpKind::SwiGlu, {gate_up, y});
    run(OpKind::SwiGluBackward, {gate_up, y});
  }

  /// A layer's forward, with a frozen weight that may be narrower, and its two gradients.
  void check_matmuls() {
    const Operand x = tokens(shape_.width);
    const Operand y = tokens(shape_.head_dim);
    const Operand frozen =
        fixed(shape_.head_dim, shape_.width, dtype_ == DType::F32 ? DType::BF16 : dtype_);
    const Operand gradient = fixed(shape_.head_dim, shape_.width);
    run(OpKind::Matmul, {x, frozen, fixed(1, shape_.head_dim), y, y},
        MatmulAttrs{.transpose_b = true});
    run(OpKind::Matmul, {y, fixed(shape_.head_dim, shape_.width, dtype_), {}, {}, x},
        MatmulAttrs{});
    run(OpKind::Matmul, {y, x, {}, in_place(gradient), gradient},
        MatmulAttrs{.transpose_a = true, .alpha = 0.5F});
  }

  /// Nine short rows and a long one: more than one call of a GPU's library takes.
  void check_attention(int64_t window, float dropout) {
    constexpr int64_t kHeads = 6;
    const auto last = static_cast<int>(shape_.tokens);
    const Operand ends{at::tensor({1, 2, 3, 4, 5, 6, 7, 9, 12, last}).unsqueeze(1), DType::I32,
                       Symbol::Rows};
    const AttentionAttrs attrs{shape_.head_dim, shape_.tokens - 12, window, dropout};
    const Operand keys = dropout > 0 ? indices(INT32_MAX, 2 * kHeads) : Operand{};
    const Operand q = tokens(kHeads * shape_.head_dim);
    const Operand k = tokens(2 * shape_.head_dim);
    const Operand v = tokens(2 * shape_.head_dim);
    Operand out = q;
    Operand logsumexp = per_token(kHeads);
    const auto forward = run(OpKind::Attention, {q, k, v, ends, out, logsumexp, keys}, attrs);
    out.values = forward[4];
    logsumexp.values = forward[5];
    run(OpKind::AttentionBackward,
        {q, k, v, ends, out, logsumexp, tokens(kHeads * shape_.head_dim), q, k, v, keys}, attrs);
  }

  void check_head() {
    constexpr int64_t kHidden = 16;
    constexpr int64_t kRank = 4;
    const Operand x = tokens(kHidden);
    const Operand u = tokens(kRank);
    const Operand weight = fixed(shape_.words, kHidden, dtype_);
    const Operand b = fixed(shape_.words, kRank, dtype_);
    const Operand dweight = fixed(shape_.words, kHidden);
    const Operand db = fixed(shape_.words, kRank);
    run(OpKind::HeadLoss, {x, weight, u, b, indices(shape_.words), per_token(), x, dweight, u, db},
        HeadAttrs{0.25F});

    const HeadAttrs slice{0.25F, shape_.words / 2};
    const Operand labels = indices(2 * shape_.words);
    Operand logsumexp = per_token();
    logsumexp.values =
        run(OpKind::HeadStatistics, {x, weight, u, b, labels, per_token(2)}, slice)[5].narrow(1, 0,
                                                                                              1);
    run(OpKind::HeadCombine, {per_token(6), logsumexp, logsumexp});
    run(OpKind::HeadBackward,
        {x, weight, u, b, labels, logsumexp, per_token(kHidden), dweight, per_token(kRank), db},
        slice);
  }

  const Bench& bench_;
  DType dtype_;
  Shape shape_{};
  at::Generator random_ = at::detail::createCPUGenerator(/*seed_val=*/1);
  std::map<OpKind, KernelCheck> worst_;
};

}  // namespace

std::vector<KernelCheck> check_kernels(const Bench& bench, DType dtype, bool thorough) {
  Checker checker(bench, dtype);
  checker.check(kAligned);
  checker.check(kRagged);
  if (thorough) checker.check(bench.target.device == Device::Cpu ? kLargeOnCpu : kLargeOnGpu);
  return checker.checks();
}

std::vector<KernelCheck> check_kernels(const KernelSet& set, const Target& target, DType dtype,
                                       bool thorough) {
  return check_kernels({set, target}, dtype, thorough);
}

std::vector<OpKind> replace_failed_kernels(KernelSet& set, const std::vector<KernelCheck>& checks) {
  std::vector<OpKind> replaced;
  for (const KernelCheck& check : checks) {
    Kernel& twin = set.twins[static_cast<std::size_t>(check.kind)];
    if (check.passed() || twin == nullptr) continue;
    set[check.kind] = std::exchange(twin, nullptr);
    replaced.push_back(check.kind);
  }
  return replaced;
}

}  // namespace trimtab
