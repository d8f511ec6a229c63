#pragma once

// What an adapter trains, by PEFT's rules: factors, whole modules, and tokens' rows.

#include "core/console.h"
#include "pretrained/files.h"
#include "pretrained/module_names.h"

namespace trimtab {

inline constexpr int64_t kMostWords = 4 * 1024 * 1024;

/// Each LoRA setting, and its key in adapter_config.json.
inline constexpr std::array<std::pair<const char*, const char*>, 9> kPeftKeys{{
    {"lora_r", "r"},
    {"lora_alpha", "lora_alpha"},
    {"lora_dropout", "lora_dropout"},
    {"lora_target_modules", "target_modules"},
    {"lora_target_parameters", "target_parameters"},
    {"use_rslora", "use_rslora"},
    {"use_dora", "use_dora"},
    {"lora_bias", "bias"},
    {"lora_modules_to_save", "modules_to_save"},
}};

struct LoraRequest {
  Json settings;  ///< By the names in kPeftKeys.
  Names given;    ///< Of those. They have to agree with an adapter that is continued.
  NameRules rules;
};

struct Adapter {
  Json config;  ///< As adapter_config.json.
  std::vector<LoraTarget> targets;
  Names saved_modules;
  std::vector<int64_t> tokens;
  Names token_modules;

  /// In both of these, the rows of `new_tokens` have to train too.
  static Adapter create(const LoraRequest& request, const Model& model,
                        const std::vector<int64_t>& new_tokens, bool tied, const Console& console);
  static Adapter open(const LoraRequest& request, const AdapterFiles& files, const Model& model,
                      const std::vector<int64_t>& new_tokens, bool tied);

  /// By the names in kPeftKeys.
  [[nodiscard]] Json settings() const;
  /// A run saves only what it trains, so that has to say all about tables that are resized.
  [[nodiscard]] bool covers_resize(const Model& model, int64_t from, int64_t to, bool tied) const;
};

}  // namespace trimtab
