#pragma once

#include <cstdint>
#include <optional>

namespace trimtab {

enum class DType : std::uint8_t { F32, BF16, F16, F64, I32, I64 };
enum class Device : std::uint8_t { Cpu, Cuda };
enum class Kernels : std::uint8_t { Aten, Cpu, Cuda };

/// What a program is compiled for. Scratch sizes depend on all of it.
struct Target {
  Device device = Device::Cpu;
  Kernels kernels = Kernels::Cpu;
  int threads = 1;
};

/// bitsandbytes' 4-bit formats, and the same with their scales quantised too.
enum class Quantisation : std::uint8_t { None, Nf4, NestedNf4, Fp4, NestedFp4 };

struct AdamSettings {
  double beta1 = 0.9;
  double beta2 = 0.999;
  double epsilon = 1e-8;
  double weight_decay = 0;
  bool decoupled = true;       ///< Otherwise the decay is added to the gradient, as in plain Adam.
  bool decay_vectors = false;  ///< Whether norm weights and biases decay too.
  bool eight_bit = false;      ///< The state of matrices takes a byte for each number.
};

/// The ranks of a job. Those of a node have consecutive numbers, and so have those of a tensor
/// group, which divide each layer among them. Ranks at the same place in their tensor groups are
/// data-parallel: they hold the same part of the model, and train different rows.
struct Mesh {
  int ranks = 1;
  int ranks_per_node = 1;  ///< Divides `ranks`.
  int tensor_ranks = 1;    ///< Divides `ranks_per_node`.
  /// So many neighbours among the data-parallel ranks divide each layer's experts between them.
  int expert_ranks = 1;
  /// So many neighbours among them divide each row that is longer than a micro-batch.
  int context_ranks = 1;
};

enum class Offload : std::uint8_t { None, Host, Disk };

/// How a job's state is spread over ranks and memories. It changes results by rounding only.
struct Distribution {
  Mesh mesh;
  int zero_stage = 0;
  Offload optimizer = Offload::None;
  Offload parameters = Offload::None;
  bool offload_activations = false;  ///< The saved inputs of recomputed layers, to the host.
  std::optional<std::int64_t> vocabulary_slices;  ///< Chosen by size when left out.
  bool sequence_parallel = false;    ///< A tensor group divides the residual stream's tokens too.
  bool activations_on_disk = false;  ///< With `offload_activations`, in place of the host.
};

/// Transformers' schedules of the learning rate.
enum class Schedule : std::uint8_t {
  Linear,
  Cosine,
  Constant,
  ConstantWithWarmup,
  CosineWithRestarts,
  CosineWithMinLr,
  CosineWarmupWithMinLr,
  Polynomial,
  InverseSqrt,
  WarmupStableDecay,
};

enum class Ramp : std::uint8_t { Linear, Cosine, OneMinusSqrt };

/// Their lr_scheduler_kwargs.
struct ScheduleArguments {
  std::optional<double> num_cycles;  ///< Left out, 1 with restarts and otherwise 0.5.
  double min_lr = 0;                 ///< Where a cosine ends, if that is not given as a share.
  double min_lr_rate = 0;
  std::optional<double> warmup_lr_rate;
  double lr_end = 1e-7;
  double power = 1;
  std::optional<std::int64_t> timescale;
  std::int64_t num_decay_steps = 0;
  std::optional<std::int64_t> num_stable_steps;
  Ramp warmup_type = Ramp::Linear;
  Ramp decay_type = Ramp::Cosine;
  double min_lr_ratio = 0;
};

/// DeepSpeed's WarmupLR, WarmupDecayLR and WarmupCosineLR.
struct WarmupSchedule {
  Schedule decay = Schedule::Constant;  ///< After the warm-up: Constant, Linear or Cosine.
  double peak = 0;
  double floor = 0;              ///< Where the warm-up starts, and a linear decay ends.
  double end_ratio = 0;          ///< Where a cosine ends, as a share of the peak.
  double warmup = 0;             ///< Steps, or below 1 a fraction of all steps.
  std::int64_t total_steps = 0;  ///< 0 for the run's own.
  bool logarithmic = true;
};

/// Keeps fp16 gradients in range. The defaults are those of torch's GradScaler.
struct LossScaling {
  double initial = 65536;
  bool dynamic = true;
  std::int64_t window = 2000;           ///< The scale doubles after this many clean steps.
  std::int64_t hysteresis = 1;          ///< It halves from this many overflows on.
  bool consecutive_hysteresis = false;  ///< Any clean step resets that count.
  double least = 0;
  bool by_deepspeed = false;  ///< DeepSpeed starts a window one step later.
};

/// When something recurs: never, or every `steps` steps or epoch and then also at the last step.
struct Interval {
  double steps = 0;  ///< Below 1, a fraction of all steps.
  bool each_epoch = false;
};

/// How a compiled job is run. None of it changes the memory.
struct RunSettings {
  std::uint64_t seed = 42;
  bool shuffle = true;
  std::int64_t bin_tokens = 0;       ///< If positive, batch sizes count bins of this many tokens.
  std::int64_t batch_size = 1;       ///< Rows, or bins, in a step of all ranks together.
  std::int64_t eval_batch_size = 8;  ///< Also of all ranks together.
  double epochs = 1;
  std::int64_t max_steps = 0;  ///< If positive, replaces `epochs`.
  double learning_rate = 2e-5;
  Schedule schedule = Schedule::Linear;
  ScheduleArguments schedule_arguments;
  double warmup = 0;                              ///< Steps, or below 1 a fraction of all steps.
  double max_grad_norm = 1;                       ///< 0 turns clipping off.
  std::optional<WarmupSchedule> warmup_schedule;  ///< Replaces the rate, schedule and warm-up.
  LossScaling loss_scaling;                       ///< For a job that computes in fp16.
  Interval log;
  Interval evaluate;
  Interval save;
  bool eval_on_start = false;
  bool keep_best = false;  ///< Save whenever an evaluation is the best so far.
};

}  // namespace trimtab
