#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "trimtab/error.h"
#include "trimtab/settings.h"

namespace trimtab {

struct TokenRow {
  std::vector<std::int32_t> ids;
  /// Unshifted, as in Transformers, with -100 where there is no loss. Empty to supervise all.
  std::vector<std::int32_t> labels;
};

struct LoraSettings {
  std::int64_t rank = 16;
  float alpha = 32;
  float dropout = 0;
  std::vector<std::string> targets;  ///< Ends of module names; empty for the family's default.
};

struct TrainerSettings {
  std::string model_folder;  ///< With config.json and safetensors files.
  bool random_weights = false;
  std::optional<LoraSettings> lora;  ///< Without it, all weights train.
  Target target;
  DType compute_dtype = DType::F32;
  AdamSettings adam;
  RunSettings run;  ///< Its intervals, `eval_on_start` and `keep_best` need an `output_dir`.
  std::optional<std::int64_t> device_bytes;  ///< The most that the device arena may take.

  Quantisation quantisation = Quantisation::None;  ///< With `lora`, this is QLoRA.
  /// The most that the process may take of the machine's memory; by default, what is free.
  std::optional<std::int64_t> host_bytes;
  /// Where these two are left out they are chosen to fit, as is recomputation.
  std::optional<Offload> offload_optimizer;
  std::optional<Offload> offload_parameters;
  std::string offload_folder;  ///< On a fast local disk. Without it, nothing goes to disk.

  /// If given, `train` keeps its records and checkpoints there, and saves the result at its end.
  std::string output_dir;
  bool resume = false;  ///< From the newest good checkpoint in `output_dir`, if there is one.
  std::optional<std::int64_t> save_total_limit;
};

struct TrainedStep {
  std::int64_t step = 0;  ///< From 1.
  std::int64_t total_steps = 0;
  double loss = 0;
  std::optional<double> grad_norm;  ///< None if fp16 overflowed.
  double learning_rate = 0;
};

/// Fine-tunes a model on token ids, on one rank and from one thread. It fails by throwing Error.
class __attribute__((visibility("default"))) Trainer {
 public:
  /// Copies the rows and plans the job, and throws OutOfMemory if that cannot fit. The weights are
  /// loaded when they are first needed.
  Trainer(TrainerSettings settings, std::span<const TokenRow> train_rows,
          std::span<const TokenRow> eval_rows = {});
  Trainer(Trainer&&) noexcept;
  Trainer& operator=(Trainer&&) noexcept;
  Trainer(const Trainer&) = delete;
  Trainer& operator=(const Trainer&) = delete;
  ~Trainer();

  /// The planned size of the device arena.
  [[nodiscard]] std::int64_t device_bytes() const;

  /// Trains until the last step, or until `on_step` returns false; a later call goes on from there.
  /// With an `output_dir`, such a pause saves a checkpoint.
  void train(const std::function<bool(const TrainedStep&)>& on_step = {});
  /// The loss per supervised token of the evaluation rows.
  double evaluate();
  /// Writes what Transformers, or with LoRA PEFT, loads. The folder has to be new or empty.
  void save_model(const std::string& folder);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace trimtab
