#pragma once

#include "model/architecture.h"
#include "model/config_reader.h"

namespace trimtab {

Architecture describe_llama(const ConfigReader& config);
Architecture describe_qwen2(const ConfigReader& config);

}  // namespace trimtab
