#include "model/decoder.h"

#include <algorithm>
#include <utility>

#include "model/norm.h"
#include "model/supervised.h"
#include "model/tensor_group.h"

namespace trimtab {

LayerActivations layer_forward(Pass& pass, const DecoderLayer& layer, const View& x) {
  LayerActivations saved{.x = x, .y = x};
  View input = x;
  const bool narrows =
      &layer == &pass.model.layers.back() && !pass.model.partition.sequence_parallel;
  auto looking_back = std::ranges::count_if(
      layer.sublayers, [](const Sublayer& sublayer) { return sublayer.mixer->looks_back(); });
  for (const Sublayer& sublayer : layer.sublayers) {
    if (!sublayer.parallel) input = saved.y;
    if (narrows && looking_back == 0) input = supervised_rows(pass, input);
    looking_back -= sublayer.mixer->looks_back() ? 1 : 0;
    if (narrows && looking_back == 0) saved.y = supervised_rows(pass, saved.y);
    const Normed normed = norm_forward(pass, sublayer.norm, input);
    Mixed mixed = sublayer.mixer->forward(pass, gather_tokens(pass, normed.y), saved.y);
    saved.sublayers.push_back({input, normed.rstd, std::move(mixed.backward)});
    saved.y = mixed.y;
  }
  return saved;
}

View layer_backward(Pass& pass, const DecoderLayer& layer, const LayerActivations& saved,
                    const View& dy) {
  View dx = dy;
  View doutput = dy;  // parallel sublayers share it, as neither reads the other's output
  for (std::size_t i = layer.sublayers.size(); i-- > 0;) {
    const Sublayer& sublayer = layer.sublayers[i];
    const LayerActivations::OfSublayer& own = saved.sublayers[i];
    const View dnormed = own.backward(
        doutput, [&] { return gather_tokens(pass, norm_forward(pass, sublayer.norm, own.x).y); });
    dx =
        norm_backward(pass, sublayer.norm, own.x, own.rstd, dnormed, with_rows_of(pass, dx, own.x));
    if (!sublayer.parallel) doutput = dx;
  }
  return with_rows_of(pass, dx, saved.x);
}

}  // namespace trimtab
