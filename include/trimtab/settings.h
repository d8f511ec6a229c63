#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace trimtab {

enum class DType : std::uint8_t { F32, BF16, F16, F64, I32 };
enum class Device : std::uint8_t { Cpu, Cuda };
enum class Kernels : std::uint8_t { Aten, Cpu };

/// What a program is compiled for. Scratch sizes depend on all of it.
struct Target {
  Device device = Device::Cpu;
  Kernels kernels = Kernels::Cpu;
  int threads = 1;
};

struct LoraTarget {
  std::string module;  ///< Full name, such as "model.layers.0.self_attn.q_proj".
  std::int64_t rank = 0;
  float scale = 1;
};

struct ModelSettings {
  std::string config;            ///< The text of a Transformers config.json.
  std::vector<LoraTarget> lora;  ///< Empty for full fine-tuning.
  float lora_dropout = 0;
  bool untie_head = false;  ///< The files hold a head that differs from the tied embedding.
};

struct AdamSettings {
  double beta1 = 0.9;
  double beta2 = 0.999;
  double epsilon = 1e-8;
  double weight_decay = 0;
};

/// All that decides a job's program, and with it the memory.
struct JobSettings {
  ModelSettings model;
  Target target;
  AdamSettings adam;
  DType compute_dtype = DType::F32;
  DType source_dtype = DType::F32;  ///< Of the weight matrices in the model's files.
  std::int64_t longest_row = 1;
  std::int64_t step_tokens = 1;                    ///< The most tokens that a step can have.
  std::optional<std::int64_t> micro_batch_tokens;  ///< Chosen to fit when left out.
  std::optional<std::int64_t> recomputed_layers;   ///< As few as fit when left out.
};

enum class Schedule : std::uint8_t { Linear, Cosine, Constant, ConstantWithWarmup };

/// When something recurs: never, or every `steps` steps or epoch and then also at the last step.
struct Interval {
  double steps = 0;  ///< Below 1, a fraction of all steps.
  bool each_epoch = false;
};

/// How a compiled job is run. None of it changes the memory.
struct RunSettings {
  std::uint64_t seed = 42;
  bool shuffle = true;
  std::int64_t bin_tokens = 0;  ///< If positive, batch sizes count bins of this many tokens.
  std::int64_t batch_size = 1;  ///< Rows, or bins, in a step.
  std::int64_t eval_batch_size = 8;
  double epochs = 1;
  std::int64_t max_steps = 0;  ///< If positive, replaces `epochs`.
  double learning_rate = 2e-5;
  Schedule schedule = Schedule::Linear;
  double warmup = 0;         ///< Steps, or below 1 a fraction of all steps.
  double max_grad_norm = 1;  ///< 0 turns clipping off.
  Interval log;
  Interval evaluate;
  Interval save;
  bool eval_on_start = false;
  bool poison = false;  ///< Fill every dead buffer with NaNs, to expose a wrong lifetime.
};

}  // namespace trimtab
