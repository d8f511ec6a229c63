#pragma once

// What several families read alike.

#include "model/config_reader.h"
#include "model/mixers/mlp.h"

namespace trimtab {

/// The fallback holds if the key is left out. If it is null, there is one for each query head.
int64_t read_kv_heads(const ConfigReader& config, int64_t heads, int64_t fallback,
                      const std::string& key = "num_key_value_heads");
/// The size of a head where the heads make up the hidden size, whose key is given.
int64_t read_even_heads(const ConfigReader& config, const std::string& key, int64_t hidden,
                        int64_t heads);
Activation read_activation(const ConfigReader& config, const std::string& key,
                           const char* fallback);
/// Whether each layer is of the `other` type, and not full_attention. `by_default` says so of a
/// layer where the config lists no layer_types.
std::vector<bool> read_layer_types(const ConfigReader& config, int64_t layers, const char* other,
                                   const std::function<bool(int64_t)>& by_default);
/// 4,096 if the key is left out, and 0 if it is null.
int64_t read_window(const ConfigReader& config);
/// 0 for none.
float read_softcap(const ConfigReader& config, const std::string& key);
/// Of the config inside a multimodal one, which may leave it out.
void require_text_type(const ConfigReader& config, const std::string& type);
float read_dropout(const ConfigReader& config, const std::string& key, double fallback);

}  // namespace trimtab
