#include "checkpoint/export.h"

#include <algorithm>

namespace trimtab {
namespace {

/// Memory that grows to the most that is asked of it.
class Floats {
 public:
  Scratch operator()(int64_t count) {
    values_.resize(std::max(values_.size(), static_cast<std::size_t>(count)));
    return {values_.data(), count};
  }

 private:
  std::vector<float> values_;
};

/// A tensor of the merged model.
struct Merged {
  std::string name;
  const Parameter* base;
  const Lora* lora = nullptr;
};

std::vector<Merged> merged_tensors(const Model& model) {
  std::map<std::string, const Lora*> adapters;
  const auto add = [&](const Linear& linear) {
    for (const Lora& lora : linear.loras) adapters[lora.module + ".weight"] = &lora;
  };
  const std::string head = model.architecture.names.head + ".weight";
  if (model.head_lora) adapters[head] = &*model.head_lora;
  for (const DecoderLayer& layer : model.layers) {
    for (const Linear* linear : {&layer.qkv, &layer.attention_out, &layer.gate_up, &layer.down})
      add(*linear);
  }
  std::vector<Merged> tensors;
  for (const Parameter& parameter : model.parameters) {
    if (!parameter.adapter)
      tensors.push_back({parameter.name, &parameter, adapters[parameter.name]});
  }
  if (model.architecture.tied_head && model.head_lora)
    tensors.push_back({head, &model.parameter(model.embedding.front()), adapters[head]});
  return tensors;
}

}  // namespace

void export_checkpoint(const Checkpoint& checkpoint, const std::string& folder,
                       const ModelFormat& format, int threads) {
  const KernelSet kernels = kernels_for({.threads = threads});
  std::vector<TensorSpec> tensors;
  for (const auto& [name, shape] : checkpoint.manifest().tensors) tensors.push_back({name, shape});
  ModelWriter writer(folder, tensors, format);
  writer.create();
  Floats values;
  Floats staging;
  for (const TensorSpec& tensor : tensors) {
    const int64_t size = tensor.bytes() / size_of(tensor.dtype);
    for (int64_t first = 0; first < size; first += tile::kStaging) {
      const int64_t count = std::min(tile::kStaging, size - first);
      const Matrix piece = values(count).matrix(1, count);
      const Matrix stored = staging(count).matrix(1, count, format.dtype);
      checkpoint.read(Role::Weights, tensor.name, {first, count}, piece.row<float>(0));
      kernels.convert(piece, stored);
      writer.write(tensor.name, {first, count}, stored);
    }
  }
  writer.finish();
}

bool export_merged(const ModelSettings& settings, const WeightSource& weights,
                   const std::string& folder, const ModelFormat& format, int threads) {
  const KernelSet kernels = kernels_for({.threads = threads});
  const Model model = build_model(settings);
  const std::vector<Merged> tensors = merged_tensors(model);
  std::vector<TensorSpec> specs;
  specs.reserve(tensors.size());
  for (const Merged& tensor : tensors) specs.push_back({tensor.name, tensor.base->shape});
  ModelWriter writer(folder, specs, format);
  writer.create();

  Floats staging;
  const auto rows_of = [&](const Parameter& parameter, int64_t first, int64_t rows,
                           Floats& memory) {
    const int64_t count = rows * parameter.cols.size;
    const Scratch wide = memory(count);
    kernels.convert(
        weights.read(parameter, {first * parameter.cols.size, count}, staging(count), 0),
        wide.matrix(1, count));
    return wide.matrix(rows, parameter.cols.size);
  };
  Floats of_a;
  Floats of_b;
  Floats of_base;
  for (const auto& [name, base, lora] : tensors) {
    Matrix a;
    if (lora != nullptr)
      a = rows_of(model.parameter(lora->a), 0, model.parameter(lora->a).rows.size, of_a);
    const int64_t step = std::max<int64_t>(1, tile::kStaging / base->cols.size);
    for (int64_t first = 0; first < base->rows.size; first += step) {
      const Matrix sum = rows_of(*base, first, std::min(step, base->rows.size - first), of_base);
      if (lora != nullptr) {
        const Matrix b = rows_of(model.parameter(lora->b), first, sum.rows, of_b);
        kernels[OpKind::Matmul]({Op{OpKind::Matmul, {}, MatmulAttrs{.alpha = lora->scale}},
                                 {},
                                 threads,
                                 {b, a, {}, sum, sum}});
      }
      const int64_t count = sum.rows * sum.cols;
      const Matrix stored = staging(count).matrix(1, count, format.dtype);
      kernels.convert(of_base(count).matrix(1, count), stored);
      writer.write(name, {first * sum.cols, count}, stored);
    }
  }
  writer.finish();
  return tensors.back().name != tensors.back().base->name;
}

}  // namespace trimtab
