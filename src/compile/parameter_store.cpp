#include "compile/parameter_store.h"

#include <algorithm>
#include <map>
#include <tuple>

#include "core/text.h"
#include "ops/workspace.h"
#include "trimtab/error.h"

namespace trimtab {
namespace {

/// Parts and pieces are multiples of this many elements, which keeps vector loops free of tails.
constexpr int64_t kUnit = 64;
/// Pieces grow with the state beyond this count, so that the program does not.
constexpr int64_t kMostPieces = 512;

/// Frozen matrices stay in the dtype of their file where that is narrower than the compute dtype.
DType weights_dtype(const ParameterGroup& group, const JobSettings& settings) {
  if (group.packed) return DType::I32;
  if (!group.matrices) return DType::F32;
  const bool narrower = size_of(settings.source_dtype) < size_of(settings.compute_dtype);
  return !group.trainable && !group.adapters && narrower ? settings.source_dtype
                                                         : settings.compute_dtype;
}

void add_buffers(Builder& builder, ParameterGroup& group, const JobSettings& settings,
                 const std::vector<Slot>& slots) {
  const Layout layout =
      group.matrices ? layout_of(settings.distribution, group.of_experts) : Layout{};
  std::string prefix = group.matrices ? cat("block", group.block, ".") : "vectors.";
  if (!group.matrices && group.decays) prefix += "other.";
  if (group.of_experts) prefix += "experts.";
  if (group.copies > 1) prefix += cat(group.partial ? "partial" : "copied", group.copies, ".");
  const auto add = [&](const std::string& name, DType dtype, Purpose purpose, Home home,
                       std::optional<ByteCode> code = {}) {
    const int64_t own = group.size / home.parts;
    const Scope scope = purpose == Purpose::Gradients ? Scope::Step : Scope::Run;
    return Stored{builder.add_buffer({prefix + name,
                                      code ? DType::I32 : dtype,
                                      {1},
                                      code ? ops::ByteState::words_for(own) : own,
                                      purpose,
                                      scope,
                                      home.arena}),
                  home, builder.program().mesh.data_axis(group.of_experts), code};
  };
  const char* frozen = group.packed ? "packed" : "frozen";
  const DType dtype = weights_dtype(group, settings);
  group.weights =
      add(group.trainable ? "weights" : frozen, dtype, Purpose::Weights, layout.weights);
  if (!group.trainable) return;
  group.optimizer = layout.optimizer;
  if (dtype != DType::F32)
    group.master = add("master", DType::F32, Purpose::Optimizer, layout.optimizer);
  group.gradient = add("gradient", DType::F32, Purpose::Gradients, layout.gradients);
  for (const Slot& slot : slots) {
    group.slots.push_back(add(slot.name, DType::F32, Purpose::Optimizer, layout.optimizer,
                              group.matrices ? slot.code : std::nullopt));
  }
}

}  // namespace

ParameterStore::ParameterStore(Builder& builder, const Model& model, const JobSettings& settings,
                               const std::vector<Slot>& slots)
    : model_(model), mesh_(builder.program().mesh), places_(model.parameters.size()) {
  std::map<std::tuple<int, bool, bool, bool, int, bool, bool, bool, bool>, std::vector<ParameterId>>
      members;
  for (ParameterId id = 0; index_of(id) < model.parameters.size(); ++id) {
    const Parameter& parameter = model.parameter(id);
    const bool matrix = parameter.is_matrix();
    members[{matrix ? parameter.block : 0, parameter.trainable, parameter.adapter, matrix,
             parameter.copies, parameter.partial, parameter.packed.has_value(), parameter.decays,
             parameter.of_experts}]
        .push_back(id);
  }
  const bool coded =
      std::ranges::any_of(slots, [](const Slot& slot) { return slot.code.has_value(); });
  const int64_t unit = coded ? ops::ByteState::kBlock : kUnit;
  int64_t updated = 0;
  for (const auto& [key, ids] : members) {
    ParameterGroup& group = groups_.emplace_back();
    std::tie(group.block, group.trainable, group.adapters, group.matrices, group.copies,
             group.partial, group.packed, group.decays, group.of_experts) = key;
    group.members = ids;
    for (const ParameterId id : ids) {
      places_[index_of(id)] = {groups_.size() - 1, group.size};
      group.size += model.parameter(id).size();
    }
    if (mesh_.size(Axis::World) > 1 || coded)
      group.size = round_up(group.size, unit * mesh_.size(mesh_.data_axis(group.of_experts)));
    add_buffers(builder, group, settings, slots);
    if (group.trainable) updated += group.size / group.optimizer.parts;
  }
  piece_ = std::max(tile::kStaging, round_up(updated / kMostPieces, unit));
}

std::size_t ParameterStore::group_of(ParameterId parameter) const {
  return places_[index_of(parameter)].group;
}

int ParameterStore::writers(const Stored& stored) const {
  return is_shared(stored.home.arena) ? mesh_.size_in_node(Axis::Data) : stored.home.parts;
}

View ParameterStore::within(const Fused& parameters, const View& flat) const {
  const Place& first = places_[index_of(parameters.front())];
  int64_t size = 0;
  for (const ParameterId id : parameters) {
    if (group_of(id) != first.group || places_[index_of(id)].offset != first.offset + size) {
      throw InvalidProgram(
          cat(model_.parameter(id).name, " is not stored beside what it is fused with"));
    }
    size += model_.parameter(id).size();
  }
  const Parameter& parameter = model_.parameter(parameters.front());
  const int64_t cols = parameter.is_matrix() && !parameter.packed ? parameter.cols.size : size;
  return flat.piece(first.offset, size / cols, cols);
}

}  // namespace trimtab
