#include "checkpoint/weight_source.h"

#include <algorithm>

#include "core/checksum.h"
#include "core/random.h"
#include "core/text.h"
#include "kernels/cpu/parallel.h"
#include "trimtab/error.h"

namespace trimtab {
namespace {

/// Each element follows from the seed, the parameter's name and its own index.
void initialise(const Parameter& parameter, std::uint64_t seed, int64_t first,
                const Matrix& piece) {
  using Kind = Initialiser::Kind;
  const RandomKey key = RandomKey(seed, RandomUse::Initialise).with(parameter.name);
  const auto [kind, scale] = parameter.initialiser;
  cpu::parallel_ranges(piece.cols, 1, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      float value = 1;
      if (kind == Kind::Uniform) value = key.with(first + i).uniform();
      if (kind == Kind::Normal) value = key.with(first + i).normal();
      piece.row<float>(0)[i] = scale * value;
    }
  });
}

}  // namespace

WeightSource::WeightSource(const ModelSettings& settings,
                           const std::vector<std::string>& model_files,
                           const std::vector<std::string>& adapter_files)
    : model_files_(model_files), adapter_files_(adapter_files) {
  const Model model = build_model(settings);
  matrix_dtype_ = model.architecture.dtype;
  if (!model_files_.empty()) resolve_model(model);
  if (!adapter_files_.empty()) resolve_adapter(model);
}

void WeightSource::resolve_model(const Model& model) {
  const Parameter& embedding = model.parameter(model.embedding.front());
  const std::string head = model.architecture.names.head + ".weight";
  if (model.architecture.tied_head && model_files_.contains(head)) {
    const StoredTensor stored =
        stored_.emplace(head, model_files_.get(head, embedding.shape)).first->second;
    if (model_files_.contains(embedding.name)) {
      unties_head_ = !same_values(stored, model_files_.get(embedding.name, embedding.shape));
    } else {
      stored_.emplace(embedding.name, stored);
    }
  }
  std::optional<DType> common;
  for (const Parameter& parameter : model.parameters) {
    if (parameter.adapter) continue;
    if (!stored_.contains(parameter.name))
      stored_.emplace(parameter.name, model_files_.get(parameter.name, parameter.shape));
    const DType dtype = stored_.at(parameter.name).dtype;
    if (parameter.is_matrix()) common = common.value_or(dtype) == dtype ? dtype : DType::F32;
  }
  matrix_dtype_ =
      unties_head_ && stored_.at(head).dtype != common ? DType::F32 : common.value_or(DType::F32);
  for (const std::string& name : model_files_.names()) {
    // Old checkpoints store RoPE's frequencies, which follow from the config.
    if (!stored_.contains(name) && !name.ends_with("rotary_emb.inv_freq")) unused_.push_back(name);
  }
}

void WeightSource::resolve_adapter(const Model& model) {
  for (const Parameter& parameter : model.parameters) {
    if (parameter.adapter)
      stored_.emplace(parameter.name, adapter_files_.get(parameter.name, parameter.shape));
  }
  // When the head is adapted, PEFT saves its frozen weight too, and may save the embedding's.
  const auto repeats = [&](const std::string& name, const std::string& module, ParameterId id) {
    const Parameter& parameter = model.parameter(id);
    const std::string prefix = "base_model.model." + module;
    return (name == prefix + ".weight" || name == prefix + ".base_layer.weight") &&
           stored_.contains(parameter.name) &&
           same_values(adapter_files_.get(name, parameter.shape), stored_.at(parameter.name));
  };
  const ModuleNames& names = model.architecture.names;
  for (const std::string& name : adapter_files_.names()) {
    if (stored_.contains(name) || repeats(name, names.embedding, model.embedding.front()) ||
        repeats(name, names.head, model.head.front()))
      continue;
    throw InputError(
        cat("the adapter holds ", name,
            ", which is not a LoRA factor of the modules that its config "
            "targets in this model; only plain LoRA on linear layers can be continued"));
  }
}

std::map<std::string, std::string> WeightSource::fingerprint() const {
  constexpr int64_t kRun = 4096;
  std::map<std::string, std::string> sums;
  for (const auto& [name, tensor] : stored_) {
    if (adapter_files_.contains(name)) continue;
    const int64_t count = std::min(kRun, tensor.size);
    std::uint64_t sum = 0;
    for (const int64_t first : {int64_t{0}, (tensor.size - count) / 2, tensor.size - count})
      sum = checksum(tensor.floats(first, count).data(), count * size_of(DType::F32), sum);
    sums[name] = hex(sum);
  }
  return sums;
}

Matrix WeightSource::read(const Parameter& parameter, const Range& range, const Scratch& staging,
                          std::uint64_t seed) const {
  const auto stored = stored_.find(parameter.name);
  const Matrix piece =
      staging.matrix(1, range.count, stored == stored_.end() ? DType::F32 : stored->second.dtype);
  if (stored == stored_.end()) {
    range.for_stretches(parameter.shape.back(), [&](int64_t first, int64_t done, int64_t count) {
      initialise(parameter, seed, first, piece.block(0, 1, done, count));
    });
  } else {
    stored->second.read(range, piece.data);
  }
  return piece;
}

}  // namespace trimtab
