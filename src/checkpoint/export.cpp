#include "checkpoint/export.h"

#include <algorithm>
#include <cmath>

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
    adapters[a.names.in_files(lora.module) +
             (model.parameter(lora.a).of_experts ? "" : ".weight")] = &lora;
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
      tensors.push_back({parameter.base_name, &parameter, adapters[parameter.base_name],
                         parameter.of_experts ? a.experts.transposed : a.transposed});
  }
  const bool has_own_term = head.lora != nullptr && head.lora->module == a.names.head;
  if (!a.tied_head || has_own_term) tensors.push_back(head);
  return tensors;
}

/// Calls body(weight, its output) for these rows of a matrix, which start at `first`.
void by_output(const Matrix& rows, int64_t first, bool transposed, const auto& body) {
  for (int64_t i = 0; i < rows.rows; ++i) {
    for (int64_t j = 0; j < rows.cols; ++j)
      body(rows.row<float>(i)[j], index_of(transposed ? j : first + i));
  }
}

/// Adds adapters' terms to their weights, some rows at a time.
class Merger {
 public:
  Merger(const Model& model, const WeightSource& weights, DType source_dtype, int threads)
      : model_(model),
        weights_(weights),
        source_dtype_(source_dtype),
        threads_(threads),
        kernels_(kernels_for({.threads = threads})) {}

  void write(const Merged& tensor, ModelWriter& writer) {
    const Parameter& base = *tensor.base;
    const bool stacked = base.of_experts && base.shape.size() == 3;
    const int64_t matrices = stacked ? base.shape.front() : 1;
    const int64_t rows = base.rows.size / matrices;
    const int64_t step = std::max<int64_t>(1, tile::kStaging / base.cols.size);
    const Lora* lora = tensor.lora;
    // That of a table has a row for each word, and is read by rows too.
    Matrix all_b;
    if (lora != nullptr && (stacked || tensor.transposed)) {
      const Parameter& b = model_.parameter(lora->b.front());
      all_b = rows_of(b, 0, b.rows.size, of_all_b_);
    }
    for (int64_t i = 0; i < matrices; ++i) {
      Parameter one = base;
      if (stacked) one.rows = {base.rows.total, 1, 0, i * rows, rows};
      Matrix a;
      Matrix b = all_b;
      if (lora != nullptr) {
        const int64_t rank = model_.parameter(lora->a).rows.size / matrices;
        a = rows_of(model_.parameter(lora->a), i * rank, rank, of_a_);
        if (stacked) b = of_expert(all_b, i, rank);
      }
      const auto with_term = [&](int64_t first) {
        const Matrix sum = rows_of(one, i * rows + first, std::min(step, rows - first), of_base_);
        if (lora != nullptr && tensor.transposed) {
          add(a.block(0, a.rows, first, sum.rows), b, sum, {true, true, lora->scale});
        } else if (lora != nullptr) {
          add(stacked ? b.block(first, sum.rows, 0, b.cols)
                      : rows_of(model_.parameter(lora->b.front()), first, sum.rows, of_b_),
              a, sum, {.alpha = lora->scale});
        }
        return sum;
      };
      const std::vector<double> gains = gains_of(tensor, step, with_term);
      for (int64_t first = 0; first < rows; first += step) {
        const Matrix sum = with_term(first);
        if (!gains.empty()) {
          by_output(sum, first, tensor.transposed, [&](float& weight, std::size_t output) {
            weight = static_cast<float>(weight * gains[output]);
          });
        }
        writer.write(tensor.name, {(i * rows + first) * sum.cols, sum.rows * sum.cols},
                     sum.row<float>(0));
      }
    }
  }

 private:
  /// DoRA's, from a pass of its own over the weights with their term. Without it there are none.
  std::vector<double> gains_of(const Merged& tensor, int64_t step, const auto& with_term) {
    if (tensor.lora == nullptr || tensor.lora->magnitude.empty()) return {};
    const Parameter& magnitude = model_.parameter(tensor.lora->magnitude.front());
    std::vector<double> gains(index_of(magnitude.cols.size));
    for (int64_t first = 0; first < tensor.base->rows.size; first += step) {
      by_output(with_term(first), first, tensor.transposed,
                [&](double weight, std::size_t output) { gains[output] += weight * weight; });
    }
    const float* lengths = rows_of(magnitude, 0, 1, of_b_).row<float>(0);
    for (std::size_t j = 0; j < gains.size(); ++j)
      gains[j] = gains[j] > 0 ? lengths[j] / std::sqrt(gains[j]) : 0;
    return gains;
  }

  Matrix rows_of(const Parameter& parameter, int64_t first, int64_t rows, Floats& memory) {
    const int64_t count = rows * parameter.cols.size;
    const Scratch wide = memory(count);
    const Range range{first * parameter.cols.size, count};
    if (parameter.packed) {
      weights_.read_dequantised(parameter, range, source_dtype_, wide.data);
    } else {
      kernels_.convert(weights_.read(parameter, range, staging_(count), 0), wide.matrix(1, count));
    }
    return wide.matrix(rows, parameter.cols.size);
  }

  /// From the B of all, which has a column for each.
  Matrix of_expert(const Matrix& all, int64_t expert, int64_t rank) {
    const Scratch own = of_b_(all.rows);
    for (int64_t i = 0; i < all.rows; ++i) own.data[i] = all.row<float>(i)[expert];
    return own.matrix(all.rows / rank, rank);
  }

  void add(const Matrix& left, const Matrix& right, const Matrix& sum, MatmulAttrs attrs) {
    kernels_.get<ops::Matmul>()({{.a = left, .b = right, .addend = sum, .out = sum},
                                 {.threads = threads_},
                                 attrs,
                                 {.tiles = {.a = strips_(threads_ * cpu_tile::kRows *
                                                         cpu_tile::padded_stride(cpu_tile::kDepth)),
                                            .b = panels_(threads_ * cpu_tile::kBlock)}}});
  }

  const Model& model_;
  const WeightSource& weights_;
  DType source_dtype_;
  int threads_;
  KernelSet kernels_;
  Floats staging_;
  Floats of_a_;
  Floats of_b_;
  Floats of_all_b_;
  Floats of_base_;
  Floats strips_;
  Floats panels_;
};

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
  const Model model = build_model(settings);
  const std::vector<Merged> tensors = merged_tensors(model);
  std::vector<TensorSpec> specs;
  specs.reserve(tensors.size());
  for (const Merged& tensor : tensors) specs.push_back({tensor.name, tensor.base->shape});
  ModelWriter writer(folder, specs, format);
  writer.create();

  Merger merger(model, weights, source_dtype, threads);
  for (const Merged& tensor : tensors) merger.write(tensor, writer);
  writer.finish();
  return tensors.back().name == model.architecture.names.head_in_files + ".weight";
}

}  // namespace trimtab
