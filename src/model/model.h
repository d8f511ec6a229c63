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

/// One logical tensor, as Transformers or PEFT stores it.
struct Parameter {
  std::string name;
  std::vector<int64_t> shape;
  int block =
      0;  ///< What is made present together: 0 the embedding, then each layer, then the head.
  bool adapter = false;
  bool trainable = false;
  Initialiser initialiser;

  [[nodiscard]] bool is_matrix() const { return shape.size() == 2; }
  [[nodiscard]] int64_t rows() const { return is_matrix() ? shape.front() : 1; }
  [[nodiscard]] int64_t cols() const { return shape.back(); }
  [[nodiscard]] int64_t size() const { return rows() * cols(); }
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

  ParameterId embedding = 0;
  std::vector<DecoderLayer> layers;
  ParameterId final_norm = 0;
  Linear head;

  [[nodiscard]] const Parameter& parameter(ParameterId id) const {
    return parameters[static_cast<std::size_t>(id)];
  }
};

Model build_model(const ModelSettings& settings);

}  // namespace trimtab
