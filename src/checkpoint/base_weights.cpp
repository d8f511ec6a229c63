#include "checkpoint/base_weights.h"

#include <numeric>
#include <set>

#include "checkpoint/fp8_tensor.h"
#include "checkpoint/mxfp4_tensor.h"
#include "checkpoint/nf4_tensor.h"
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
  scale_block_ = model.architecture.scale_block;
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

std::vector<std::string> BaseWeights::parts_of(const Parameter& parameter) const {
  std::vector<std::string> parts = expert_files_.parts_of(parameter.base_name, parameter.shape);
  for (std::string& part : parts) part = spelling_of(part);
  return parts;
}

/// Transformers saves them as they are published, or on request as its modules have them.
void BaseWeights::find_expert_files(const Model& model) {
  const auto stack = std::ranges::find_if(model.parameters, &Parameter::of_experts);
  if (stack == model.parameters.end()) return;
  const ExpertFiles& published = model.architecture.experts.published;
  for (const ExpertFiles& files : {ExpertFiles{}, ExpertFiles{published.renamed}, published}) {
    expert_files_ = files;
    if (files_.contains(parts_of(*stack).front())) return;
  }
}

std::vector<std::string> BaseWeights::resolve_quantised(const Parameter& parameter,
                                                        const Model& model,
                                                        const std::vector<std::string>& parts) {
  using Companions = std::vector<std::string> (*)(const TensorFiles&, const std::string&);
  static constexpr std::array<std::pair<PackedFormat, Companions>, 3> kFormats{
      {{PackedFormat::Nf4, Nf4Tensor::companions},
       {PackedFormat::Fp8, Fp8Tensor::companions},
       {PackedFormat::Mxfp4, Mxfp4Tensor::companions}}};
  const std::string& name = parameter.base_name;
  for (const auto& [format, companions] : kFormats) {
    if (companions(files_, parts.front()).empty()) continue;
    const bool is_nf4 = format == PackedFormat::Nf4;
    if (is_nf4 && parameter.of_experts) {
      throw InputError(
          cat(parts.front(), " is an expert that bitsandbytes has quantised, which ",
              "Transformers no longer reads; use the original weights with load_in_4bit"));
    }
    quantised_[name] = {parts, parameter.shape, format};
    const bool expected = is_nf4 ? model.quantisation != Quantisation::None
                                 : model.architecture.stored_format == format &&
                                       (format == PackedFormat::Fp8 || parameter.shape.size() == 3);
    if (!expected || (quantised(name)->nested() != is_nested(model.quantisation) && is_nf4))
      throw InputError(cat(name, " is not quantised as the config's quantization_config says"));
    std::vector<std::string> stored = parts;
    for (const std::string& part : parts)
      std::ranges::copy(companions(files_, part), std::back_inserter(stored));
    return stored;
  }
  // bitsandbytes passes over experts, so those are quantised as they are loaded.
  if (!parameter.packed || (parameter.of_experts && !model.architecture.stored_format)) return {};
  constexpr std::array kNames{"4 bits", "MXFP4", "FP8"};
  throw InputError(cat(name, " is not in ", kNames.at(index_of(parameter.packed->format)),
                       ", as the config's quantization_config says"));
}

void BaseWeights::resolve(const Model& model) {
  find_expert_files(model);
  std::set<std::string> used;
  const auto get = [&](const std::string& name, const std::vector<int64_t>& shape) {
    return files_.get(*used.insert(spelling_of(name)).first, shape);
  };
  if (tied_ && model.score.empty() && files_.contains(spelling_of(head_))) {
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
    const std::vector<std::string> parts = parts_of(parameter);
    if (const auto stored = resolve_quantised(parameter, model, parts); !stored.empty()) {
      used.insert(stored.begin(), stored.end());
      continue;
    }
    used.insert(parts.begin(), parts.end());
    if (!plain_.contains(name)) plain_.emplace(name, files_.joined(parts, parameter.shape));
    if (parameter.content == Content::Buffer)
      unchanged_.push_back(files_.unchanged(parts.front(), name));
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
  return {dequantised, std::reduce(shape.begin(), shape.end(), int64_t{1}, std::multiplies{})};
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

std::unique_ptr<PackedTensor> BaseWeights::quantised(const std::string& name) const {
  const auto found = quantised_.find(name);
  if (found == quantised_.end()) return {};
  const auto& [parts, shape, format] = found->second;
  if (format == PackedFormat::Fp8)
    return std::make_unique<Fp8Tensor>(files_, parts, shape, scale_block_);
  if (format == PackedFormat::Mxfp4)
    return std::make_unique<Mxfp4Tensor>(files_, parts.front(), shape);
  return std::make_unique<Nf4Tensor>(files_, parts.front(), shape);
}

}  // namespace trimtab
