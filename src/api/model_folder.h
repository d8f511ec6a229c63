#pragma once

#include <string>
#include <vector>

#include "model/model.h"
#include "trimtab/trainer.h"

namespace trimtab {

std::string read_config(const std::string& folder);

/// The one safetensors file, or those that the index names.
std::vector<std::string> weight_files(const std::string& folder);

void write_config(const std::string& folder, const ModelSettings& settings, DType dtype);
void write_adapter_config(const std::string& folder, const TrainerSettings& settings,
                          const ModelSettings& model);

}  // namespace trimtab
