#include "model/mixers/convolution.h"

#include "model/cache.h"
#include "model/linear.h"
#include "model/long_row.h"
#include "model/module_builder.h"
#include "model/sequences.h"
#include "ops/kinds/activation.h"
#include "ops/kinds/cache.h"
#include "ops/kinds/column_sum.h"
#include "ops/kinds/convert.h"
#include "ops/kinds/convolution.h"

namespace trimtab {
namespace {

constexpr ActivationAttrs kProduct{Activation::Identity};

/// x, with the earlier tokens of a long row that the filters reach.
View reached(Pass& pass, const View& x, const View& weight) {
  return pass.long_row == nullptr ? x : pass.long_row->with_halo(pass, x, weight.cols / x.cols - 1);
}

View positions_of(const Pass& pass) {
  return pass.long_row == nullptr ? pass.inputs.sequence_positions
                                  : pass.long_row->extended_positions();
}

class GatedConvolution final : public Mixer {
 public:
  GatedConvolution(const GatedConvolutionSpec& spec, ModuleBuilder& modules,
                   const std::string& prefix)
      : convolution_{modules.filters(prefix + "conv", {spec.channels}, spec.taps)} {
    const int64_t channels = spec.channels;
    if (spec.bias) convolution_.bias = {modules.cut_vector(prefix + "conv", "bias", channels, {})};
    in_ = modules.from_stream(prefix + "in",
                              {modules.in_runs(prefix + "in_proj", {channels, channels, channels})},
                              spec.bias);
    out_ = modules.to_stream(prefix + "out", prefix + "out_proj", modules.cut(channels), spec.bias);
  }

  Mixed forward(Pass& pass, const View& x, const Onto& onto) const override {
    const LinearResult wide = linear_forward(pass, in_, x);
    const LinearResult out = linear_forward(pass, out_, convolve(pass, wide.y).gated, onto);
    return {out.y, [this, &pass, wide, out](const View& dy, const Mixed::Input& input) {
              // All of this is cheap, and so was not kept.
              const Steps steps = convolve(pass, wide.y);
              const View d = linear_backward(pass, out_, steps.gated, out.adapted, dy);
              const auto [b, c, own] = thirds(wide.y);
              pass.builder.emit<ops::ActivateBackward>(
                  {.in = c, .up = steps.convolved, .dout = d, .din = c, .dup = d}, kProduct);
              const View dproduct = pass.beside(d, ".product");
              const View dall = room_by_sequence(pass, dproduct);
              convolution_.backward(pass, steps.product, by_token_backward(pass, d), dall);
              sum_copies(pass, dall, dproduct);
              pass.builder.emit<ops::ActivateBackward>(
                  {.in = b, .up = own, .dout = dproduct, .din = b, .dup = own}, kProduct);
              return linear_backward(pass, in_, input(), wide.adapted, wide.y);
            }};
  }

 private:
  struct Steps {
    View product;
    View convolved;
    View gated;
  };

  static std::array<View, 3> thirds(const View& wide) {
    const int64_t width = wide.cols / 3;
    return {wide.columns(0, width), wide.columns(width, width), wide.columns(2 * width, width)};
  }

  Steps convolve(Pass& pass, const View& wide) const {
    const auto [b, c, x] = thirds(wide);
    Steps steps{.product = pass.beside(x, ".product"), .gated = pass.beside(x, ".gated")};
    pass.builder.emit<ops::Activate>({.in = b, .up = x, .out = steps.product}, kProduct);
    steps.product = by_sequence(pass, steps.product);
    steps.convolved = by_token(pass, convolution_.forward(pass, steps.product));
    pass.builder.emit<ops::Activate>({.in = c, .up = steps.convolved, .out = steps.gated},
                                     kProduct);
    return steps;
  }

  Convolution convolution_;
  Linear in_;
  Linear out_;
};

}  // namespace

View Convolution::forward(Pass& pass, const View& x) const {
  const View y = pass.beside(x, ".convolved");
  const View weight = pass.weights.value(filters);
  if (pass.generates()) {
    const View states = slot_states(pass, pass.model.parameter(filters.front()).name, weight.cols);
    pass.builder.emit<ops::ConvolutionStep>(
        {x, pass.inputs.positions, pass.cache.slots, weight, pass.weights.value(bias), states, y});
    return y;
  }
  const View in = reached(pass, x, weight);
  const View out = in == x ? y : pass.beside(in, ".convolved");
  pass.builder.emit<ops::Convolution>(
      {in, positions_of(pass), weight, pass.weights.value(bias), out});
  if (out != y) pass.builder.emit<ops::Convert>({.in = out.at(Start::AfterHalo, y.rows), .out = y});
  return y;
}

void Convolution::backward(Pass& pass, const View& x, const View& dy, const View& dx) const {
  const View weight = pass.weights.value(filters);
  const View in = reached(pass, x, weight);
  const View dout = in == x ? dy : pass.filled(pass.beside(in, ".dout"));
  const View din = in == x ? dx : pass.beside(in, ".gradient");
  if (dout != dy)
    pass.builder.emit<ops::Convert>({.in = dy, .out = dout.at(Start::AfterHalo, dy.rows)});
  if (const View dfilters = pass.weights.gradient(filters))
    pass.builder.emit<ops::ConvolutionGradient>({in, positions_of(pass), dout, dfilters});
  if (const View dbias = pass.weights.gradient(bias))
    pass.builder.emit<ops::ColumnSum>({.in = dy, .total = dbias});
  pass.builder.emit<ops::Convolution>(
      {.in = dout, .positions = positions_of(pass), .weight = weight, .out = din},
      {.transposed = true});
  if (din != dx) pass.long_row->with_halo_backward(pass, din, dx);
}

std::unique_ptr<Mixer> GatedConvolutionSpec::build(ModuleBuilder& modules,
                                                   const std::string& prefix) const {
  return std::make_unique<GatedConvolution>(*this, modules, prefix + name + ".");
}

}  // namespace trimtab
