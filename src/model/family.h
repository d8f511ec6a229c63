#pragma once

#include <string_view>

#include "model/architecture.h"
#include "model/config_reader.h"

namespace trimtab {

/// A model with towers for images or sound around a text model, which its text_config describes.
struct Multimodal {
  bool tied_head = false;         ///< Unless the outer config says otherwise.
  bool text_comes_first = false;  ///< Its files have "language_model.model." for the text model.
};

/// How the configs of one model type are read.
struct Family {
  std::string_view model_type;
  std::string_view transformers_class;
  Architecture (*describe)(const ConfigReader&);
  const char* layers_key = "num_hidden_layers";
  std::optional<Multimodal> multimodal = {};
  bool reads_per_layer_config = false;
};

/// A family's file defines one of these as a constant, which makes the family known. That needs the
/// file to be linked as an object: from an archive, nothing would pull it in.
struct RegisteredFamily {
  explicit RegisteredFamily(const Family& family) noexcept;
};

/// Rejects an unknown model type with the list of known ones.
const Family& family_of(const ConfigReader& config);

}  // namespace trimtab
