#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "model/parameter_list.h"

namespace trimtab {

/// One of Transformers' linear modules.
struct LinearModule {
  std::string name;
  std::vector<Span> outputs;  ///< Several where a tensor group cuts each by itself.
  bool exact = false;         ///< It is never quantised.
  bool bare = false;          ///< It is no torch.nn.Linear, so PEFT knows it by its weight's name.

  [[nodiscard]] int64_t all_outputs() const { return outputs.back().first + outputs.back().total; }
};

/// Adds modules to a model, each with its parameters and the adapter that the settings give it. So
/// a mixer names its modules and their cuts, and knows nothing of LoRA, NF4 or what trains.
class ModuleBuilder {
 public:
  ModuleBuilder(Model& model, const ModelSettings& settings);

  [[nodiscard]] const Architecture& architecture() const { return a_; }
  [[nodiscard]] int tensor_ranks() const { return model_.partition.tensor_ranks; }
  /// Channels that the tensor group cuts.
  [[nodiscard]] Span cut(int64_t channels) const { return {channels, tensor_ranks()}; }

  /// Modules that all read the residual stream.
  Linear from_stream(std::string name, const std::vector<LinearModule>& modules, bool bias);
  /// A module whose output is added to the residual stream, after the model's dropout.
  Linear to_stream(std::string name, const std::string& module, Span inputs, bool bias);
  /// Modules that all read something else.
  Linear linear(std::string name, const std::vector<LinearModule>& modules, Span inputs, bool bias);
  /// The two projections of a layer's experts, which are tensors of that module.
  std::pair<ExpertLinear, ExpertLinear> experts(const std::string& module, int64_t intermediate,
                                                bool bias);
  /// Returns the layer's number among those with experts.
  int64_t count_routed_layer() { return model_.routed_layers++; }
  /// A module whose outputs are these runs of channels, each of which the tensor group cuts.
  [[nodiscard]] LinearModule in_runs(std::string name, const std::vector<int64_t>& runs) const;
  /// A norm whose weight all heads share, and has `offset` added to it.
  HeadNorm head_norm(const std::string& module, int64_t head_dim, float offset);
  HeadNorm head_norm(const std::string& module, int64_t head_dim) {
    return head_norm(module, head_dim, a_.norm_offset);
  }
  /// The filters of a convolution, whose channels are as for `in_runs`.
  Fused filters(const std::string& module, const std::vector<int64_t>& runs, int64_t taps);
  /// A module's vector, which the tensor group cuts. It counts as a bias if its name ends so.
  ParameterId cut_vector(const std::string& module, const std::string& tensor, int64_t length,
                         Initialiser initialiser);
  /// A module's factors, of which each rank of a tensor group gets a term of the gradient.
  ParameterId factors(const std::string& module, const std::string& tensor, int64_t length);
  ParameterId buffer(const std::string& name, int64_t length, float value);
  /// Takes channels that no other dropout has.
  DropoutAttrs dropout(float probability, int64_t channels);

  /// A norm of the residual stream. `partial` is as in Parameter.
  Norm norm(const std::string& module, bool partial);
  Sublayer sublayer(const SublayerSpec& spec, const std::string& prefix);
  /// What is added from now on belongs to the next block.
  void end_block() { list_.end_block(); }
  [[nodiscard]] int block() const { return list_.block(); }

  ParameterId score();

  // Each of these is one or more blocks of its own.
  WordTable word_table(const std::string& module, int64_t width);
  ParameterId position_table(const std::string& module);

  /// The LoRA adapter of a module, if the settings give it one.
  std::optional<Lora> adapter(const LinearModule& module, Span inputs, int64_t first_output);
  /// Throws an InputError if the settings adapt a module that was not added.
  void check_lora_targets() const;

 private:
  [[nodiscard]] Parameter matrix(Span rows, Span cols, Content content = Content::Base) const;
  /// Takes the settings' target of that name, if they have one.
  std::optional<LoraTarget> claim(const std::string& name);
  /// Without its weights, which come last, as their slices end blocks.
  ExpertLinear expert_extras(const std::string& module, const std::string& tensor, int64_t inputs,
                             int64_t outputs, bool bias, bool wrapped);
  void add_slices(ExpertLinear& linear, const std::string& module, const std::string& tensor);
  void add_magnitudes(Lora& lora, const LinearModule& module, const Fused& weight);
  void append(Linear& linear, const Projection& next) const;

  Model& model_;
  const Architecture& a_;
  const ModelSettings& settings_;
  ParameterList list_;
  std::map<std::string, LoraTarget> unclaimed_;
  // The next channels for the adapters' dropouts, and for those of the model itself.
  std::uint32_t lora_channels_ = 0;
  std::uint32_t base_channels_ = 1U << 31U;
};

}  // namespace trimtab
