#pragma once

// The files of a model and of an adapter, as a front has found and read them.

#include <array>
#include <functional>

#include "core/folder.h"
#include "core/json.h"

namespace trimtab {

namespace file_name {

inline constexpr const char* kConfig = "config.json";
inline constexpr const char* kGenerationConfig = "generation_config.json";
inline constexpr const char* kWeights = "model.safetensors";
inline constexpr const char* kIndex = "model.safetensors.index.json";
inline constexpr const char* kAdapterConfig = "adapter_config.json";
inline constexpr const char* kAdapterWeights = "adapter_model.safetensors";
inline constexpr const char* kProvenance = "trimtab.json";
/// What a loader looks for first, and next.
inline constexpr std::array kEntries{kIndex, kWeights, kAdapterWeights};
inline constexpr std::array kPickledEntries{"pytorch_model.bin.index.json", "pytorch_model.bin",
                                            "adapter_model.bin"};
/// What a run saves besides its records, or what would be loaded in place of that.
inline constexpr std::array kSaved{kConfig,
                                   kGenerationConfig,
                                   "*.safetensors",
                                   kIndex,
                                   kAdapterConfig,
                                   kProvenance,
                                   "tokenizer.json",
                                   "tokenizer.model",
                                   "tokenizer_config.json",
                                   "special_tokens_map.json",
                                   "added_tokens.json",
                                   "vocab.json",
                                   "merges.txt",
                                   "chat_template.jinja",
                                   "additional_chat_templates/*.jinja",
                                   "chat_template.json",
                                   "preprocessor_config.json",
                                   "video_preprocessor_config.json",
                                   "processor_config.json"};

}  // namespace file_name

/// The part of a config.json that describes the text model.
inline Json text_config(const Json& config) {
  return field(config, "text_config").is_object() ? config["text_config"] : config;
}

struct ModelFiles {
  std::string name;  ///< By which Transformers loads it from anywhere: a hub name or absolute path.
  std::optional<std::string> commit;
  std::string folder;
  Json config;
  Json generation;  ///< Null if it has no generation config.
  /// Its safetensors files; none for random weights. Without `fetch` nothing is downloaded or
  /// converted. Throws an InputError if they are not there.
  std::function<std::vector<std::string>(bool fetch)> weights;

  static ModelFiles of_folder(const Path& folder);
};

/// For a temporary copy of a model that a script has loaded: where that came from.
struct Origin {
  std::optional<std::string> name;
  std::optional<std::string> commit;
  std::function<ModelFiles()> open;  ///< Throws an InputError if it is out of reach.
};

struct AdapterFiles {
  std::string name;
  std::string folder;
  Json config;  ///< With PEFT's defaults, and checked for their types.
  std::string weights;
  Json generation;
  Json settings;  ///< Those that its other files do not show, as Provenance has them.
  Json bases;
};

/// How a saved result was trained. It travels with the result, where its run's records do not.
struct Provenance {
  std::optional<int64_t> step;  ///< At which the run saved it.
  /// Those that its other files do not show, and without which it gives other numbers.
  Json settings = Json::object();
  Json bases = Json::array();  ///< The facts of each model that an adapter belongs to.

  void write(const Path& folder) const;
};

/// Also true of a damaged one, unless what is left is a whole model or adapter.
bool is_checkpoint(const Path& folder);

}  // namespace trimtab
