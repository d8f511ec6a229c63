#pragma once

#include <string>
#include <vector>

#include "model/model.h"

namespace trimtab {

/// Whether the module is saved whole in the adapter.
bool saves_whole(const ModelSettings& settings, const std::string& module);

/// Adds a model's parameters, and decides of each whether it trains, in which form it is held, and
/// under which name it is saved.
class ParameterList {
 public:
  ParameterList(Model& model, const ModelSettings& settings) : model_(model), settings_(settings) {}

  /// What is added from now on belongs to the next block.
  void end_block() { ++block_; }
  [[nodiscard]] int block() const { return block_; }

  // Each takes a parameter with its shape, spans and initialiser, and `partial` set if copies of it
  // would get terms of its gradient.

  /// The weight of a module, or another of its tensors.
  ParameterId weight(const std::string& module, Parameter parameter,
                     const std::string& tensor = "weight");
  /// The same for a linear module of a layer, which may be quantised.
  ParameterId linear_weight(const std::string& module, Parameter parameter,
                            const std::string& tensor = "weight");
  ParameterId bias(const std::string& module, Parameter parameter,
                   const std::string& tensor = "bias");
  /// What only an adapter has; `name` is without PEFT's prefix.
  ParameterId of_adapter(const std::string& name, Parameter parameter);
  ParameterId constant(Parameter parameter);

 private:
  [[nodiscard]] bool adapts(const std::string& module) const;
  /// None if it is held as it is computed with.
  [[nodiscard]] std::optional<PackedFormat> format_of(const std::string& module,
                                                      bool of_experts) const;
  [[nodiscard]] PackedLayout layout_of(const Parameter& parameter, PackedFormat format) const;
  ParameterId add(Parameter parameter, bool trains);

  Model& model_;
  const ModelSettings& settings_;
  int block_ = 0;
};

}  // namespace trimtab
