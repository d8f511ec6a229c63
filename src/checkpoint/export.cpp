#include "checkpoint/export.h"

#include <algorithm>

#include "kernels/kernel_set.h"
#include "ops/cpu_tiles.h"
#include "ops/kinds/matmul.h"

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
  bool transposed = false;
};

std::vector<Merged> merged_tensors(const Model& model) {
  const Architecture& a = model.architecture;
  std::map<std::string, const Lora*> adapters;
  for (const Lora& lora : model.layer_loras)
    adapters[a.names.in_files(lora.module) + ".weight"] = &lora;
  const auto of_words = [&](const WordTable& table, const std::string& module) {
    return Merged{a.names.in_files(module) + ".weight", &model.parameter(table.slices.front()),
                  table.lora ? &*table.lora : nullptr};
  };
  const Merged embedding = of_words(model.embedding, a.names.embedding);
  const Merged head = of_words(model.head, a.names.head);
  std::vector<Merged> tensors{embedding};
  for (const Parameter& parameter : model.parameters) {
    if (parameter.content == Content::Base && &parameter != embedding.base &&
        &parameter != head.base)
      tensors.push_back(
          {parameter.base_name, &parameter, adapters[parameter.base_name], a.transposed});
  }
  const bool has_own_term = head.lora != nullptr && head.lora->module == a.names.head;
  if (!a.tied_head || has_own_term) tensors.push_back(head);
  return tensors;
}

}  // namespace

void export_checkpoint(const Checkpoint& checkpoint, const std::string& folder,
                       const ModelFormat& format) {
  std::vector<TensorSpec> tensors;
  for (const auto& [name, shape] : checkpoint.manifest().tensors) tensors.push_back({name, shape});
  ModelWriter writer(folder, tensors, format);
  writer.create();
  Floats values;
  for (const TensorSpec& tensor : tensors) {
    const int64_t size = tensor.bytes() / size_of(tensor.dtype);
    for (int64_t first = 0; first < size; first += tile::kStaging) {
      const int64_t count = std::min(tile::kStaging, size - first);
      float* piece = values(count).data;
      checkpoint.read(kWeightsSlot, tensor.name, {first, count}, piece);
      writer.write(tensor.name, {first, count}, piece);
    }
  }
  writer.finish();
}

bool export_merged(const ModelSettings& settings, const WeightSource& weights, DType source_dtype,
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
    const Range range{first * parameter.cols.size, count};
    if (parameter.packed) {
      weights.read_dequantised(parameter, range, source_dtype, wide.data);
    } else {
      kernels.convert(weights.read(parameter, range, staging(count), 0), wide.matrix(1, count));
    }
    return wide.matrix(rows, parameter.cols.size);
  };
  Floats of_a;
  Floats of_b;
  Floats of_base;
  Floats strips;
  Floats panels;
  for (const auto& [name, base, lora, transposed] : tensors) {
    Matrix a;
    Matrix b;
    if (lora != nullptr) {
      const Parameter& first = model.parameter(lora->a);
      const Parameter& second = model.parameter(lora->b.front());
      a = rows_of(first, 0, first.rows.size, of_a);
      if (transposed) b = rows_of(second, 0, second.rows.size, of_b);
    }
    const int64_t step = std::max<int64_t>(1, tile::kStaging / base->cols.size);
    for (int64_t first = 0; first < base->rows.size; first += step) {
      const Matrix sum = rows_of(*base, first, std::min(step, base->rows.size - first), of_base);
      if (lora != nullptr) {
        // These rows of B A, or of its transpose.
        const Matrix left = transposed
                                ? a.block(0, a.rows, first, sum.rows)
                                : rows_of(model.parameter(lora->b.front()), first, sum.rows, of_b);
        kernels.get<ops::Matmul>()(
            {{.a = left, .b = transposed ? b : a, .addend = sum, .out = sum},
             {.threads = threads},
             MatmulAttrs{transposed, transposed, lora->scale},
             {.tiles = {.a = strips(threads * cpu_tile::kRows *
                                    cpu_tile::padded_stride(cpu_tile::kDepth)),
                        .b = panels(threads * cpu_tile::kBlock)}}});
      }
      writer.write(name, {first * sum.cols, sum.rows * sum.cols}, sum.row<float>(0));
    }
  }
  writer.finish();
  return tensors.back().name == model.architecture.names.head_in_files + ".weight";
}

}  // namespace trimtab
