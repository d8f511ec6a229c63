#pragma once

#include <optional>
#include <string>
#include <vector>

#include "trimtab/settings.h"

namespace trimtab {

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
  std::int64_t vocabulary = 0;   ///< Unless 0, it replaces the config's; words may be added.
  std::optional<float> balance;  ///< The balancing loss's coefficient, in place of the config's.

  // These need LoRA.
  Quantisation quantisation =
      Quantisation::None;  ///< Of the layers' weights, unless the files are.
  LoraBias lora_bias = LoraBias::None;
  std::vector<std::string> saved_modules;    ///< Full names of modules that train whole.
  std::vector<std::int64_t> trained_tokens;  ///< Distinct ids, whose rows train in `token_modules`.
  std::vector<std::string> token_modules;    ///< The embedding, and the head unless it is tied.
};

}  // namespace trimtab
