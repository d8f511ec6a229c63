#pragma once

// What the families with experts read alike.

#include "model/config_reader.h"
#include "model/mixers/experts.h"

namespace trimtab {

/// The keys of their sizes. Transformers takes num_local_experts for the first, and writes that.
struct ExpertKeys {
  const char* count = "num_experts";
  const char* intermediate = "moe_intermediate_size";
  const char* top_k = "num_experts_per_tok";
};

/// Reads experts with a normalised softmax for a router, and sets the model's traits for them.
ExpertsSpec read_experts(const ConfigReader& config, Architecture& model, Activation activation,
                         const ExpertKeys& keys = {});

/// The modules of an MLP within that one.
MlpSpec::Names mlp_names(const std::string& module);

/// As Qwen's and DeepSeek's are published.
ExpertFiles a_tensor_for_each_expert();

}  // namespace trimtab
