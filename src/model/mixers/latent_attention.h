#pragma once

#include "model/mixer.h"
#include "model/rope.h"

namespace trimtab {

/// Causal attention whose keys and values, and perhaps queries, are projected from a narrow normed
/// latent. The channels of the keys that RoPE turns bypass it, and all heads share them. A tensor
/// group cuts it by heads, and each rank computes the latents.
struct LatentAttentionSpec final : MixerSpec {
  int64_t heads = 0;
  int64_t query_rank = 0;  ///< 0 if the queries have no latent.
  int64_t kv_rank = 0;
  int64_t plain_dim = 0;  ///< The channels of a query or key that do not turn.
  int64_t rope_dim = 0;
  int64_t value_dim = 0;
  bool interleaved = true;  ///< Neighbouring channels turn together.
  bool bias = false;
  float scale = 0;
  Rope rope;

  std::unique_ptr<Mixer> build(ModuleBuilder& modules, const std::string& prefix) const override;
  [[nodiscard]] bool divides_among(int64_t tensor_ranks) const override;
  [[nodiscard]] MixerCost cost(int64_t hidden) const override;
  [[nodiscard]] std::string summary() const override;
};

}  // namespace trimtab
