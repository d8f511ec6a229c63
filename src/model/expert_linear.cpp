#include "model/expert_linear.h"

#include "ops/kinds/add.h"
#include "ops/kinds/convert.h"
#include "ops/kinds/experts.h"
#include "ops/kinds/residual.h"
#include "ops/kinds/transpose_heads.h"

namespace trimtab {
namespace {

/// Emits the grouped products of one layer's routed rows.
class Products {
 public:
  Products(Pass& pass, const ExpertLinear& linear, const Dispatched& rows)
      : pass_(pass), linear_(linear), rows_(rows) {}

  [[nodiscard]] View routed(const char* suffix, int64_t width) const {
    return pass_.room(linear_.name + suffix, pass_.dtype, rows_.sorted.rows, slots() * width);
  }

  /// For all of the rank's experts.
  [[nodiscard]] GroupedAttrs all(bool transpose_b, float alpha = 1) const {
    return some(0, experts(), transpose_b, alpha);
  }

  /// Calls body(slice, attrs) for each slice of the weights.
  void for_slices(bool transpose_b, const auto& body) const {
    int64_t first = 0;
    for (const ParameterId slice : linear_.slices) {
      const Parameter& stack = pass_.model.parameter(slice);
      GroupedAttrs attrs = some(first, stack.rows.size / stack.shape[1], transpose_b, 1);
      attrs.layout = stack.packed.value_or(PackedLayout{});
      body(slice, attrs);
      first += attrs.experts;
    }
  }

  void multiply(const ExpertRows& a, const View& b, const View& out, bool adds,
                const GroupedAttrs& attrs) const {
    pass_.builder.emit<ops::GroupedMatmul>({.a = a.values,
                                            .tokens = tokens_of(a),
                                            .offsets = rows_.offsets,
                                            .b = b,
                                            .addend = adds ? out : View{},
                                            .out = out},
                                           attrs);
  }

  /// total += a' b, if there is a total.
  void accumulate(const ExpertRows& a, const ExpertRows& b, const View& total,
                  const GroupedAttrs& attrs) const {
    if (!total) return;
    pass_.builder.emit<ops::GroupedGradient>({.a = a.values,
                                              .a_tokens = tokens_of(a),
                                              .b = b.values,
                                              .b_tokens = tokens_of(b),
                                              .offsets = rows_.offsets,
                                              .total = total},
                                             attrs);
  }

  [[nodiscard]] ExpertRows ones() const {
    return {pass_.filled(pass_.room(linear_.name + ".ones", pass_.dtype, rows_.sorted.rows, 1), 1),
            /*by_token=*/true};
  }

  /// The rows' weights, in the compute dtype.
  [[nodiscard]] ExpertRows weights() const {
    const View narrow = routed(".weights", 1);
    pass_.builder.emit<ops::Convert>({.in = rows_.sorted, .out = narrow});
    return {narrow};
  }

  /// A fixed matrix with `height` rows, transposed in a new buffer.
  [[nodiscard]] View transposed(const View& matrix, int64_t height) const {
    const View out = pass_.room(linear_.name + ".transposed", matrix.dtype, {1}, matrix.span());
    pass_.builder.emit<ops::TransposeHeads>({.in = matrix.piece(0, 1, matrix.span()), .out = out},
                                            {.outer = height, .head_dim = 1});
    return out;
  }

  /// An adapter's B, one expert's after another.
  [[nodiscard]] View b_of(const Lora& lora) const {
    const View b = pass_.weights.value(lora.b);
    return transposed(b, b.rows.capacity);
  }

  [[nodiscard]] int64_t slots() const { return rows_.sorted.cols; }
  [[nodiscard]] int64_t experts() const { return rows_.offsets.cols - 1; }

 private:
  [[nodiscard]] GroupedAttrs some(int64_t first, int64_t count, bool transpose_b,
                                  float alpha) const {
    return {slots(),     first, count,
            transpose_b, alpha, rows_.usual_slots * static_cast<double>(count)};
  }
  [[nodiscard]] View tokens_of(const ExpertRows& x) const {
    return x.by_token ? rows_.tokens : View{};
  }

  Pass& pass_;
  const ExpertLinear& linear_;
  const Dispatched& rows_;
};

}  // namespace

LinearResult expert_forward(Pass& pass, const ExpertLinear& linear, const Dispatched& rows,
                            const ExpertRows& x) {
  const Products products(pass, linear, rows);
  LinearResult result{products.routed("", linear.outputs), {}};
  // The small terms go first, so that the large matmul adds them before it rounds.
  bool adds = false;
  if (x.by_token && !linear.bias.empty()) {
    products.multiply(products.ones(), pass.weights.value(linear.bias), result.y,
                      std::exchange(adds, true), products.all(false));
  }
  if (const std::optional<Lora>& lora = linear.lora) {
    const View a = pass.weights.value({lora->a});
    const View reduced = products.routed(".reduced", a.rows.capacity / products.experts());
    products.multiply(x, a, reduced, /*adds=*/false, products.all(true));
    products.multiply({reduced}, products.b_of(*lora), result.y, std::exchange(adds, true),
                      products.all(true, lora->scale));
    result.adapted = {{reduced}};
  }
  products.for_slices(!linear.transposed, [&](ParameterId slice, const GroupedAttrs& attrs) {
    products.multiply(x, pass.weights.stored(slice), result.y, adds, attrs);
  });
  return result;
}

View expert_backward(Pass& pass, const ExpertLinear& linear, const Dispatched& rows,
                     const ExpertRows& x, const std::vector<Adapted>& adapted,
                     const ExpertRows& dy) {
  const Products products(pass, linear, rows);
  const View dx = products.routed(".dx", linear.inputs);
  if (const View dbias = x.by_token ? pass.weights.gradient(linear.bias) : View{})
    products.accumulate(products.ones(), dy, dbias, products.all(false));
  if (const std::optional<Lora>& lora = linear.lora) {
    const View db = pass.weights.gradient(lora->b);
    const View by_expert = pass.filled(pass.room(linear.name + ".db", DType::F32, {1}, db.span()));
    products.accumulate(dy, {adapted.front().reduced}, by_expert, products.all(false, lora->scale));
    pass.builder.emit<ops::Add>({.in = products.transposed(by_expert, products.experts()),
                                 .total = db.piece(0, 1, db.span())});
    const View dreduced =
        products.routed(".dreduced", adapted.front().reduced.cols / products.slots());
    products.multiply(dy, products.b_of(*lora), dreduced, /*adds=*/false,
                      products.all(false, lora->scale));
    products.accumulate({dreduced}, x, pass.weights.gradient({lora->a}), products.all(false));
    products.multiply({dreduced}, pass.weights.value({lora->a}), dx, /*adds=*/false,
                      products.all(false));
  }
  products.for_slices(linear.transposed, [&](ParameterId slice, const GroupedAttrs& attrs) {
    products.accumulate(linear.transposed ? x : dy, linear.transposed ? dy : x,
                        pass.weights.gradient({slice}), attrs);
    products.multiply(dy, pass.weights.stored(slice), dx, linear.lora.has_value(), attrs);
  });
  return dx;
}

void add_weighted_bias(Pass& pass, const ExpertLinear& linear, const Dispatched& rows,
                       const View& y) {
  if (linear.bias.empty()) return;
  const Products products(pass, linear, rows);
  products.multiply(products.weights(), pass.weights.value(linear.bias), y, /*adds=*/true,
                    products.all(false));
}

void weighted_bias_backward(Pass& pass, const ExpertLinear& linear, const Dispatched& rows,
                            const View& dy, const View& dsorted) {
  if (linear.bias.empty()) return;
  const Products products(pass, linear, rows);
  const ExpertRows by_token{dy, /*by_token=*/true};
  products.accumulate(products.weights(), by_token, pass.weights.gradient(linear.bias),
                      products.all(false));
  const View narrow = pass.filled(products.routed(".dweights", 1));
  products.multiply(by_token, pass.weights.value(linear.bias), narrow, /*adds=*/true,
                    products.all(true));
  const View wide = pass.room(linear.name + ".dweights", DType::F32, narrow.rows, narrow.cols);
  pass.builder.emit<ops::Convert>({.in = narrow, .out = wide});
  pass.builder.emit<ops::Residual>({.x = dsorted, .addend = wide});
}

}  // namespace trimtab
