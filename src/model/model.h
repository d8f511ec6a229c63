#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "model/architecture.h"

namespace trimtab {

using ParameterId = int;

/// How a parameter starts when no file provides it.
struct Initialiser {
  enum class Kind : std::uint8_t { Constant, Uniform, Normal };
  Kind kind = Kind::Constant;
  float scale = 0;  ///< The constant, the bound, or the standard deviation.
};

/// One logical tensor, as Transformers or PEFT stores it, or a slice of its rows.
struct Parameter {
  std::string name;
  std::vector<int64_t> shape;
  /// What is made present together: each slice of the embedding, each layer, each of the head.
  int block = 0;
  bool adapter = false;
  bool trainable = false;
  Initialiser initialiser;
  int64_t first_row = 0;
  int64_t rows = 1;  ///< 1 for a vector.

  [[nodiscard]] bool is_matrix() const { return shape.size() == 2; }
  [[nodiscard]] bool is_slice() const { return is_matrix() && rows < shape.front(); }
  [[nodiscard]] int64_t cols() const { return shape.back(); }
  [[nodiscard]] int64_t size() const { return rows * cols(); }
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

/// One or more linear modules that share their input, and so one matmul.
struct Linear {
  std::string name;
  Fused weight;
  Fused bias;  ///< Empty for none.
  std::vector<Lora> loras;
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
  std::vector<Parameter> parameters;
  std::vector<std::string> linear_modules;  ///< What LoRA can target; the head is the last.
  float lora_dropout = 0;

  std::vector<ParameterId> embedding;  ///< Its slices, which are used one at a time.
  std::vector<DecoderLayer> layers;
  ParameterId final_norm = 0;
  Linear head;  ///< Its weight lists its slices.

  [[nodiscard]] const Parameter& parameter(ParameterId id) const {
    return parameters[static_cast<std::size_t>(id)];
  }
};

/// The embedding and the head are cut into slices of the vocabulary that differ by a row at most.
Model build_model(const ModelSettings& settings, int64_t vocabulary_slices = 1);

}  // namespace trimtab
