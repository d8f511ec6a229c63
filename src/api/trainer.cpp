#include "trimtab/trainer.h"

#include <c10/util/Exception.h>
#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <iostream>

#include "api/model_folder.h"
#include "compile/fit.h"
#include "core/text.h"
#include "kernels/check/check.h"
#include "kernels/gpu.h"
#include "train/loop.h"

namespace trimtab {
namespace {

void require(bool holds, const char* problem) {
  if (!holds) throw InputError(problem);
}

/// Lets the libraries' exceptions out as the engine's.
template <class Body>
decltype(auto) translated(const Body& body) {
  try {
    return body();
  } catch (const c10::Error& error) {
    throw Error(error.what_without_backtrace());
  } catch (const std::filesystem::filesystem_error& error) {
    throw InputError(error.what());
  }
}

std::vector<std::string> failing_kernels(const Target& target, DType dtype) {
  std::vector<std::string> names;
  for (const KernelCheck& check :
       check_kernels(kernels_for(target), target, dtype, /*thorough=*/false)) {
    if (!check.passed()) names.emplace_back(check.name);
  }
  return names;
}

/// The fused kernels that disagree with float64, and so give way to their aten twins.
std::vector<std::string> unfused(const Target& target, DType dtype) {
  std::vector<std::string> names = failing_kernels(target, dtype);
  if (names.empty()) return names;
  if (const auto twins = failing_kernels({target.device, Kernels::Aten}, dtype); !twins.empty())
    throw Error(cat(twins.front(), " fails its check on this GPU; `trimtab doctor` tells more"));
  for (const std::string& name : names)
    std::cerr << "warning: the fused " << name << " fails its check, so its aten twin runs\n";
  return names;
}

TrainerSettings checked(TrainerSettings settings) {
  const RunSettings& run = settings.run;
  require(run.batch_size > 0 && run.eval_batch_size > 0, "run's batch sizes must be positive");
  require(run.max_steps > 0 || run.epochs > 0, "run.epochs or run.max_steps must be positive");
  require(run.learning_rate >= 0, "run.learning_rate must not be negative");
  require(settings.target.threads > 0, "target.threads must be positive");
  require(settings.compute_dtype <= DType::F16, "compute_dtype must be F32, BF16 or F16");
  const auto set = [](const Interval& interval) {
    return interval.steps > 0 || interval.each_epoch;
  };
  require(
      !set(run.log) && !set(run.evaluate) && !set(run.save) && !run.eval_on_start && !run.keep_best,
      "a Trainer does not log, evaluate or save by itself; stop train from on_step, then call "
      "evaluate or save_model");
  if (settings.lora) {
    require(settings.lora->rank > 0, "lora.rank must be positive");
    require(settings.lora->dropout >= 0 && settings.lora->dropout < 1,
            "lora.dropout must be at least 0 and below 1");
  }
  if (settings.target.device == Device::Cuda) {
    // Loading it is what gives ATen its CUDA kernels.
    require(dlopen("libtorch_cuda.so", RTLD_NOW | RTLD_GLOBAL) != nullptr && has_gpu(),
            "target.device is Cuda, but torch finds no GPU; set it to Cpu");
    prepare_gpu();
    require(settings.target.kernels != Kernels::Cuda || has_cuda_kernels(),
            "target.kernels is Cuda, but this build lacks that set; build it, or use Aten");
    require(settings.compute_dtype != DType::BF16 || compute_capability() >= 80,
            "compute_dtype is BF16, which this GPU lacks; use F16 or F32");
    settings.run.unfused = unfused(settings.target, settings.compute_dtype);
  } else {
    require(settings.target.kernels != Kernels::Cuda,
            "target.kernels is Cuda, but the device is Cpu");
  }
  return settings;
}

std::vector<LoraTarget> lora_targets(const LoraSettings& lora, const Model& model) {
  const std::vector<std::string>& wanted =
      lora.targets.empty() ? model.architecture.default_lora_targets : lora.targets;
  const auto names = [](const std::string& end, const std::string& module) {
    return module == end || module.ends_with("." + end);
  };
  for (const std::string& end : wanted) {
    if (std::ranges::none_of(model.linear_modules, std::bind_front(names, end))) {
      throw InputError(cat("lora.targets has ", end, ", which ends the name of no linear module; ",
                           "one is ", model.linear_modules.front()));
    }
  }
  std::vector<LoraTarget> targets;
  for (const std::string& module : model.linear_modules) {
    if (std::ranges::any_of(wanted, [&](const std::string& end) { return names(end, module); }))
      targets.push_back({module, lora.rank, lora.alpha / static_cast<float>(lora.rank)});
  }
  return targets;
}

ModelSettings model_settings(const TrainerSettings& settings) {
  ModelSettings model{.config = read_config(settings.model_folder)};
  if (settings.lora) {
    model.lora = lora_targets(*settings.lora, build_model(model));
    model.lora_dropout = settings.lora->dropout;
  }
  return model;
}

RowFile row_file(const char* name, std::span<const TokenRow> rows, int64_t vocabulary) {
  const int descriptor = memfd_create(name, MFD_CLOEXEC);
  const std::string path = cat("/proc/self/fd/", descriptor);
  const File file = File::update(path);
  close(descriptor);
  int64_t offset = 0;
  const auto append = [&](std::span<const std::int32_t> words) {
    file.write(offset, words.data(), static_cast<int64_t>(words.size_bytes()));
    offset += static_cast<int64_t>(words.size_bytes());
  };
  const auto outside = [&](std::int32_t id) { return id < 0 || id >= vocabulary; };
  for (const TokenRow& row : rows) {
    const std::vector<std::int32_t>& labels = row.labels.empty() ? row.ids : row.labels;
    const auto refuse = [&](const std::string& problem) {
      throw InputError(cat(name, "[", &row - rows.data(), "] ", problem));
    };
    if (row.ids.empty()) refuse("has no ids");
    if (labels.size() != row.ids.size()) refuse("needs a label for each id, or none at all");
    if (std::ranges::any_of(row.ids, outside) ||
        std::ranges::any_of(labels, [&](std::int32_t id) { return id != kNoLabel && outside(id); }))
      refuse(cat("has a token outside the model's vocabulary of ", vocabulary));
    append(std::array{static_cast<std::int32_t>(row.ids.size())});
    append(row.ids);
    append(labels);
  }
  return {cat("/proc/self/fd/", file.descriptor()), vocabulary};
}

}  // namespace

struct Trainer::State {
  State(TrainerSettings given, std::span<const TokenRow> train, std::span<const TokenRow> eval)
      : settings(checked(std::move(given))),
        model(model_settings(settings)),
        weights(model,
                settings.random_weights ? std::vector<std::string>{}
                                        : weight_files(settings.model_folder),
                {}),
        vocabulary(build_model(model).architecture.vocabulary),
        train_rows(row_file("train_rows", train, vocabulary)),
        eval_rows(row_file("eval_rows", eval, vocabulary)),
        job(plan()),
        sampler(train_rows, settings.run) {}

  Job plan() {
    require(train_rows.size() > 0, "train_rows is empty");
    model.untie_head = weights.base().unties_head();
    const int64_t longest = std::max(train_rows.longest(), eval_rows.longest());
    require(settings.run.bin_tokens == 0 || settings.run.bin_tokens >= longest,
            "run.bin_tokens must be 0, or hold the longest row");
    Job fitted = fit_job(
        {.model = model,
         .target = settings.target,
         .adam = settings.adam,
         .compute_dtype = settings.compute_dtype,
         .source_dtype = weights.base().matrix_dtype(),
         .longest_row = longest,
         .step_tokens = settings.run.batch_size * std::max(longest, settings.run.bin_tokens)},
        {.device_bytes = settings.device_bytes});
    if (settings.device_bytes && fitted.plan.device_bytes() > *settings.device_bytes) {
      throw OutOfMemory(cat("the job needs at least ", fitted.plan.device_bytes(),
                            " bytes, but device_bytes is ", *settings.device_bytes));
    }
    return fitted;
  }

  Session& loaded() {
    if (!session) warm_up(settings.target);
    return session ? *session : session.emplace(job, weights, settings.run);
  }

  void save_model(const std::string& folder) {
    if (settings.lora) {
      loaded().save_model(folder, {.stem = "adapter_model"});
      write_adapter_config(folder, settings, model);
    } else {
      loaded().save_model(
          folder, {.stem = "model", .dtype = job.settings.source_dtype, .seed = settings.run.seed});
      write_config(folder, model, job.settings.source_dtype);
    }
  }

  TrainerSettings settings;
  ModelSettings model;
  WeightSource weights;
  int64_t vocabulary;
  RowFile train_rows;
  RowFile eval_rows;
  Job job;
  Sampler sampler;
  std::optional<Session> session;
};

Trainer::Trainer(TrainerSettings settings, std::span<const TokenRow> train_rows,
                 std::span<const TokenRow> eval_rows)
    : state_(translated(
          [&] { return std::make_unique<State>(std::move(settings), train_rows, eval_rows); })) {}
Trainer::Trainer(Trainer&&) noexcept = default;
Trainer& Trainer::operator=(Trainer&&) noexcept = default;
Trainer::~Trainer() = default;

std::int64_t Trainer::device_bytes() const { return state_->job.plan.device_bytes(); }

void Trainer::train(const std::function<bool(const TrainedStep&)>& on_step) {
  bool go_on = true;
  const Events events{.on_step =
                          [&](const StepReport& report) {
                            go_on =
                                !on_step || on_step({report.step, report.total_steps, report.loss,
                                                     report.grad_norm, report.learning_rate});
                          },
                      .on_log = [](const StepReport&) {},
                      .on_save = [](int64_t) {},
                      .should_stop = [&] { return !go_on; }};
  translated([&] { trimtab::train(state_->loaded(), state_->sampler, nullptr, events); });
}

double Trainer::evaluate() {
  require(state_->eval_rows.size() > 0, "evaluate needs eval_rows; give them to the constructor");
  const auto go_on = [](int64_t) { return true; };
  return translated([&] { return trimtab::evaluate(state_->loaded(), state_->eval_rows, go_on); })
      .value_or(0);
}

void Trainer::save_model(const std::string& folder) {
  std::error_code failure;
  std::filesystem::create_directories(folder, failure);
  if (failure) throw InputError(cat("cannot create ", folder, ": ", failure.message()));
  if (!std::filesystem::is_empty(folder, failure))
    throw InputError(cat(folder, " is not empty; save into a new folder"));
  translated([&] { state_->save_model(folder); });
}

}  // namespace trimtab
