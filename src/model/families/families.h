#pragma once

// A family is a function from a config to an Architecture, and a row in architecture.cpp.

#include "model/architecture.h"
#include "model/config_reader.h"

namespace trimtab {

Architecture describe_gpt2(const ConfigReader& config);
Architecture describe_gpt_neox(const ConfigReader& config);
Architecture describe_llama(const ConfigReader& config);
Architecture describe_mistral(const ConfigReader& config);
Architecture describe_qwen2(const ConfigReader& config);
Architecture describe_qwen3(const ConfigReader& config);

// What several families read alike.

/// The fallback holds if the key is left out. If it is null, there is one for each query head.
int64_t read_kv_heads(const ConfigReader& config, int64_t heads, int64_t fallback);
/// The size of a head where the heads make up the hidden size, whose key is given.
int64_t read_even_heads(const ConfigReader& config, const std::string& key, const Architecture& a);
Activation read_gelu(const ConfigReader& config, const std::string& key, const char* fallback);
/// 4,096 if the key is left out, and 0 if it is null.
int64_t read_window(const ConfigReader& config);
float read_dropout(const ConfigReader& config, const std::string& key, double fallback);

}  // namespace trimtab
