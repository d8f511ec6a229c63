// The parameters of experts.

#include <cmath>

#include "core/text.h"
#include "model/module_builder.h"

namespace trimtab {
namespace {

constexpr const char* kGateUp = "gate_up_proj";
constexpr const char* kDown = "down_proj";

}  // namespace

std::pair<ExpertLinear, ExpertLinear> ModuleBuilder::experts(const std::string& module,
                                                             int64_t intermediate, bool bias) {
  // PEFT wraps the module once for each adapted tensor, the last one outermost.
  const bool wrapped = unclaimed_.contains(cat(module, ".", kDown));
  ExpertLinear in = expert_extras(module, kGateUp, a_.hidden, 2 * intermediate, bias, wrapped);
  ExpertLinear down = expert_extras(module, kDown, intermediate, a_.hidden, bias, false);
  add_slices(in, module, kGateUp);
  add_slices(down, module, kDown);
  return {std::move(in), std::move(down)};
}

ExpertLinear ModuleBuilder::expert_extras(const std::string& module, const std::string& tensor,
                                          int64_t inputs, int64_t outputs, bool bias,
                                          bool wrapped) {
  const int64_t count = a_.experts.count;
  const int parts = tensor_ranks() * model_.partition.expert_ranks;
  ExpertLinear linear{.name = cat(module, ".", tensor), .inputs = inputs, .outputs = outputs};
  if (bias) {
    const Parameter rows{
        .shape = {count, outputs}, .rows = {count, parts}, .cols = {outputs}, .of_experts = true};
    linear.bias = {list_.bias(module, rows, tensor + "_bias")};
  }
  model_.linear_parameters.push_back(linear.name);
  const std::optional<LoraTarget> target = claim(linear.name);
  if (!target) return linear;

  Parameter a = matrix({count * target->rank, parts}, {inputs}, Content::LoraFactor);
  a.initialiser = {Initialiser::Kind::Uniform, 1 / std::sqrt(static_cast<float>(inputs))};
  Parameter b = matrix({outputs * target->rank}, {count, parts}, Content::LoraFactor);
  b.shape = {outputs, target->rank, count};
  b.initialiser = {};
  a.of_experts = b.of_experts = true;
  const std::string wrapper = wrapped ? module + ".base_layer" : module;
  model_.layer_loras.push_back({.module = linear.name,
                                .a = list_.of_adapter(wrapper + ".lora_A.weight", a),
                                .b = {list_.of_adapter(wrapper + ".lora_B.weight", b)},
                                .scale = target->scale});
  linear.lora = model_.layer_loras.back();
  return linear;
}

void ModuleBuilder::add_slices(ExpertLinear& linear, const std::string& module,
                               const std::string& tensor) {
  const int64_t count = a_.experts.count;
  const int parts = tensor_ranks() * model_.partition.expert_ranks;
  const int64_t slices = std::min(model_.partition.expert_slices, count / parts);
  const int64_t rows = a_.experts.transposed ? linear.inputs : linear.outputs;
  const int64_t cols = a_.experts.transposed ? linear.outputs : linear.inputs;
  for (int64_t i = 0; i < slices; ++i) {
    if (slices > 1) end_block();
    const Cut slice = Cut::of(count / parts, slices, i);
    Parameter stack =
        matrix({count * rows, parts, 0, slice.first * rows, slice.count * rows}, {cols});
    stack.shape = {count, rows, cols};
    stack.of_experts = true;
    linear.slices.push_back(list_.linear_weight(module, stack, tensor));
  }
  if (slices > 1) end_block();
  // MXFP4 is held as it is stored, which is the other way round than its dequantised tensor.
  const std::optional<PackedLayout>& packed = model_.parameter(linear.slices.front()).packed;
  linear.transposed = a_.experts.transposed && (!packed || packed->format != PackedFormat::Mxfp4);
}

}  // namespace trimtab
