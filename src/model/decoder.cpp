#include "model/decoder.h"

#include <algorithm>
#include <utility>

#include "model/norm.h"
#include "model/supervised.h"
#include "model/tensor_group.h"
#include "ops/kinds/residual.h"
#include "ops/kinds/scale.h"

namespace trimtab {
namespace {

Normed mixer_input(Pass& pass, const Sublayer& sublayer, const View& x) {
  const Normed normed = sublayer.norm ? norm_forward(pass, *sublayer.norm, x) : Normed{x, {}};
  return sublayer.mixer->takes_stream() ? normed
                                        : Normed{gather_tokens(pass, normed.y), normed.rstd};
}

/// Times the layer's scalar, if it has one. The backward is the same.
View with_scalar(Pass& pass, const DecoderLayer& layer, const View& x) {
  if (layer.scalar.empty()) return x;
  const View out = pass.beside(x, ".scaled");
  pass.builder.emit<ops::Scale>({.in = x, .factor = pass.weights.value(layer.scalar), .out = out});
  return out;
}

}  // namespace

LayerActivations::OfSublayer sublayer_forward(Pass& pass, const Sublayer& sublayer, const View& x,
                                              View& stream) {
  const Normed normed = mixer_input(pass, sublayer, x);
  const bool as_it_is = !sublayer.post_norm && sublayer.scale == 1;
  Mixed mixed = sublayer.mixer->forward(pass, normed.y, {stream, /*adds=*/as_it_is});
  const Normed post =
      sublayer.post_norm ? norm_forward(pass, *sublayer.post_norm, mixed.y) : Normed{mixed.y, {}};
  if (sublayer.scale != 1) {
    pass.builder.emit<ops::Scale>({.in = post.y, .addend = stream, .out = post.y},
                                  {sublayer.scale});
  } else if (!as_it_is && stream) {
    pass.builder.emit<ops::Residual>({.x = post.y, .addend = stream});
  }
  stream = post.y;
  return {x, normed.rstd, std::move(mixed.backward), mixed.y, post.rstd};
}

View sublayer_backward(Pass& pass, const Sublayer& sublayer,
                       const LayerActivations::OfSublayer& own, const View& doutput,
                       const View& dresidual) {
  View dmixed = pass.scaled(doutput, sublayer.scale, /*in_place=*/false);
  if (sublayer.post_norm)
    dmixed = norm_backward(pass, *sublayer.post_norm, own.mixed, own.post_rstd, dmixed, {});
  const View dnormed = own.backward(dmixed, [&] { return mixer_input(pass, sublayer, own.x).y; });
  const View addend = with_rows_of(pass, dresidual, own.x);
  if (sublayer.norm) return norm_backward(pass, *sublayer.norm, own.x, own.rstd, dnormed, addend);
  if (addend) pass.builder.emit<ops::Residual>({.x = dnormed, .addend = addend});
  return dnormed;
}

LayerActivations layer_forward(Pass& pass, const DecoderLayer& layer, const View& x) {
  LayerActivations saved{.x = x, .y = x};
  View input = x;
  const bool narrows = &layer == &pass.model.layers.back() &&
                       !pass.model.partition.sequence_parallel && pass.long_row == nullptr;
  auto looking_back = std::ranges::count_if(
      layer.sublayers, [](const Sublayer& sublayer) { return sublayer.mixer->looks_back(); });
  for (const Sublayer& sublayer : layer.sublayers) {
    if (!sublayer.parallel) input = saved.y;
    if (narrows && looking_back == 0) input = supervised_rows(pass, input);
    looking_back -= sublayer.mixer->looks_back() ? 1 : 0;
    if (narrows && looking_back == 0) saved.y = supervised_rows(pass, saved.y);
    saved.sublayers.push_back(sublayer_forward(pass, sublayer, input, saved.y));
  }
  saved.y = with_scalar(pass, layer, saved.y);
  return saved;
}

View layer_backward(Pass& pass, const DecoderLayer& layer, const LayerActivations& saved,
                    const View& dy) {
  View dx = with_scalar(pass, layer, dy);
  View doutput = dx;  // parallel sublayers share it, as neither reads the other's output
  for (std::size_t i = layer.sublayers.size(); i-- > 0;) {
    dx = sublayer_backward(pass, layer.sublayers[i], saved.sublayers[i], doutput, dx);
    if (!layer.sublayers[i].parallel) doutput = dx;
  }
  return with_rows_of(pass, dx, saved.x);
}

}  // namespace trimtab
