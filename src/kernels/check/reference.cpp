#include "kernels/check/reference.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/tensor.h>

#include <cmath>
#include <numbers>

#include "core/random.h"
#include "core/text.h"
#include "kernels/aten/tensors.h"
#include "trimtab/error.h"

namespace trimtab {
namespace {

using at::Tensor;

/// Tensor cores truncate their sums, and a card's fp32 attention multiplies in three parts of TF32.
constexpr double kCardSlack = 4;

Tensor indices(int64_t begin, int64_t end) { return at::arange(begin, end, at::kLong); }

/// The words of `count` channels from `first`, for each row's key.
Tensor random_words(const Tensor& keys, int64_t first, int64_t count) {
  const Tensor words = at::empty({keys.size(0), count}, at::kInt);
  const auto key = keys.accessor<std::int32_t, 2>();
  auto word = words.accessor<std::int32_t, 2>();
  const auto bits = [](int64_t value) { return static_cast<std::uint32_t>(value); };
  for (int64_t i = 0; i < keys.size(0); ++i) {
    for (int64_t j = 0; j < count; ++j) {
      word[i][j] = static_cast<std::int32_t>(
          dropout::word(bits(key[i][0]), bits(key[i][1]), bits(first + j)));
    }
  }
  return words;
}

Exact dropout_mask(const Tensor& keys, int64_t first, int64_t count, float probability) {
  const Tensor draws =
      random_words(keys, first, count).bitwise_right_shift(8).bitwise_and(0xFFFFFF);
  return Exact::given(draws >= dropout::threshold(probability)) /
         (1 - Exact::constant(probability));
}

/// Zeros outside `where`.
Exact only(const Exact& x, const Tensor& where) {
  return x.moved([&](const Tensor& t) { return t * where; });
}

/// With a row for each head.
Exact split_heads(const Exact& x, int64_t width) {
  return x.moved([=](const Tensor& t) { return t.reshape({t.numel() / width, width}); });
}

class Formulas {
 public:
  Formulas(OpKind kind, const std::vector<Operand>& operands, const Attrs& attrs, DType narrow)
      : kind_(kind), operands_(operands), attrs_(attrs), narrow_(narrow), out_(operands.size()) {}

  std::vector<Exact> work_out() && {
    using enum OpKind;
    // clang-format off
    switch (kind_) {
      case Zero: write("out", Exact::given(values("out").new_zeros(values("out").sizes()))); break;
      case Convert: write("out", in("in")); break;
      case Dequantize: dequantize(); break;
      case Add: case ColumnSum: add_to("total", Terms::rows_of(in("in"))); break;
      case GatherRows: case ScatterAddRows: indexed_rows(); break;
      case Matmul: matmul(); break;
      case Dropout: case SplitKeys: dropout(); break;
      case Residual: write("x", residual()); break;
      case RmsNorm: case ResidualNorm: case HeadNorm: case LayerNorm: norm(); break;
      case RmsNormBackward: case HeadNormBackward: case LayerNormBackward: norm_backward(); break;
      case TransposeHeads: transpose_heads(); break;
      case RopeTable: rope_table(); break;
      case Rope: rope(); break;
      case Attention: case AttentionBackward: attention(); break;
      case SwiGlu: case SwiGluBackward: swiglu(); break;
      case Gelu: case GeluBackward: gelu(); break;
      case HeadLoss: case HeadStatistics: case HeadBackward: head(); break;
      case HeadCombine: head_combine(); break;
      case Sum: sum(); break;
      case AdamW: adamw(); break;
      default: throw InvalidProgram(cat(spec_of(kind_).name, " has no formula"));
    }
    // clang-format on
    return std::move(out_);
  }

 private:
  /// Of an operand, by its name in the op table; past the last if the op has no such.
  [[nodiscard]] std::size_t place(std::string_view name) const {
    const auto& specs = spec_of(kind_).operands;
    return static_cast<std::size_t>(std::ranges::find(specs, name, &OperandSpec::name) -
                                    specs.begin());
  }
  [[nodiscard]] bool has(std::string_view name) const {
    return place(name) < operands_.size() && values(name).defined();
  }
  [[nodiscard]] const Tensor& values(std::string_view name) const {
    return operands_.at(place(name)).values;
  }
  [[nodiscard]] DType dtype(std::string_view name) const { return operands_.at(place(name)).dtype; }
  [[nodiscard]] Exact in(std::string_view name) const { return Exact::given(values(name)); }
  template <class T>
  [[nodiscard]] const T& attrs() const {
    return std::get<T>(attrs_);
  }

  void write(std::string_view name, const Exact& result) {
    if (!has(name)) return;
    out_[place(name)] = result.moved([&](const Tensor& t) { return t.reshape_as(values(name)); });
  }
  /// The operand's own values are a term, if the op updates it.
  void add_to(std::string_view name, const Terms& terms) {
    const bool updated = spec_of(kind_).operands.at(place(name)).access == Access::Update;
    write(name, (updated ? terms + Terms::of(in(name)) : terms).total());
  }
  [[nodiscard]] Exact with_addend(const Exact& x) const {
    return has("addend") ? x + split_heads(in("addend"), x.value.size(1)) : x;
  }

  void dequantize() {
    const auto& layout = attrs<Nf4Layout>();
    const Tensor words = values("packed").flatten().view(at::kFloat);
    const Tensor element = indices(0, layout.elements);
    const auto floats = [&](int64_t first, const Tensor& index) {
      return Exact::given(words.index_select(0, index + first));
    };
    const auto bytes = [&](int64_t first, const Tensor& index) {
      return words.view(at::kByte).index_select(0, index + 4 * first).to(at::kLong);
    };
    const Tensor block = element.floor_divide(layout.block);
    const Exact scale =
        layout.nested_block == 0
            ? floats(layout.scales(), block)
            : floats(Nf4Layout::kNestedLevels, bytes(layout.scales(), block)) *
                      floats(layout.nested_scales(), element.floor_divide(layout.nested_block)) +
                  floats(Nf4Layout::kOffset, indices(0, 1));
    const Tensor code = bytes(Nf4Layout::kCodes, element.floor_divide(2))
                            .bitwise_right_shift(4 - 4 * element.remainder(2))
                            .bitwise_and(15);
    write("out", floats(Nf4Layout::kLevels, code) * scale);
  }

  void indexed_rows() {
    const auto [first, skipped] = attrs<TableAttrs>();
    const Tensor picks = values("index") == indices(first, first + values("table").size(0));
    if (kind_ == OpKind::GatherRows) {
      write("out", with_addend(Exact::given(picks.to(at::kDouble).mm(in("table").value))));
    } else {
      add_to("table",
             Terms::of(Exact::given((picks & (values("index") != skipped)).t()), in("in")));
    }
  }

  void matmul() {
    const auto [transpose_a, transpose_b, alpha] = attrs<MatmulAttrs>();
    const Exact a = in("a");
    const Exact b = in("b");
    Terms terms = Terms::of(Exact::given((transpose_a ? a.value.t() : a.value) * alpha),
                            transpose_b ? b.transposed() : b);
    if (has("bias")) {
      const Exact bias = in("bias").kept_as(narrow_);
      terms = terms + Terms::of(has("addend") ? (bias + in("addend")).kept_as(narrow_) : bias);
    } else if (has("addend")) {
      terms = terms + Terms::of(in("addend"));
    }
    write("out", terms.total());
  }

  void dropout() {
    const auto [probability, first] = attrs<DropoutAttrs>();
    const int64_t cols = values("out").size(1);
    write("out",
          kind_ == OpKind::SplitKeys
              ? Exact::given(random_words(values("keys"), first, cols))
              : with_addend(in("in") * dropout_mask(values("keys"), first, cols, probability)));
  }

  [[nodiscard]] Exact residual() const {
    Terms terms = Terms::of(in("x"));
    for (const char* name : {"bias", "addend"}) {
      if (has(name)) terms = terms + Terms::of(in(name));
    }
    return terms.total();
  }

  [[nodiscard]] Exact centred(const Exact& x) const {
    const bool centres = kind_ == OpKind::LayerNorm || kind_ == OpKind::LayerNormBackward;
    return centres ? x - row_mean(x) : x;
  }
  [[nodiscard]] Exact heads(const Exact& x) const {
    return split_heads(x, values("weight").size(1));
  }

  void norm() {
    Exact x = in("x");
    if (kind_ == OpKind::ResidualNorm) {
      x = residual();
      write("x", x);
      x = x.kept_as(dtype("x"));
    }
    x = centred(heads(x));
    const Exact rstd = power(row_mean(x * x) + attrs<NormAttrs>().epsilon, -0.5);
    const Exact y = x * rstd * in("weight");
    write("rstd", rstd);
    write("y", kind_ == OpKind::LayerNorm ? y + in("bias") : y);
  }

  void norm_backward() {
    const Exact rstd = split_heads(in("rstd"), 1);
    const Exact unit = centred(heads(in("x"))) * rstd;
    const Exact dy = heads(in("dy"));
    const Exact dunit = dy * in("weight");
    write("dx", with_addend((centred(dunit) - unit * row_mean(dunit * unit)) * rstd));
    if (has("dweight")) add_to("dweight", Terms::rows_of(dy * unit));
  }

  void transpose_heads() {
    const auto [outer, head_dim] = attrs<TransposeHeadsAttrs>();
    write("out", Exact::given(values("in").unflatten(1, {outer, -1, head_dim}).transpose(1, 2)));
  }

  /// An angle is by definition an fp32 product, as it is in Transformers.
  void rope_table() {
    const auto& [frequencies, scale] = attrs<RopeTableAttrs>();
    const Tensor angles =
        (values("positions").to(at::kFloat) * at::tensor(frequencies)).to(at::kDouble);
    write("table", function_of(at::cat({angles.cos(), angles.sin()}, 1)) * scale);
  }

  void rope() {
    const int64_t half = values("table").size(1) / 2;
    const int64_t dim = std::max(attrs<RopeAttrs>().head_dim, 2 * half);
    const Exact x = Exact::given(values("x").unflatten(1, {-1, dim}));
    const Tensor table = values("table").unsqueeze(1);
    const Exact cos = Exact::given(table.slice(2, 0, half));
    const Exact sin = Exact::given(table.slice(2, half) * (attrs<RopeAttrs>().inverse ? -1 : 1));
    const Exact a = x.slice(2, 0, half);
    const Exact b = x.slice(2, half, 2 * half);
    write("x", joined({a * cos - b * sin, b * cos + a * sin, x.slice(2, 2 * half, dim)}, 2));
  }

  /// As [query heads, tokens, width]. Keys and values are repeated for their group.
  [[nodiscard]] Exact by_head(std::string_view name, int64_t width) const {
    const Tensor own = values(name).unflatten(1, {-1, width}).transpose(0, 1);
    return Exact::given(own.repeat_interleave(values("logsumexp").size(1) / own.size(0), 0));
  }

  /// Calls body(begin, end, first key, scores, mask) for blocks of the queries of each row. A key
  /// that is not seen gets a score that is too low to count.
  template <class Body>
  void for_scores(const Body& body) const {
    constexpr int64_t kQueries = 64;
    const auto [dim, longest_row, window, probability] = attrs<AttentionAttrs>();
    const Exact q = by_head("q", dim);
    const Exact k = by_head("k", dim);
    const int64_t reach = window > 0 ? window : longest_row;
    for (int64_t row = 0, start = 0; row < values("row_ends").size(0); ++row) {
      const auto row_end = values("row_ends")[row].item<int64_t>();
      for (int64_t begin = start; begin < row_end; begin += kQueries) {
        const int64_t end = std::min(begin + kQueries, row_end);
        const int64_t first = std::max(start, begin - reach + 1);
        const Exact scores =
            Terms::of(q.slice(1, begin, end), k.slice(1, first, end).transposed()).total() *
            (1 / std::sqrt(dim));
        const Tensor back = indices(begin, end).unsqueeze(1) - indices(first, end);
        scores.value.masked_fill_((back < 0) | (back >= reach), -300);
        std::optional<Exact> mask;
        if (has("head_keys")) {
          const Tensor keys = values("head_keys").slice(0, begin, end).unflatten(1, {-1, 2});
          mask = dropout_mask(keys.transpose(0, 1).flatten(0, 1), first - start, end - first,
                              probability)
                     .moved([&](const Tensor& t) { return t.view_as(scores.value); });
        }
        body(begin, end, first, scores, [&](const Exact& x) { return mask ? x * *mask : x; });
      }
      start = row_end;
    }
  }

  void write_by_head(std::string_view name, const Exact& x) {
    write(name, x.moved([](const Tensor& t) { return t.transpose(0, 1); }));
  }

  void attention() {
    if (kind_ == OpKind::AttentionBackward) {
      attention_backward();
      return;
    }
    const Exact v = by_head("v", attrs<AttentionAttrs>().head_dim);
    std::vector<Exact> outs;
    std::vector<Exact> totals;
    for_scores([&](int64_t, int64_t end, int64_t first, const Exact& scores, const auto& dropped) {
      const Exact p = exp(scores - totals.emplace_back(logsumexp(scores)));
      outs.push_back(Terms::of(dropped(p).kept_as(narrow_), v.slice(1, first, end)).total());
    });
    write_by_head("out", joined(outs, 1));
    write_by_head("logsumexp", joined(totals, 1));
  }

  void attention_backward() {
    const int64_t dim = attrs<AttentionAttrs>().head_dim;
    const double scale = 1 / std::sqrt(dim);
    const int64_t group = values("q").size(1) / values("k").size(1);
    const Exact q = by_head("q", dim);
    const Exact k = by_head("k", dim);
    const Exact v = by_head("v", dim);
    const Exact dout = by_head("dout", dim);
    const Exact totals = by_head("logsumexp", 1).kept_as(DType::F32);
    // A kernel may take the mean of a query's dp from `out`, which has been rounded.
    const Tensor from_out = row_sum(dout * by_head("out", dim).kept_as(dtype("out"))).variance;
    const auto zeros = [&] { return q.value.new_zeros(q.value.sizes()); };
    Terms dk{zeros(), zeros(), zeros(), group * attrs<AttentionAttrs>().longest_row};
    Terms dv{zeros(), zeros(), zeros(), dk.count};
    std::vector<Exact> dq;
    for_scores([&](int64_t begin, int64_t end, int64_t first, const Exact& scores,
                   const auto& dropped) {
      const auto mine = [&](const Exact& x) { return x.slice(1, begin, end); };
      const auto seen = [&](const Exact& x) { return x.slice(1, first, end); };
      const auto add = [&](const Terms& total, const Exact& weights, const Exact& x) {
        const Terms terms = Terms::of(weights.kept_as(narrow_).transposed(), mine(x));
        total.sum.slice(1, first, end).add_(terms.sum);
        total.squares.slice(1, first, end).add_(terms.squares);
        total.variance.slice(1, first, end).add_(terms.variance);
      };
      const Exact p = exp(scores - mine(totals));
      const Exact dp = dropped(Terms::of(mine(dout), seen(v).transposed()).total());
      const Exact mean = row_sum(p * dp);
      mean.variance.add_(from_out.slice(1, begin, end));
      const Exact ds = p * (dp - mean) * scale;
      add(dv, dropped(p), dout);
      add(dk, ds, q);
      // The mean's error is the same in all of a query's terms, and so does not even out.
      dq.emplace_back(Terms::of(ds.kept_as(narrow_), seen(k)).total())
          .variance.addcmul_(mean.variance, p.value.matmul(seen(k).value).square(), scale * scale);
    });
    write_by_head("dq", joined(dq, 1));
    for (const auto& [name, terms] : {std::pair{"dk", dk}, {"dv", dv}}) {
      write_by_head(name, row_sum(terms.total().kept_as(narrow_).moved([&](const Tensor& t) {
                      return t.unflatten(0, {-1, group}).movedim(1, -1);
                    })));
    }
  }

  void swiglu() {
    const int64_t width = values("gate_up").size(1) / 2;
    const Exact gate = in("gate_up").slice(1, 0, width);
    const Exact up = in("gate_up").slice(1, width, 2 * width);
    const Exact s = sigmoid(gate);
    if (kind_ == OpKind::SwiGlu) {
      write("out", gate * s * up);
    } else {
      const Exact d = in("dout");
      write("gate_up", joined({d * up * (s + gate * s * (1 - s)), d * gate * s}, 1));
    }
  }

  void gelu() {
    using std::numbers::pi;
    const bool by_tanh = attrs<GeluAttrs>().by_tanh;
    const double linear = 2 * std::sqrt(2 / pi);
    const double cubic = 0.044715 * linear;
    const Exact x = in("in");
    const Exact gate =
        by_tanh ? sigmoid(x * (x * x * cubic + linear)) : (erf(x * std::sqrt(0.5)) + 1) * 0.5;
    if (kind_ == OpKind::Gelu) {
      write("out", x * gate);
      return;
    }
    const Exact slope = by_tanh ? gate * (1 - gate) * (x * x * (3 * cubic) + linear)
                                : exp(x * x * -0.5) * (1 / std::sqrt(2 * pi));
    write("in", in("dout") * (gate + x * slope));
  }

  void head() {
    const auto [lora_scale, first_word] = attrs<HeadAttrs>();
    Terms terms = Terms::of(in("x"), in("weight").transposed());
    if (has("u")) terms = terms + Terms::of(in("u") * lora_scale, in("b").transposed());
    const Exact logits = terms.total();
    const Tensor is_label =
        values("labels") == indices(first_word, first_word + values("weight").size(0));
    const Exact target =
        only(logits, is_label).moved([](const Tensor& t) { return t.sum(1, /*keepdim=*/true); });
    const Exact total = kind_ == OpKind::HeadBackward ? in("logsumexp") : logsumexp(logits);
    write("statistics", joined({total, target}, 1));
    write("losses", total - target);

    const Exact dlogits =
        ((exp(logits - total) - Exact::given(is_label)) * kTrialScalars.loss_scale)
            .kept_as(narrow_);
    if (has("dx")) add_to("dx", Terms::of(dlogits, in("weight")));
    if (has("dweight")) add_to("dweight", Terms::of(dlogits.transposed(), in("x")));
    if (has("du")) add_to("du", Terms::of(dlogits, in("b") * lora_scale));
    if (has("db")) add_to("db", Terms::of(dlogits.transposed(), in("u") * lora_scale));
  }

  void head_combine() {
    const Tensor pairs = values("statistics").unflatten(1, {-1, 2});
    const Exact total = logsumexp(Exact::given(pairs.select(2, 0)));
    write("logsumexp", total);
    write("losses", total - row_sum(Exact::given(pairs.select(2, 1))));
  }

  /// It is given whole gradients, so its error must not grow with their size.
  void sum() {
    const Exact x = Exact::given(values("in").flatten());
    const Exact added = row_sum(attrs<SumAttrs>().squares ? x * x : x, /*run=*/512);
    write("total", {added.value + values("total"), added.variance});
  }

  void adamw() {
    const auto& adam = attrs<AdamSettings>();
    const double rate = kTrialScalars.learning_rate;
    const auto unbias = [](double beta) { return 1 / (1 - std::pow(beta, kTrialScalars.step)); };
    Exact weight = in("weight");
    Exact g = in("gradient") * kTrialScalars.gradient_scale;
    if (adam.decoupled) {
      weight = weight * (1 - rate * adam.weight_decay);
    } else {
      g = g + weight * adam.weight_decay;
    }
    const Exact mean = in("mean") + (g - in("mean")) * (1 - adam.beta1);
    const Exact variance = in("variance") * adam.beta2 + g * g * (1 - adam.beta2);
    weight = weight - mean * (rate * unbias(adam.beta1)) /
                          (power(variance * unbias(adam.beta2), 0.5) + adam.epsilon);
    write("mean", mean);
    write("variance", variance);
    write("weight", weight);
    write("copy", weight);
  }

  OpKind kind_;
  const std::vector<Operand>& operands_;
  const Attrs& attrs_;
  DType narrow_;
  std::vector<Exact> out_;
};

}  // namespace

Reference::Reference(OpKind kind, std::vector<Operand> operands, const Attrs& attrs, DType narrow)
    : operands_(std::move(operands)),
      written_(Formulas(kind, operands_, attrs, narrow).work_out()) {
  const auto& specs = spec_of(kind).operands;
  for (std::size_t i = 0; i < specs.size(); ++i) {
    if (!operands_[i].in_place) continue;
    const auto out = std::ranges::find(specs, Access::Write, &OperandSpec::access);
    written_[i] = written_[static_cast<std::size_t>(out - specs.begin())];
  }
}

DType Reference::narrow_dtype(const Bench& bench, OpKind kind,
                              const std::vector<Operand>& operands) {
  if (bench.target.device != Device::Cuda) return DType::F32;
  switch (kind) {
    case OpKind::Matmul:
      return operands.back().dtype;
    case OpKind::Attention:
    case OpKind::AttentionBackward:
      return operands.back().values.defined() ? DType::F32 : operands.front().dtype;
    case OpKind::HeadLoss:
    case OpKind::HeadBackward:
      return operands.front().dtype;
    default:
      return DType::F32;
  }
}

std::vector<at::Tensor> Reference::results() const {
  std::vector<at::Tensor> all;
  for (std::size_t i = 0; i < operands_.size(); ++i) {
    const Tensor& exact = written_[i].value;
    all.push_back(exact.defined() ? exact.to(aten::scalar_type(operands_[i].dtype))
                                  : operands_[i].values);
  }
  return all;
}

std::vector<Distance> Reference::distances(const Bench& bench, const Trial& trial) const {
  std::vector<Distance> all(operands_.size());
  for (std::size_t i = 0; i < operands_.size(); ++i) {
    const Tensor& actual = trial.results[i];
    if (written_[i].value.defined()) {
      all[i] = distance(actual, written_[i], bench.memory == Device::Cuda ? kCardSlack : 1);
    } else if (actual.defined() && !actual.equal(operands_[i].values)) {
      all[i] = distance(actual, Exact::given(operands_[i].values));
    }
  }
  return all;
}

}  // namespace trimtab
