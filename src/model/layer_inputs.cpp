#include "model/layer_inputs.h"

#include <cmath>

#include "core/text.h"
#include "model/embedding.h"
#include "model/linear.h"
#include "model/module_builder.h"
#include "model/norm.h"
#include "model/supervised.h"
#include "model/tensor_group.h"
#include "ops/kinds/convert.h"
#include "ops/kinds/residual.h"
#include "ops/kinds/scale.h"
#include "ops/kinds/zero.h"

namespace trimtab {
namespace {

class LayerInput final : public Mixer {
 public:
  LayerInput(const LayerInputSpec& spec, ModuleBuilder& modules, const std::string& prefix)
      : spec_(spec),
        gate_(modules.from_stream(prefix + "layer_input_gate",
                                  {{prefix + "per_layer_input_gate", {modules.cut(spec.width)}}},
                                  /*bias=*/false)),
        out_(modules.to_stream(prefix + "layer_input_out", prefix + "per_layer_projection",
                               modules.cut(spec.width), /*bias=*/false)) {}

  Mixed forward(Pass& pass, const View& x, const Onto& onto) const override {
    const LinearResult gate = linear_forward(pass, gate_, x);
    const View input = with_rows_of(pass, mine(pass, pass.layer_inputs.value), gate.y);
    const View gated = pass.beside(gate.y, ".gated");
    pass.builder.emit<ops::Activate>({.in = gate.y, .up = input, .out = gated}, {spec_.activation});
    const LinearResult out = linear_forward(pass, out_, gated, onto);
    return {out.y, [=, this, &pass](const View& dy, const Mixed::Input& normed) {
              const View d = linear_backward(pass, out_, gated, out.adapted, dy);
              pass.builder.emit<ops::ActivateBackward>(
                  {.in = gate.y, .up = input, .dout = d, .din = gate.y, .dup = d},
                  {spec_.activation});
              const View dinput = mine(pass, gradient(pass));
              pass.builder.emit<ops::Convert>({.in = with_rows_of(pass, d, dinput), .out = dinput});
              return linear_backward(pass, gate_, normed(), gate.adapted, gate.y);
            }};
  }

  [[nodiscard]] bool looks_back() const override { return false; }

 private:
  [[nodiscard]] View mine(const Pass& pass, const View& all) const {
    return own_columns(pass, all.columns(spec_.layer * spec_.width, spec_.width));
  }

  /// The rank's term of it.
  static View gradient(Pass& pass) {
    auto& [value, sum] = pass.layer_inputs;
    if (!sum) pass.builder.emit<ops::Zero>({.out = sum = pass.beside(value, ".gradient")});
    return sum;
  }

  LayerInputSpec spec_;
  Linear gate_;
  Linear out_;
};

}  // namespace

LayerInputs build_layer_inputs(ModuleBuilder& modules, const Architecture& a) {
  const std::string& base = a.names.base;
  const int64_t all = a.layers * a.layer_input_width;
  LayerInputs inputs{
      modules.word_table(base + "embed_tokens_per_layer", all),
      modules.from_stream("layer_inputs", {{base + "per_layer_model_projection", {Span{all}}}},
                          /*bias=*/false),
      modules.head_norm(base + "per_layer_projection_norm", a.layer_input_width)};
  // The projection is to be divided by the root of the hidden size, which only epsilon notices.
  inputs.norm.epsilon *= static_cast<float>(a.hidden);
  modules.end_block();
  return inputs;
}

std::function<View(const View&)> layer_inputs_forward(Pass& pass, const View& embedded) {
  if (!pass.model.layer_inputs) return std::identity{};
  const LayerInputs& own = *pass.model.layer_inputs;
  const float of_both = std::sqrt(0.5F);
  const float of_table = std::sqrt(static_cast<float>(own.norm.width));

  const LinearResult projected =
      linear_forward(pass, own.projection, gather_tokens(pass, embedded));
  const View sum = pass.beside(projected.y, ".sum");
  const NormedHeads normed = norm_heads(pass, own.norm, projected.y, sum);
  const View rows = look_up_words(pass, own.table);
  pass.builder.all_reduce(rows, Axis::Tensor);
  pass.builder.emit<ops::Scale>({.in = rows, .addend = sum, .out = sum}, {of_table});
  pass.layer_inputs = {pass.scaled(sum, of_both, /*in_place=*/true)};

  return [=, &own, &pass](const View& dembedded) {
    const View dsum = pass.scaled(pass.layer_inputs.gradient, of_both, /*in_place=*/true);
    const View drows = pass.beside(dsum, ".rows");
    pass.builder.emit<ops::Scale>({.in = dsum, .out = drows}, {of_table});
    pass.builder.all_reduce(drows, Axis::Tensor);
    look_up_words_backward(pass, own.table, drows);
    const View dprojected = pass.beside(dsum, ".projected");
    norm_heads_backward(pass, own.norm, normed, dsum, dprojected);
    const View dx = linear_backward(pass, own.projection, gather_tokens(pass, embedded),
                                    projected.adapted, dprojected);
    pass.builder.emit<ops::Residual>({.x = dx, .addend = dembedded});
    return dx;
  };
}

std::unique_ptr<Mixer> LayerInputSpec::build(ModuleBuilder& modules,
                                             const std::string& prefix) const {
  return std::make_unique<LayerInput>(*this, modules, prefix);
}

std::string LayerInputSpec::summary() const { return cat("embeddings of ", width); }

}  // namespace trimtab
