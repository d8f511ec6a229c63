#include "compile/parameter_store.h"

#include <map>
#include <tuple>

#include "core/text.h"
#include "trimtab/error.h"

namespace trimtab {
namespace {

/// Frozen matrices stay in the dtype of their file where that is narrower than the compute dtype.
DType frozen_dtype(const JobSettings& settings) {
  return size_of(settings.source_dtype) < size_of(settings.compute_dtype) ? settings.source_dtype
                                                                          : settings.compute_dtype;
}

void add_buffers(Builder& builder, ParameterGroup& group, int block, int64_t size,
                 const JobSettings& settings) {
  const auto add = [&](const char* role, DType dtype, Purpose purpose, Scope scope = Scope::Run) {
    return builder.add_buffer(
        {.name = cat("block", block, group.matrices ? ".matrices." : ".vectors.", role),
         .dtype = dtype,
         .width = size,
         .purpose = purpose,
         .scope = scope});
  };
  if (!group.trainable) {
    group.master =
        add("frozen", group.matrices ? frozen_dtype(settings) : DType::F32, Purpose::Weights);
    return;
  }
  group.master = add("master", DType::F32, Purpose::Weights);
  if (group.matrices && settings.compute_dtype != DType::F32) {
    group.copy = add("copy", settings.compute_dtype, Purpose::Weights);
  }
  group.gradient = add("gradient", DType::F32, Purpose::Gradients, Scope::Step);
  group.mean = add("mean", DType::F32, Purpose::Optimizer);
  group.variance = add("variance", DType::F32, Purpose::Optimizer);
}

}  // namespace

ParameterStore::ParameterStore(Builder& builder, const Model& model, const JobSettings& settings)
    : model_(model), places_(model.parameters.size()) {
  std::map<std::tuple<int, bool, bool>, std::vector<ParameterId>> members;
  for (ParameterId id = 0; index_of(id) < model.parameters.size(); ++id) {
    const Parameter& parameter = model.parameter(id);
    members[{parameter.block, parameter.trainable, parameter.is_matrix()}].push_back(id);
  }
  for (const auto& [key, ids] : members) {
    int64_t size = 0;
    for (const ParameterId id : ids) {
      places_[index_of(id)] = {groups_.size(), size};
      size += model.parameter(id).size();
    }
    ParameterGroup& group = groups_.emplace_back();
    int block = 0;
    std::tie(block, group.trainable, group.matrices) = key;
    group.members = ids;
    add_buffers(builder, group, block, size, settings);
  }
}

const ParameterStore::Place& ParameterStore::place(ParameterId parameter) const {
  return places_[index_of(parameter)];
}

View ParameterStore::within(const Fused& parameters, View ParameterGroup::* buffer) const {
  if (parameters.empty()) return {};
  const Place& first = place(parameters.front());
  const View& flat = groups_[first.group].*buffer;
  if (!flat) return {};
  int64_t size = 0;
  for (const ParameterId id : parameters) {
    if (place(id).group != first.group || place(id).offset != first.offset + size) {
      throw InvalidProgram(
          cat(model_.parameter(id).name, " is not stored beside what it is fused with"));
    }
    size += model_.parameter(id).size();
  }
  const Parameter& parameter = model_.parameter(parameters.front());
  const int64_t cols = parameter.is_matrix() ? parameter.cols() : size;
  return flat.piece(first.offset, size / cols, cols);
}

View ParameterStore::value(const Fused& parameters) {
  const View copy = within(parameters, &ParameterGroup::copy);
  return copy ? copy : within(parameters, &ParameterGroup::master);
}

View ParameterStore::gradient(const Fused& parameters) {
  return within(parameters, &ParameterGroup::gradient);
}

View ParameterStore::master(ParameterId parameter) const {
  return within({parameter}, &ParameterGroup::master);
}

}  // namespace trimtab
