#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "model/architecture.h"
#include "ops/op.h"

namespace trimtab {

using ParameterId = int;

/// How a parameter starts when no file provides it.
struct Initialiser {
  enum class Kind : std::uint8_t { Constant, Uniform, Normal };
  Kind kind = Kind::Constant;
  float scale = 0;  ///< The constant, the bound, or the standard deviation.
};

/// How a model is divided. It changes results by rounding only.
struct Partition {
  int tensor_ranks = 1;
  bool sequence_parallel = false;
  int64_t vocabulary_slices = 1;  ///< Of each rank's words. They differ by one at most.

  /// A micro-batch is padded to a multiple of this, so that the ranks' shares of it are equal.
  [[nodiscard]] int token_multiple() const { return sequence_parallel ? tensor_ranks : 1; }
};

/// The rows or the columns that a rank holds of a tensor.
struct Span {
  int64_t total = 1;
  int parts = 1;        ///< That a tensor group cuts them into.
  int64_t skipped = 0;  ///< Where a slice starts in the rank's part.
  /// The room on every rank. A part that is one short ends in zeros, which get no gradient.
  int64_t size = ceil_div(total, parts);

  /// Without that padding, and counted in the tensor.
  [[nodiscard]] Cut of(int part) const {
    const Cut cut = Cut::of(total, parts, part % parts);
    return {cut.first + skipped, std::min(size, cut.count - skipped)};
  }
  /// As Op::cut.
  [[nodiscard]] int64_t cut() const { return parts > 1 ? total : 0; }
};

/// A rank's box of one logical tensor, as Transformers or PEFT stores it.
struct Parameter {
  std::string name;
  std::vector<int64_t> shape;
  /// What is made present together: each slice of the embedding, each layer, each of the head.
  int block = 0;
  bool adapter = false;
  bool trainable = false;
  Initialiser initialiser;
  Span rows;  ///< A vector has one.
  Span cols;
  int copies = 1;        ///< The neighbours in a tensor group that hold the same box.
  bool partial = false;  ///< Whether each of those gets only a term of its gradient.

  [[nodiscard]] bool is_matrix() const { return shape.size() == 2; }
  [[nodiscard]] bool is_slice() const { return rows.size < ceil_div(rows.total, rows.parts); }
  [[nodiscard]] int64_t size() const { return rows.size * cols.size; }
};

/// Parameters that are used as one: matrices one below another, or vectors end to end.
using Fused = std::vector<ParameterId>;

/// A LoRA adapter on some of a linear layer's outputs.
struct Lora {
  std::string module;
  ParameterId a;
  ParameterId b;
  int64_t first_output;
  float scale;
  std::uint32_t first_dropout_channel;
};

/// Linear modules that are stored alike, and so take one matmul.
struct Projection {
  Fused weight;
  Fused bias;  ///< Empty for none.
  int64_t first_output = 0;
};

/// One or more linear modules that share their input.
struct Linear {
  std::string name;
  std::vector<Projection> projections;
  int64_t outputs = 0;
  std::vector<Lora> loras;
  /// A tensor group has cut its inputs, so that each rank gets a term of the outputs. Otherwise a
  /// tensor group cuts the outputs, and each rank gets a term of the input's gradient.
  bool partial = false;
};

struct DecoderLayer {
  std::string name;
  ParameterId attention_norm = 0;
  Linear qkv;
  Linear attention_out;
  ParameterId mlp_norm = 0;
  Linear gate_up;
  Linear down;
};

/// A model's parameters and how its layers use them. It holds no values.
struct Model {
  Architecture architecture;
  Partition partition;
  std::vector<Parameter> parameters;
  std::vector<std::string> linear_modules;  ///< What LoRA can target; the head is the last.
  float lora_dropout = 0;

  std::vector<ParameterId> embedding;  ///< Its slices, which are used one at a time.
  std::vector<DecoderLayer> layers;
  ParameterId final_norm = 0;
  std::vector<ParameterId> head;  ///< Its slices.
  std::optional<Lora> head_lora;

  /// A rank's heads.
  [[nodiscard]] int64_t heads() const { return architecture.heads / partition.tensor_ranks; }
  [[nodiscard]] int64_t kv_heads() const {
    return ceil_div(architecture.kv_heads, partition.tensor_ranks);
  }
  /// The first parameter of each logical tensor.
  [[nodiscard]] std::vector<const Parameter*> tensors() const;

  [[nodiscard]] const Parameter& parameter(ParameterId id) const {
    return parameters[static_cast<std::size_t>(id)];
  }
};

Model build_model(const ModelSettings& settings, const Partition& partition = {});

}  // namespace trimtab
