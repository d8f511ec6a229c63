#pragma once

// LoRA on routers and experts, which are tensors and no linear modules: PEFT's target_parameters.

#include "pretrained/module_names.h"

namespace trimtab {

/// The linear modules that they were before Transformers fused them, as PEFT still takes them in
/// target_modules for some families.
Names former_modules(const Model& model);

/// Adds those that target_modules names so to the config's target_parameters. A gate and an up
/// share one adapter, of twice the rank and alpha.
void target_former_modules(Json& config, const Model& model, const NameRules& rules);

/// What the config's target_parameters name. Throws an InputError if an entry names nothing.
Names targeted_parameters(const Json& config, const Model& model, const NameRules& rules);

}  // namespace trimtab
