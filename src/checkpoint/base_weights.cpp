#include "checkpoint/base_weights.h"

#include <set>

#include "core/checksum.h"
#include "core/text.h"
#include "kernels/cpu/parallel.h"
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
  embedding_ = names_.in_files(names_.embedding) + ".weight";
  head_ = names_.head_in_files + ".weight";
  tied_ = model.architecture.tied_head;
  matrix_dtype_ = model.architecture.dtype;
  if (!files_.empty()) resolve(model);
}

std::string BaseWeights::spelling_of(const std::string& name) const {
  if (files_.contains(name)) return name;
  std::vector<std::string> others{names_.head + ".weight"};
  if (name != head_) {
    const std::string rest = name.substr(names_.in_files(names_.base).size());
    others = {rest};
    for (const std::string& base : names_.other_bases) others.push_back(base + rest);
  }
  const auto found = std::ranges::find_if(others, std::bind_front(&TensorFiles::contains, &files_));
  return found == others.end() ? name : *found;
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
    if (parameter.content == Content::Buffer)
      unchanged_.push_back(files_.unchanged(spelling, name));
    if (parameter.is_matrix()) dtypes.insert(plain_.at(name).dtype);
  }
  matrix_dtype_ = dtypes.size() == 1 ? *dtypes.begin() : DType::F32;
  for (const std::string& name : files_.names()) {
    if (used.contains(name)) continue;
    if (model.architecture.leaves_unchanged(name)) {
      unchanged_.push_back(files_.unchanged(name, name));
    } else if (!is_derived(name)) {
      unused_.push_back(name);
    }
  }
}

std::vector<std::string> BaseWeights::stored_names() const {
  std::vector<std::string> names;
  names.reserve(plain_.size() + quantised_.size());
  for (const auto& [name, tensor] : plain_) names.push_back(name);
  for (const auto& [name, tensor] : quantised_) names.push_back(name);
  return names;
}

std::pair<BaseWeights::Values, int64_t> BaseWeights::values_of(const std::string& name) const {
  if (const auto found = plain_.find(name); found != plain_.end())
    return {std::bind_front(&StoredTensor::floats, &found->second), found->second.size};
  const std::vector<int64_t>& shape = quantised_.at(name).shape;
  const auto dequantised = [tensor = std::shared_ptr(quantised(name))](int64_t first,
                                                                       int64_t count) {
    std::vector<float> values(static_cast<std::size_t>(count));
    tensor->dequantise(first, count, values.data());
    return values;
  };
  return {dequantised, shape.front() * shape.back()};
}

BaseWeights::Checksums BaseWeights::checksums(int share, int shares, int threads) const {
  constexpr int64_t kPiece = 16384;  // a part of the checksum's definition
  std::vector<std::string> names = stored_names();
  std::erase_if(names, [&](const std::string& name) { return canonical(name) != name; });
  std::vector<Checksums::value_type*> own;
  Checksums sums;
  for (int64_t i = share; i < std::ssize(names); i += shares)
    own.push_back(&*sums.emplace(names.begin()[i], "").first);
  // A checkpoint's reader is for one thread, and more than a few only wait for the disk.
  threads = files_.is_checkpoint() ? 1 : std::min(threads, 8);
  cpu::parallel_tasks(std::ssize(own), threads, [&](int64_t task, int /*thread*/) {
    auto& [name, text] = *own.begin()[task];
    const auto [values, size] = values_of(name);
    std::uint64_t sum = 0;
    for (int64_t first = 0; first < size; first += kPiece) {
      const int64_t count = std::min(kPiece, size - first);
      sum = checksum(values(first, count).data(), count * size_of(DType::F32), sum);
    }
    text = hex(sum);
  });
  return sums;
}

BaseWeights::Checksums BaseWeights::sampled_checksums() const {
  constexpr int64_t kRun = 4096;
  Checksums sums;
  for (const std::string& name : stored_names()) {
    const auto [values, size] = values_of(name);
    const int64_t count = std::min(kRun, size);
    std::uint64_t sum = 0;
    for (const int64_t first : {int64_t{0}, (size - count) / 2, size - count})
      sum = checksum(values(first, count).data(), count * size_of(DType::F32), sum);
    sums[name] = hex(sum);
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
