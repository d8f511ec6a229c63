#include "checkpoint/base_weights.h"

#include <set>

#include "core/checksum.h"
#include "core/text.h"
#include "trimtab/error.h"

namespace trimtab {
namespace {

/// Old files store what follows from the config: RoPE's frequencies, and causal masks.
bool is_derived(const std::string& name) {
  return std::ranges::any_of(
      std::array{"rotary_emb.inv_freq", ".attn.bias", ".attention.bias", ".masked_bias"},
      [&](const char* end) { return name.ends_with(end); });
}

}  // namespace

BaseWeights::BaseWeights(const std::string& config, const std::vector<std::string>& paths)
    : files_(paths) {
  const Model model = build_model({.config = config, .frozen = true});
  names_ = model.architecture.names;
  embedding_ = names_.embedding + ".weight";
  head_ = names_.head_in_files + ".weight";
  tied_ = model.architecture.tied_head;
  matrix_dtype_ = model.architecture.dtype;
  if (!files_.empty()) resolve(model);
}

std::string BaseWeights::spelling_of(const std::string& name) const {
  std::string other = name == head_ ? names_.head + ".weight" : name;
  if (name.starts_with(names_.base)) other = name.substr(names_.base.size());
  return !files_.contains(name) && files_.contains(other) ? other : name;
}

void BaseWeights::resolve(const Model& model) {
  std::set<std::string> used;
  const auto get = [&](const std::string& name, const std::vector<int64_t>& shape) {
    return files_.get(*used.insert(spelling_of(name)).first, shape);
  };
  if (tied_ && files_.contains(spelling_of(head_))) {
    const std::vector<int64_t>& shape = model.parameter(model.embedding.slices.front()).shape;
    const StoredTensor& head = plain_.emplace(head_, get(head_, shape)).first->second;
    if (files_.contains(spelling_of(embedding_))) {
      unties_head_ = !same_values(head, get(embedding_, shape));
    } else {
      plain_.emplace(embedding_, head);
    }
  }
  std::set<DType> dtypes;
  if (unties_head_) dtypes.insert(plain_.at(head_).dtype);
  for (const Parameter& parameter : model.parameters) {
    const std::string& name = parameter.base_name;
    const std::string spelling = spelling_of(name);
    if (const auto companions = Nf4Tensor::companions(files_, spelling); !companions.empty()) {
      quantised_[name] = {spelling, parameter.shape};
      used.insert(companions.begin(), companions.end());
      used.insert(spelling);
      if (quantised(name)->nested() != (model.quantisation == Quantisation::NestedNf4) ||
          model.quantisation == Quantisation::None)
        throw InputError(cat(name, " is not quantised as the config's quantization_config says"));
      continue;
    }
    if (parameter.packed)
      throw InputError(cat(name, " is not in NF4, as the config's quantization_config says"));
    if (!plain_.contains(name)) plain_.emplace(name, get(name, parameter.shape));
    if (parameter.is_matrix()) dtypes.insert(plain_.at(name).dtype);
  }
  matrix_dtype_ = dtypes.size() == 1 ? *dtypes.begin() : DType::F32;
  for (const std::string& name : files_.names()) {
    if (!used.contains(name) && !is_derived(name)) unused_.push_back(name);
  }
}

std::map<std::string, std::string> BaseWeights::fingerprint() const {
  static constexpr int64_t kRun = 4096;
  const auto sample = [](int64_t size, const auto& floats) {
    const int64_t count = std::min(kRun, size);
    std::uint64_t sum = 0;
    for (const int64_t first : {int64_t{0}, (size - count) / 2, size - count})
      sum = checksum(floats(first, count).data(), count * size_of(DType::F32), sum);
    return hex(sum);
  };
  std::map<std::string, std::string> sums;
  for (const auto& [name, tensor] : plain_)
    sums[name] = sample(tensor.size, std::bind_front(&StoredTensor::floats, &tensor));
  for (const auto& [name, stored] : quantised_) {
    const auto tensor = quantised(name);
    sums[name] =
        sample(stored.shape.front() * stored.shape.back(), [&](int64_t first, int64_t count) {
          std::vector<float> values(static_cast<std::size_t>(count));
          tensor->dequantise(first, count, values.data());
          return values;
        });
  }
  return sums;
}

std::string BaseWeights::canonical(const std::string& name) const {
  return tied_ && !unties_head_ && name == head_ ? embedding_ : name;
}

const StoredTensor* BaseWeights::plain(const std::string& name) const {
  const auto found = plain_.find(canonical(name));
  return found == plain_.end() ? nullptr : &found->second;
}

std::unique_ptr<Nf4Tensor> BaseWeights::quantised(const std::string& name) const {
  const auto found = quantised_.find(name);
  if (found == quantised_.end()) return {};
  return std::make_unique<Nf4Tensor>(files_, found->second.spelling, found->second.shape);
}

}  // namespace trimtab
