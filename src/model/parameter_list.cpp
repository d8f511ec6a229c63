#include "model/parameter_list.h"

#include <numeric>

#include "core/text.h"
#include "trimtab/error.h"

namespace trimtab {
namespace {

constexpr const char* kPeftPrefix = "base_model.model.";

/// The longest runs of a rank's elements, up to `block`, that each lie in one block of the tensor.
int64_t run_within(int64_t block, const Span& rows, const Span& cols) {
  if (cols.parts > 1) return cols.total % cols.parts == 0 ? std::gcd(block, cols.size) : 1;
  block = std::gcd(block, cols.total * rows.first);
  if (rows.parts == 1) return block;
  return std::gcd(block, cols.total * (rows.total % rows.parts == 0 ? rows.size : 1));
}

}  // namespace

bool saves_whole(const ModelSettings& settings, const std::string& module) {
  return std::ranges::count(settings.saved_modules, module) > 0;
}

bool ParameterList::adapts(const std::string& module) const {
  return std::ranges::count(settings_.lora, module, &LoraTarget::module) > 0;
}

bool ParameterList::quantises(const std::string& module) const {
  const auto names = [&](const std::string& name) {
    const auto matches = [&](const std::string& own) {
      return own == name || own.starts_with(name + ".") || own.ends_with("." + name);
    };
    return matches(module) || matches(model_.architecture.names.in_files(module));
  };
  const bool trains = !settings_.frozen && settings_.lora.empty();
  return model_.quantisation != Quantisation::None && !trains && !saves_whole(settings_, module) &&
         std::ranges::none_of(model_.architecture.unquantised, names);
}

ParameterId ParameterList::weight(const std::string& module, Parameter parameter,
                                  const std::string& tensor) {
  if (model_.modules.empty() || model_.modules.back() != module) model_.modules.push_back(module);
  parameter.base_name = cat(model_.architecture.names.in_files(module), ".", tensor);
  parameter.adapter = saves_whole(settings_, module);
  parameter.name = parameter.adapter ? cat(kPeftPrefix, module, ".", tensor) : parameter.base_name;
  const bool trains = parameter.adapter || settings_.lora.empty();
  return add(std::move(parameter), trains);
}

ParameterId ParameterList::linear_weight(const std::string& module, Parameter parameter) {
  if (quantises(module)) {
    if (model_.architecture.transposed)
      throw InputError("this family's Conv1D layers cannot be quantised; drop load_in_4bit");
    const bool nested = model_.quantisation == Quantisation::NestedNf4;
    parameter.packed = {parameter.size(), run_within(64, parameter.rows, parameter.cols),
                        nested ? run_within(64 * 256, parameter.rows, parameter.cols) : 0};
  }
  return weight(module, std::move(parameter));
}

ParameterId ParameterList::bias(const std::string& module, Parameter parameter,
                                const std::string& tensor) {
  const LoraBias which = settings_.lora_bias;
  parameter.base_name = cat(model_.architecture.names.in_files(module), ".", tensor);
  parameter.decays = false;
  parameter.adapter = saves_whole(settings_, module) || which == LoraBias::All ||
                      (which == LoraBias::OfAdapted && adapts(module));
  parameter.name = parameter.adapter
                       ? cat(kPeftPrefix, module, adapts(module) ? ".base_layer." : ".", tensor)
                       : parameter.base_name;
  const bool trains = parameter.adapter || settings_.lora.empty();
  return add(std::move(parameter), trains);
}

ParameterId ParameterList::of_adapter(const std::string& name, Parameter parameter) {
  parameter.name = kPeftPrefix + name;
  parameter.adapter = true;
  return add(std::move(parameter), /*trains=*/true);
}

ParameterId ParameterList::constant(Parameter parameter) {
  return add(std::move(parameter), /*trains=*/false);
}

ParameterId ParameterList::add(Parameter parameter, bool trains) {
  parameter.block = block_;
  parameter.trainable = trains && !settings_.frozen;
  parameter.copies = model_.partition.tensor_ranks / (parameter.rows.parts * parameter.cols.parts);
  parameter.partial &= parameter.copies > 1;
  model_.parameters.push_back(std::move(parameter));
  return static_cast<ParameterId>(model_.parameters.size() - 1);
}

}  // namespace trimtab
