#include "checkpoint/weight_source.h"

#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "checkpoint/fp8_tensor.h"
#include "checkpoint/mxfp4_tensor.h"
#include "checkpoint/nf4_tensor.h"
#include "core/random.h"
#include "core/text.h"
#include "kernels/cpu/parallel.h"
#include "kernels/kernel_set.h"
#include "trimtab/error.h"

namespace trimtab {
namespace {

constexpr std::size_t kNormals = 1U << 16U;

/// Standard normal numbers, with a mean of exactly 0. Picking among them is many times faster than
/// a logarithm and a cosine for each of a model's billions of weights.
const std::vector<float>& normals() {
  static const std::vector<float> table = [] {
    const RandomKey key(0, RandomUse::Initialise);
    std::vector<float> values;
    for (int64_t i = 0; values.size() < kNormals; ++i) {
      const float value = key.with(i).normal();
      values.insert(values.end(), {value, -value});
    }
    return values;
  }();
  return table;
}

/// Each element follows from the seed, the tensor's name and its own index.
void initialise(const std::string& name, Initialiser initialiser, std::uint64_t seed, int64_t first,
                int64_t count, float* out) {
  using Kind = Initialiser::Kind;
  const RandomKey key = RandomKey(seed, RandomUse::Initialise).with(name);
  const std::vector<float>& normal = normals();
  cpu::parallel_ranges(count, 1, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      float value = 1;
      if (initialiser.kind == Kind::Uniform) value = key.with(first + i).uniform();
      if (initialiser.kind == Kind::Normal) value = normal[key.with(first + i).bits() % kNormals];
      out[i] = initialiser.scale * value;
    }
  });
}

void round_to(DType dtype, float* values, int64_t count) {
  if (dtype == DType::F16)
    std::transform(values, values + count, values, [](float x) { return float{c10::Half(x)}; });
  if (dtype == DType::BF16)
    std::transform(values, values + count, values, [](float x) { return float{c10::BFloat16(x)}; });
}

/// With biases and whole tables, PEFT also stores the insides of its wrappers.
bool is_repeated(const std::string& name, const Model& model) {
  const auto has = [&](const std::string& part) { return name.find(part) != std::string::npos; };
  const Architecture& a = model.architecture;
  return has(".original_module.") || has(".modules_to_save.") ||
         (a.tied_head && model.embedding.lora && has(a.names.head + ".token_adapter."));
}

/// An adapter of a multimodal model may have been made on its text model alone, or by Transformers
/// 4, whose modules had the names of the files.
std::string spelling_in(const TensorFiles& adapter, const std::string& name, const Model& model) {
  const ModuleNames& names = model.architecture.names;
  const std::size_t base = name.find(names.base);
  if (!model.architecture.multimodal || base == std::string::npos || adapter.contains(name))
    return name;
  for (const std::string& other : {std::string("model."), names.in_files(names.base)}) {
    std::string spelling = std::string(name).replace(base, names.base.size(), other);
    if (adapter.contains(spelling)) return spelling;
  }
  return name;
}

/// Whether a tensor is a factor of LoRA whose B is still zero, as on a tower that only met text.
bool is_idle(const TensorFiles& files, const std::string& name) {
  const std::size_t factor = name.rfind(".lora_");
  const std::string b = name.substr(0, factor) + ".lora_B.weight";
  if (factor == std::string::npos || files.shape_of(b).empty()) return false;
  const StoredTensor stored = files.get(b, files.shape_of(b));
  return std::ranges::count(stored.floats(0, stored.size), 0.0F) == stored.size;
}

}  // namespace

WeightSource::WeightSource(const ModelSettings& settings,
                           const std::vector<std::string>& model_files,
                           const std::vector<std::string>& adapter_files)
    : base_(settings.config, model_files), adapter_files_(adapter_files) {
  ModelSettings resolved = settings;
  resolved.untie_head |= base_.unties_head();
  const Model model = build_model(resolved);
  for (const WordTable* table : {&model.embedding, &model.head})
    word_tables_.push_back(model.parameter(table->slices.front()).base_name);
  quantisation_ = model.quantisation;
  transposed_ = model.architecture.transposed;
  for (const Lora& lora : model.layer_loras) {
    for (const ParameterId id : lora.weight)
      with_dora_.emplace(model.parameter(id).base_name, model.parameter(id));
  }
  stored_words_ = model.stored_vocabulary;
  trained_tokens_ = model.trained_tokens;
  if (!adapter_files_.empty()) resolve_adapter(model);
  if (settings.frozen) return;
  for (const WordTable* table : {&model.embedding, &model.head})
    require_bases_table(model.parameter(table->slices.front()));
}

void WeightSource::require_bases_table(const Parameter& table) const {
  const auto own = in_adapter_.find(table.name);
  const StoredTensor* base = base_.plain(table.base_name);
  if (table.trainable || own == in_adapter_.end() || base == nullptr) return;
  const int64_t width = table.shape.back();
  for (int64_t word = 0; word < std::min(stored_words_, table.shape.front()); ++word) {
    if (std::ranges::count(trained_tokens_, word) > 0 ||
        own->second.floats(word * width, width) == base->floats(word * width, width))
      continue;
    throw InputError(cat("the adapter holds a frozen ", table.base_name, " that differs from the ",
                         "model's in row ", word, ", and a run would not save that; merge it with ",
                         "`trimtab export --merge`, and start a new one"));
  }
}

void WeightSource::resolve_adapter(const Model& model) {
  std::set<std::string> used;
  const auto take = [&](const Parameter& parameter, const std::string& name) {
    const StoredTensor tensor = adapter_files_.get(
        *used.insert(spelling_in(adapter_files_, name, model)).first, parameter.shape);
    in_adapter_.emplace(parameter.name, tensor);
  };
  for (const Parameter* parameter : model.tensors()) {
    if (parameter->adapter) take(*parameter, parameter->name);
  }
  // PEFT also saves a frozen embedding or head that is adapted or resized, and loads it over the
  // model's own.
  const ModuleNames& names = model.architecture.names;
  for (const auto& [module, table] :
       {std::pair{names.embedding, &model.embedding}, {names.head, &model.head}}) {
    for (const char* wrapper : {"", ".base_layer", ".token_adapter.base_layer"}) {
      const std::string name = cat("base_model.model.", module, wrapper, ".weight");
      if (adapter_files_.contains(spelling_in(adapter_files_, name, model)))
        take(model.parameter(table->slices.front()), name);
    }
  }
  for (const std::string& name : adapter_files_.names()) {
    if (used.contains(name) || is_repeated(name, model)) continue;
    if (model.architecture.leaves_unchanged(name) && is_idle(adapter_files_, name)) continue;
    throw InputError(
        cat("the adapter holds ", name,
            ", which is not a LoRA factor, nor anything else that its config trains in "
            "this model; only LoRA on linear layers can be continued"));
  }
}

void WeightSource::read_base(const Parameter& parameter, int64_t first, int64_t count, float* out,
                             std::uint64_t seed) const {
  const std::string& name = parameter.base_name;
  if (const StoredTensor* stored = base_.plain(name)) {
    std::ranges::copy(stored->floats(first, count), out);
    return;
  }
  if (quantised_.first != name) quantised_ = {name, base_.quantised(name)};
  if (quantised_.second) {
    quantised_.second->dequantise(first, count, out);
  } else if (parameter.initialiser.kind == Initialiser::Kind::TorchNormal) {
    const std::vector<float> all =
        first_normals_of_torch(seed, parameter.elements(), parameter.initialiser.scale);
    std::copy_n(all.begin() + first, count, out);
  } else {
    initialise(base_.canonical(name), parameter.initialiser, seed, first, count, out);
  }
}

const std::vector<float>& WeightSource::mean_word(const Parameter& parameter,
                                                  std::uint64_t seed) const {
  std::vector<float>& mean = mean_words_[base_.canonical(parameter.base_name)];
  if (!mean.empty()) return mean;
  const int64_t width = parameter.shape.back();
  std::vector<float> row(static_cast<std::size_t>(width));
  std::vector<double> sums(row.size());
  for (int64_t word = 0; word < stored_words_; ++word) {
    read_base(parameter, word * width, width, row.data(), seed);
    std::ranges::transform(sums, row, sums.begin(), std::plus{});
  }
  for (const double sum : sums)
    mean.push_back(static_cast<float>(sum / static_cast<double>(stored_words_)));
  return mean;
}

void WeightSource::read_words(const Parameter& parameter, int64_t first, int64_t count, float* out,
                              std::uint64_t seed) const {
  const int64_t width = parameter.shape.back();
  const int64_t stored = std::clamp<int64_t>(stored_words_ * width - first, 0, count);
  if (stored > 0) read_base(parameter, first, stored, out, seed);
  if (stored == count) return;
  const std::vector<float>& mean = mean_word(parameter, seed);
  for (int64_t i = stored; i < count; ++i)
    out[i] = mean[static_cast<std::size_t>((first + i) % width)];
}

void WeightSource::compose(const Parameter& parameter, int64_t first, int64_t count, float* out,
                           std::uint64_t seed) const {
  const int64_t width = parameter.shape.back();
  const auto own = in_adapter_.find(parameter.name);
  const auto for_rows = [&](const auto& body) { Range{first, count}.for_rows(width, body); };
  if (own != in_adapter_.end()) {
    std::ranges::copy(own->second.floats(first, count), out);
  } else if (parameter.content == Content::LoraFactor) {
    initialise(parameter.name, parameter.initialiser, seed, first, count, out);
  } else if (parameter.content == Content::TokenPlaces) {
    for (int64_t i = 0; i < count; ++i) {
      out[i] = static_cast<float>(trained_tokens_[static_cast<std::size_t>((first + i) % width)] ==
                                  (first + i) / width);
    }
  } else if (parameter.content == Content::TokenRows) {
    for_rows([&](int64_t row, int64_t col, int64_t done, int64_t taken) {
      const int64_t word = trained_tokens_[static_cast<std::size_t>(row)];
      read_words(parameter, word * width + col, taken, out + done, seed);
    });
  } else if (std::ranges::count(word_tables_, parameter.base_name) > 0) {
    read_words(parameter, first, count, out, seed);
  } else {
    read_base(parameter, first, count, out, seed);
  }
  if (parameter.content != Content::OtherWords) return;
  for_rows([&](int64_t row, int64_t /*col*/, int64_t done, int64_t taken) {
    if (std::ranges::count(trained_tokens_, row) > 0) std::fill_n(out + done, taken, 0.0F);
  });
}

const std::vector<float>& WeightSource::squares(const std::string& base_name, std::uint64_t seed,
                                                DType dtype) const {
  std::vector<float>& squares = squares_[base_name];
  if (!squares.empty()) return squares;
  const Parameter& weight = with_dora_.at(base_name);
  const int64_t rows = weight.shape.front();
  const int64_t width = weight.shape.back();
  const int64_t step = ceil_div(tile::kStaging / 4, width);
  std::vector<float> values(index_of(step * width));
  std::vector<double> sums(index_of(transposed_ ? width : rows));
  for (int64_t first = 0; first < rows; first += step) {
    const int64_t count = std::min(step, rows - first);
    if (weight.packed) {
      packed(weight, 0, seed, dtype).dequantise(first * width, count * width, values.data());
    } else {
      read_base(weight, first * width, count * width, values.data(), seed);
      round_to(dtype, values.data(), count * width);
    }
    for (int64_t i = 0; i < count; ++i) {
      for (int64_t j = 0; j < width; ++j) {
        const double value = values[index_of(i * width + j)];
        sums[index_of(transposed_ ? j : first + i)] += value * value;
      }
    }
  }
  return squares = {sums.begin(), sums.end()};
}

Matrix WeightSource::read(const Parameter& parameter, const Range& range, const Scratch& staging,
                          std::uint64_t seed, DType dtype) const {
  const auto own = in_adapter_.find(parameter.name);
  const StoredTensor* stored = own != in_adapter_.end() ? &own->second : nullptr;
  if (stored == nullptr && parameter.content == Content::Base)
    stored = base_.plain(parameter.base_name);
  if (stored != nullptr && parameter.content != Content::OtherWords &&
      range.first + range.count <= stored->size) {
    const Matrix piece = staging.matrix(1, range.count, stored->dtype);
    stored->read(range, piece.data);
    return piece;
  }
  const Matrix piece = staging.matrix(1, range.count);
  range.for_stretches(parameter.shape.back(), [&](int64_t first, int64_t done, int64_t count) {
    float* out = piece.row<float>(0) + done;
    const bool is_length = parameter.content == Content::Magnitude && stored == nullptr;
    if (is_length || parameter.content == Content::Squares) {
      const float* own = squares(parameter.base_name, seed, dtype).data() + first;
      std::transform(own, own + count, out, [&](float x) { return is_length ? std::sqrt(x) : x; });
    } else {
      compose(parameter, first, count, out, seed);
    }
  });
  return piece;
}

const PackedTensor& WeightSource::packed(const Parameter& parameter, int box, std::uint64_t seed,
                                         DType dtype) const {
  std::optional<Cut> part;
  std::string key = parameter.base_name;
  if (parameter.of_experts) {
    const Cut rows = parameter.rows.of(box);
    part = {rows.first * parameter.cols.size, rows.count * parameter.cols.size};
    key += cat(" ", rows.first, " ", rows.count);
  }
  if (packed_.first == key) return *packed_.second;

  const PackedLayout layout = parameter.packed.value_or(PackedLayout{});
  packed_ = {};
  std::unique_ptr<PackedTensor> tensor = base_.quantised(parameter.base_name);
  const auto values = [this, parameter, seed, dtype](int64_t first, int64_t count, float* out) {
    read_base(parameter, first, count, out, seed);
    round_to(dtype, out, count);
  };
  // Of the formats, only bitsandbytes' are made from a model's files. The others are for random
  // weights.
  const float usual = std::max(parameter.initialiser.scale, 1e-6F);
  if (layout.format == PackedFormat::Nf4 && (!tensor || tensor->format() != layout.format)) {
    tensor = std::make_unique<Nf4Tensor>(values, parameter.elements(), quantisation_, part);
  } else if (!tensor && layout.format == PackedFormat::Fp8) {
    tensor = std::make_unique<Fp8Tensor>(values, usual);
  } else if (!tensor) {
    tensor = std::make_unique<Mxfp4Tensor>(values, usual, parameter.shape);
  }
  packed_ = {key, std::move(tensor)};
  return *packed_.second;
}

Matrix WeightSource::read_packed(const Parameter& parameter, int box, const Range& words,
                                 const Scratch& staging, std::uint64_t seed, DType dtype) const {
  const Matrix piece = staging.matrix(1, words.count, DType::I32);
  packed(parameter, box, seed, dtype).pack(parameter, box, words.first, words.count, piece.data);
  return piece;
}

void WeightSource::read_dequantised(const Parameter& parameter, const Range& range, DType dtype,
                                    float* out) const {
  packed(parameter, 0, 0, dtype).dequantise(range.first, range.count, out);
}

}  // namespace trimtab
