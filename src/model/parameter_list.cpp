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

std::optional<PackedFormat> ParameterList::format_of(const std::string& module,
                                                     bool of_experts) const {
  const auto names = [&](const std::string& name) {
    const auto matches = [&](const std::string& own) {
      return own == name || own.starts_with(name + ".") || own.ends_with("." + name);
    };
    return matches(module) || matches(model_.architecture.names.in_files(module));
  };
  const bool trains = !settings_.frozen && settings_.lora.empty();
  const Architecture& a = model_.architecture;
  if (trains || saves_whole(settings_, module) || std::ranges::any_of(a.unquantised, names))
    return {};
  const bool in_mxfp4 = a.stored_format == PackedFormat::Mxfp4;
  if (in_mxfp4 && of_experts) return PackedFormat::Mxfp4;
  if (model_.quantisation != Quantisation::None) return PackedFormat::Nf4;
  return in_mxfp4 ? std::nullopt : a.stored_format;
}

PackedLayout ParameterList::layout_of(const Parameter& parameter, PackedFormat format) const {
  constexpr int64_t kBlock = 64;
  constexpr int64_t kNested = kBlock * 256;
  const int64_t size = parameter.size();
  const auto within = [&](int64_t block) {
    return parameter.of_experts ? std::gcd(block, parameter.elements() / parameter.shape.front())
                                : run_within(block, parameter.rows, parameter.cols);
  };
  if (format == PackedFormat::Mxfp4) return {size, 32, kNested, format};
  if (format == PackedFormat::Fp8) {
    const int64_t block = std::gcd(model_.architecture.scale_block[1], parameter.cols.total);
    return {size, within(std::gcd(block, int64_t{128})), 0, format};
  }
  return {size, within(kBlock), is_nested(model_.quantisation) ? within(kNested) : 0};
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

ParameterId ParameterList::linear_weight(const std::string& module, Parameter parameter,
                                         const std::string& tensor) {
  if (const std::optional<PackedFormat> format = format_of(module, parameter.of_experts)) {
    if (model_.architecture.transposed)
      throw InputError("this family's Conv1D layers cannot be quantised; drop load_in_4bit");
    parameter.packed = layout_of(parameter, *format);
  }
  return weight(module, std::move(parameter), tensor);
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
  if (!parameter.of_experts)
    parameter.copies =
        model_.partition.tensor_ranks / (parameter.rows.parts * parameter.cols.parts);
  parameter.partial &= parameter.copies > 1;
  model_.parameters.push_back(std::move(parameter));
  return static_cast<ParameterId>(model_.parameters.size() - 1);
}

}  // namespace trimtab
