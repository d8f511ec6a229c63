#pragma once

#include <optional>
#include <string>
#include <vector>

#include "trimtab/settings.h"

namespace trimtab {

constexpr Quantisation quantisation_of(bool fp4, bool nested) {
  using enum Quantisation;
  if (fp4) return nested ? NestedFp4 : Fp4;
  return nested ? NestedNf4 : Nf4;
}
constexpr bool is_fp4(Quantisation kind) { return kind >= Quantisation::Fp4; }
constexpr bool is_nested(Quantisation kind) { return kind == quantisation_of(is_fp4(kind), true); }

/// What a job generates with: so many sequences at once, of so many tokens with their replies.
struct CacheSize {
  std::int64_t slots = 0;  ///< 0 for a job that does not generate.
  std::int64_t length = 0;
};

struct LoraTarget {
  /// Full name, such as "model.layers.0.self_attn.q_proj", or one of Model::linear_parameters.
  std::string module;
  std::int64_t rank = 0;
  float scale = 1;
};

/// Which biases train beside LoRA.
enum class LoraBias : std::uint8_t { None, All, OfAdapted };

struct ModelSettings {
  std::string config;            ///< The text of a Transformers config.json.
  std::vector<LoraTarget> lora;  ///< Empty for full fine-tuning.
  float lora_dropout = 0;
  bool untie_head = false;       ///< The files hold a head that differs from the tied embedding.
  bool frozen = false;           ///< Nothing trains: the job only loads and evaluates.
  bool scores = false;           ///< As in Architecture, whatever the config says.
  bool dropout = true;           ///< Or else there is none, in the model or its adapter.
  float noise = 0;               ///< NEFTune's alpha.
  std::int64_t vocabulary = 0;   ///< Unless 0, it replaces the config's; words may be added.
  std::optional<float> balance;  ///< The balancing loss's coefficient, in place of the config's.

  // These need LoRA.
  Quantisation quantisation =
      Quantisation::None;  ///< Of the layers' weights, unless the files are.
  bool dora = false;
  LoraBias lora_bias = LoraBias::None;
  std::vector<std::string> saved_modules;    ///< Full names of modules that train whole.
  std::vector<std::int64_t> trained_tokens;  ///< Distinct ids, whose rows train in `token_modules`.
  std::vector<std::string> token_modules;    ///< The embedding, and the head unless it is tied.
};

}  // namespace trimtab
