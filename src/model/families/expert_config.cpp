#include "model/families/expert_config.h"

namespace trimtab {

ExpertsSpec read_experts(const ConfigReader& config, Architecture& model, Activation activation,
                         const ExpertKeys& keys) {
  ExpertsSpec experts;
  const char* key = config.has("num_local_experts") ? "num_local_experts" : keys.count;
  model.experts.count = experts.count = config.size(key, RouteAttrs::kMostExperts);
  model.experts.balance = static_cast<float>(config.number("router_aux_loss_coef", 0.001));
  experts.intermediate = config.size(keys.intermediate, limit::kIntermediate);
  experts.router.route.top_k = config.size(keys.top_k, experts.count);
  experts.activation.function = activation;
  return experts;
}

MlpSpec::Names mlp_names(const std::string& module) {
  return {module + ".gate_proj", module + ".up_proj", module + ".down_proj"};
}

ExpertFiles a_tensor_for_each_expert() { return {{}, {"gate_proj", "up_proj", "down_proj"}}; }

}  // namespace trimtab
