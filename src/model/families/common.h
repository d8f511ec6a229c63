#pragma once

// What several families read alike.

#include "model/config_reader.h"
#include "model/mixers/mlp.h"

namespace trimtab {

/// The fallback holds if the key is left out. If it is null, there is one for each query head.
int64_t read_kv_heads(const ConfigReader& config, int64_t heads, int64_t fallback);
/// The size of a head where the heads make up the hidden size, whose key is given.
int64_t read_even_heads(const ConfigReader& config, const std::string& key, int64_t hidden,
                        int64_t heads);
Activation read_gelu(const ConfigReader& config, const std::string& key, const char* fallback);
/// 4,096 if the key is left out, and 0 if it is null.
int64_t read_window(const ConfigReader& config);
float read_dropout(const ConfigReader& config, const std::string& key, double fallback);

}  // namespace trimtab
