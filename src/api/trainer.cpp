// The C++ package: a front of Run, for one rank and for rows of token ids.

#include "trimtab/trainer.h"

#include <dlfcn.h>

#include "core/checksum.h"
#include "core/text.h"
#include "data/row_writer.h"
#include "kernels/gpu.h"
#include "run/run.h"
#include "runtime/gpu_memory.h"
#include "train/errors.h"

namespace trimtab {
namespace {

void require(bool holds, const char* problem) {
  if (!holds) throw InputError(problem);
}

bool recurs(const Interval& interval) { return interval.steps > 0 || interval.each_epoch; }

void check(const TrainerSettings& settings) {
  const RunSettings& run = settings.run;
  require(run.batch_size > 0 && run.eval_batch_size > 0, "run's batch sizes must be positive");
  require(run.max_steps > 0 || run.epochs > 0, "run.epochs or run.max_steps must be positive");
  require(run.learning_rate >= 0, "run.learning_rate must not be negative");
  require(settings.target.threads > 0, "target.threads must be positive");
  require(settings.compute_dtype <= DType::F16, "compute_dtype must be F32, BF16 or F16");
  require(settings.save_total_limit.value_or(1) > 0, "save_total_limit must be positive");
  require(settings.lora || settings.quantisation == Quantisation::None,
          "4-bit weights cannot be trained; give lora, or no quantisation");
  require(!settings.offload_folder.empty() || (settings.offload_optimizer != Offload::Disk &&
                                               settings.offload_parameters != Offload::Disk),
          "offload to disk needs an offload_folder");
  require(!settings.output_dir.empty() ||
              !(recurs(run.log) || recurs(run.evaluate) || recurs(run.save) || run.eval_on_start ||
                run.keep_best || settings.resume || settings.save_total_limit),
          "a Trainer logs, evaluates, saves and resumes by itself only with an output_dir");
  require(settings.target.device == Device::Cuda || settings.target.kernels != Kernels::Cuda,
          "target.kernels is Cuda, but the device is Cpu");
  if (const std::optional<LoraSettings>& lora = settings.lora) {
    require(lora->rank > 0, "lora.rank must be positive");
    require(lora->dropout >= 0 && lora->dropout < 1, "lora.dropout must be at least 0 and below 1");
  }
}

Machine take_device(const TrainerSettings& settings) {
  if (settings.target.device == Device::Cpu) return {};
  // Loading it is what gives ATen its CUDA kernels.
  require(dlopen("libtorch_cuda.so", RTLD_NOW | RTLD_GLOBAL) != nullptr && has_gpu(),
          "target.device is Cuda, but torch finds no GPU; set it to Cpu");
  prepare_gpu();
  const bool has_bf16 = compute_capability() >= 80;
  require(settings.compute_dtype != DType::BF16 || has_bf16,
          "compute_dtype is BF16, which this GPU lacks; use F16 or F32");
  gpu::release_cache();  // which may hold an earlier Trainer's arena
  const gpu::Usage usage = gpu::usage();
  return {.gpus_have_bf16 = has_bf16,
          .gpus = 1,
          .gpu_name = "GPU",
          .gpu_free_bytes = usage.total - usage.used};
}

std::shared_ptr<Pretrained> open_model(const TrainerSettings& settings) {
  ModelFiles files = ModelFiles::of_folder(settings.model_folder);
  if (settings.random_weights) files.weights = [](bool) { return std::vector<std::string>{}; };
  Method method{.use_peft = settings.lora.has_value(),
                .load_in_4bit = settings.quantisation != Quantisation::None,
                .nested_quant = is_nested(settings.quantisation),
                .fp4 = is_fp4(settings.quantisation)};
  const LoraSettings lora = settings.lora.value_or(LoraSettings{});  // which a remedy may try
  method.lora.settings = {
      {"lora_r", lora.rank},
      {"lora_alpha", lora.alpha},
      {"lora_dropout", lora.dropout},
      {"lora_target_modules", lora.targets.empty() ? Json() : Json(lora.targets)},
      {"use_rslora", false},
      {"use_dora", false},
      {"lora_bias", "none"}};
  return std::make_shared<Pretrained>(std::move(files), std::nullopt, std::move(method));
}

Rows rows_of(const std::string& split, std::span<const TokenRow> rows, int64_t vocabulary) {
  if (rows.empty()) return {};
  const File file = File::in_memory();
  const auto outside = [&](std::int32_t id) { return id < 0 || id >= vocabulary; };
  for (const TokenRow& row : rows) {
    const std::vector<std::int32_t>& labels = row.labels.empty() ? row.ids : row.labels;
    const auto refuse = [&](const std::string& problem) {
      throw InputError(cat(split, "_rows[", &row - rows.data(), "] ", problem));
    };
    if (row.ids.empty()) refuse("has no ids");
    if (labels.size() != row.ids.size()) refuse("needs a label for each id, or none at all");
    if (std::ranges::any_of(row.ids, outside) ||
        std::ranges::any_of(labels, [&](std::int32_t id) { return id != kNoLabel && outside(id); }))
      refuse(cat("has a token outside the model's vocabulary of ", vocabulary));
    append_row(file, row.ids, labels);
  }
  return {std::make_shared<RowFile>(file.path(), vocabulary),
          {{cat("the ", split, " data"),
            cat(rows.size(), " rows, hash ", hex(checksum(file, 0, file.size())))}}};
}

JobRequest request_of(const TrainerSettings& settings) {
  JobRequest job{.target = settings.target,
                 .asks_for_aten = settings.target.kernels == Kernels::Aten,
                 .compute_dtype = settings.compute_dtype,
                 .adam = settings.adam,
                 .layout = {.optimizer = settings.offload_optimizer,
                            .parameters = settings.offload_parameters},
                 .rows_per_step = settings.run.batch_size,
                 .eval_rows = settings.run.eval_batch_size,
                 .bin_tokens = settings.run.bin_tokens,
                 .host_memory = settings.host_bytes,
                 .device_arena = settings.device_bytes,
                 .machine = take_device(settings)};
  if (!settings.offload_folder.empty()) job.nvme_path = settings.offload_folder;
  return job;
}

/// By the names that the commands know them by.
Json settings_record(const TrainerSettings& settings) {
  const RunSettings& run = settings.run;
  return {{"model_name_or_path", std::filesystem::absolute(settings.model_folder)},
          {"output_dir", settings.output_dir},
          {"use_peft", settings.lora.has_value()},
          {"seed", run.seed},
          {"total_train_batch_size", run.batch_size},
          {"num_train_epochs", run.epochs},
          {"max_steps", run.max_steps > 0 ? run.max_steps : -1},
          {"learning_rate", run.learning_rate},
          {"warmup_steps", run.warmup},
          {"max_grad_norm", run.max_grad_norm},
          {"weight_decay", settings.adam.weight_decay},
          {"adam_beta1", settings.adam.beta1},
          {"adam_beta2", settings.adam.beta2},
          {"adam_epsilon", settings.adam.epsilon}};
}

RunInputs inputs_of(const TrainerSettings& settings, std::span<const TokenRow> train,
                    std::span<const TokenRow> eval) {
  require(!train.empty(), "train_rows is empty");
  const RunSettings& run = settings.run;
  require(!eval.empty() || !(recurs(run.evaluate) || run.eval_on_start || run.keep_best),
          "run asks for evaluations, but eval_rows is empty");
  RunInputs inputs{.model = open_model(settings), .job = request_of(settings), .settings = run};
  inputs.job.machine.measures_rates = false;  // with no cache, each start might choose otherwise
  inputs.save.shard_bytes = INT64_MAX;
  inputs.train = rows_of("train", train, inputs.model->vocabulary());
  inputs.eval = rows_of("eval", eval, inputs.model->vocabulary());
  require(run.bin_tokens == 0 || run.bin_tokens >= inputs.lengths().longest,
          "run.bin_tokens must be 0, or hold the longest row");
  inputs.settings_record = std::bind_front(merged, settings_record(settings));
  return inputs;
}

std::optional<OutputSettings> output_of(const TrainerSettings& settings) {
  if (settings.output_dir.empty()) return {};
  return OutputSettings{.folder = settings.output_dir,
                        .resume = settings.resume,
                        .checkpoint_limit = settings.save_total_limit};
}

}  // namespace

struct Trainer::State {
  State(const TrainerSettings& settings, bool evaluates)
      : run(output_of(settings)), has_eval_rows(evaluates) {}

  Run run;
  bool has_eval_rows;
};

// NOLINTNEXTLINE(performance-unnecessary-value-param): the released signature
Trainer::Trainer(TrainerSettings settings, std::span<const TokenRow> train_rows,
                 std::span<const TokenRow> eval_rows) {
  check(settings);
  as_engines_errors([&] {
    state_ = std::make_unique<State>(settings, !eval_rows.empty());
    state_->run.prepare(inputs_of(settings, train_rows, eval_rows));
  });
}
Trainer::Trainer(Trainer&&) noexcept = default;
Trainer& Trainer::operator=(Trainer&&) noexcept = default;
Trainer::~Trainer() = default;

std::int64_t Trainer::device_bytes() const { return state_->run.plan().choice().needs.device; }

void Trainer::train(const std::function<bool(const TrainedStep&)>& on_step) {
  std::optional<std::string> pause;
  Listener listener;
  listener.on_step = [&](const StepReport& report, const Json& /*metrics*/) {
    if (on_step && !on_step({report.step, report.total_steps, report.loss, report.grad_norm,
                             report.learning_rate}))
      pause = "paused";
    if (report.step == report.total_steps) pause.reset();  // or the result would not be saved
  };
  listener.stop_reason = [&] { return pause; };
  as_engines_errors([&] {
    state_->run.load();
    const std::optional<std::string> why = state_->run.train(listener);
    if (why && !pause) throw Error(*why);
  });
}

double Trainer::evaluate() {
  require(state_->has_eval_rows, "evaluate needs eval_rows; give them to the constructor");
  double loss = 0;
  as_engines_errors([&] {
    state_->run.load();
    loss = field(state_->run.evaluate([](int64_t, int64_t) {}), "eval_loss");
  });
  return loss;
}

void Trainer::save_model(const std::string& folder) {
  std::error_code failure;
  std::filesystem::create_directories(folder, failure);
  if (failure) throw InputError(cat("cannot create ", folder, ": ", failure.message()));
  if (!std::filesystem::is_empty(folder, failure))
    throw InputError(cat(folder, " is not empty; save into a new folder"));
  as_engines_errors([&] {
    state_->run.load();
    save_result(folder, 0, [&](const Path& partial) { state_->run.save_model(partial); });
  });
}

}  // namespace trimtab
