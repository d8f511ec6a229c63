#pragma once

#include <string_view>

#include "model/architecture.h"
#include "model/config_reader.h"

namespace trimtab {

/// How the configs of one model type are read.
struct Family {
  std::string_view model_type;
  std::string_view transformers_class;
  Architecture (*describe)(const ConfigReader&);
  const char* layers_key = "num_hidden_layers";
};

/// A family's file defines one of these as a constant, which makes the family known. That needs the
/// file to be linked as an object: from an archive, nothing would pull it in.
struct RegisteredFamily {
  explicit RegisteredFamily(const Family& family) noexcept;
};

/// Rejects an unknown model type with the list of known ones.
const Family& family_of(const ConfigReader& config);

}  // namespace trimtab
