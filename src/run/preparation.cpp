// Takes a run from its inputs to a loaded session, new or resumed.

#include <sys/stat.h>

#include "core/text.h"
#include "fit/record.h"
#include "pretrained/identity.h"
#include "run/adapter_base.h"
#include "run/gpu_kernels.h"
#include "run/run.h"

namespace trimtab {
namespace {

std::vector<std::string> unfused_for(const JobRequest& job, const Console& console) {
  if (job.target.device == Device::Cpu) return {};
  const auto check = [&](Kernels kernels) -> std::vector<KernelCheck> {
    if (kernels == Kernels::Cuda && !has_cuda_kernels()) return {};
    const Target target{Device::Cuda, kernels};
    return check_kernels(kernels_for(target), target, job.compute_dtype, /*thorough=*/false);
  };
  return unfused_kernels(job.target.kernels, check, job.machine.gpu_name, console);
}

/// Where the run has been before, and so where its best checkpoint may lie.
Names earlier_folders(const SavedRun* resumed) {
  if (resumed == nullptr) return {};
  Names folders{resumed->path().parent_path()};
  for (const Json& folder : resumed->part("earlier_folders")) {
    if (!contains(folders, folder)) folders.push_back(folder);
  }
  return folders;
}

bool on_same_disk(const Path& a, const Path& b) {
  struct stat of_a{};
  struct stat of_b{};
  return stat(a.c_str(), &of_a) == 0 && stat(b.c_str(), &of_b) == 0 && of_a.st_dev == of_b.st_dev;
}

}  // namespace

void Run::prepare(RunInputs inputs) {
  inputs_ = std::move(inputs);
  if (folder_ && is_same_place(folder_->path(), inputs_.model->files().folder)) {
    unanimously([&] {
      throw InputError(cat("output_dir ", output_.folder,
                           " holds another run or model, the one to train; choose another"));
    });
  }
  team_.require_same(merged(inputs_.train.facts, inputs_.eval.facts),
                     "give every rank all the rows, and the same tokenizer");
  // With the step, these decide which rows come next.
  const int64_t bin = inputs_.job.bin_tokens;
  inputs_.train.facts.update({{"seed", inputs_.settings.seed},
                              {"shuffle", inputs_.settings.shuffle},
                              {"packing", bin > 0 ? Json(bin) : Json(false)}});
  if (const ObjectiveSettings& objective = inputs_.job.objective;
      objective.kind != ObjectiveKind::Sft) {
    constexpr std::array kNames{"sft", "dpo", "kto", "reward"};
    inputs_.train.facts = merged({{"the objective", kNames.at(index_of(objective.kind))}},
                                 merged(inputs_.train.facts, reference_facts()));
  }
  inputs_.save.seed = inputs_.settings.seed;
  inputs_.checks.unfused = unfused_for(inputs_.job, console_);
  plan_for_next_checkpoint();
}

void Run::plan_for_next_checkpoint() {
  while (!checkpoints_.empty()) {
    try {
      team_.sharing_damage([&] {
        resumed_ = std::make_unique<SavedRun>(checkpoints_.front());
        if (team_.leads()) resumed_->state().verify_documents();
      });
      break;
    } catch (const DamagedCheckpoint& damage) {
      pass_over(damage);
    }
  }
  make_job_plan();
  if (folder_ || !sampler_) identify_job();  // or else reading every weight can wait for `load`
}

void Run::pass_over(const DamagedCheckpoint& damage) {
  if (checkpoints_.size() == 1) {
    unanimously([&] {
      throw DamagedCheckpoint(
          cat(damage.what(), "; resume from another checkpoint, or a copy of this one"));
    });
  }
  console_(Severity::Note, cat(damage.what(), "; trying the checkpoint before it"));
  checkpoints_.erase(checkpoints_.begin());
}

void Run::make_job_plan() {
  JobRequest request = inputs_.job;
  if (resumed_) {
    unanimously([&] {
      resumed_->require_same("data", inputs_.train.facts,
                             "resume with the same data, tokenizer and settings for them");
      resumed_->require_same("adapter", adapter_identity_of(*inputs_.model),
                             "resume with the same LoRA settings");
    });
    request.rows_per_step = resumed_->part("rows_per_step");
    if (request.rows_per_step != inputs_.job.rows_per_step) {
      console_(Severity::Note,
               cat("a step keeps the checkpoint's ", request.rows_per_step,
                   " rows, where the batch size, accumulation and ranks would make ",
                   inputs_.job.rows_per_step));
    }
  }
  RunSettings& settings = inputs_.settings;
  settings.batch_size = request.rows_per_step;
  settings.bin_tokens = request.bin_tokens;
  settings.eval_batch_size = request.eval_rows * request.ranks() /
                             request.layout.tensor_ranks.value_or(1) /
                             request.layout.context_ranks.value_or(1);
  // All that grows with the data exists before the plan measures the runtime.
  if (inputs_.train.file) sampler_ = std::make_unique<Sampler>(*inputs_.train.file, settings);
  choose_plan(request);
  if (inputs_.reference) {
    unanimously([&] {
      reference_job_ =
          std::make_unique<Job>(add_reference(*plan_, *inputs_.model, *inputs_.reference));
    });
  }
  inputs_.on_plan(plan_.get());
  unanimously([&] { require_fit(*plan_); });
}

void Run::choose_plan(const JobRequest& request) {
  const Lengths lengths = inputs_.lengths();
  const auto plan_for = [&](const JobRequest& job, bool advising) {
    plan_.reset();
    plan_ = std::make_unique<Plan>(
        make_plan(job, *inputs_.model, lengths, {&team_}, console_, advising));
  };
  // Nodes may have other budgets and disks than rank 0, whose settings the checkpoint holds.
  const Json earlier = team_.from_leader(
      [&] { return resumed_ ? resumed_->choices(request, lengths.longest) : Json(); });
  const bool has_disk = team_.all(request.nvme_path && is_writable_folder(*request.nvme_path));
  if (!earlier.empty() && (has_disk || !LayoutSettings::of(earlier).offloads_to_disk())) {
    JobRequest as_before = request;
    as_before.layout = LayoutSettings::of(merged(request.layout.to_json(), earlier));
    plan_for(as_before, /*advising=*/false);
    if (plan_->fits()) return;
    console_(Severity::Note,
             "what the checkpoint's plan chose does not fit here, so it is chosen again");
  }
  plan_for(request, /*advising=*/true);
}

void Run::identify_job() {
  Pretrained& model = *inputs_.model;
  const int threads = inputs_.job.target.threads;
  const bool is_compared = folder_ || model.adapter() || team_.ranks > 1;
  if (is_compared && identity_.is_null()) identity_ = identity_of(model, threads, team_);
  const Facts adapter = adapter_identity_of(model);
  team_.require_same(merged(identity_, adapter), "give every rank the same model");
  if (!resumed_) unanimously([&] { require_its_base(model, identity_, threads); });
  if (!sampler_) return;

  model.weights();
  saver_ = std::make_unique<Saver>(model, inputs_.save);
  if (saver_->saves_adapter()) {
    saver_->add_base(identity_);
    if (std::optional<Pretrained> original =
            team_.leads() ? model.changed_original() : std::nullopt)
      saver_->add_base(identity_of(*original, threads));
  }
  const std::optional<DType> base_dtype = saver_->format().base_dtype;
  const ExpertFiles& experts = saver_->format().experts;
  job_ = merged(
      {{"model", model.origin() ? without_config(identity_) : identity_},
       {"adapter", adapter},
       {"data", inputs_.train.facts},
       {"eval_data", inputs_.eval.facts},
       {"rows_per_step", plan_->request.rows_per_step},
       {"base_dtype", base_dtype ? Json(torch_name(*base_dtype)) : Json()},
       {"expert_files", {{"renamed", experts.renamed}, {"projections", experts.projections}}},
       {"settings", inputs_.settings_record(decided_settings())},
       {"earlier_folders", earlier_folders(resumed_.get())}},
      inputs_.reading);
  if (inputs_.job.objective.has_reference()) job_["first_adapter"] = adapter_checksum(model);
  if (resumed_) unanimously([&] { require_continuation(); });
  if (folder_ && team_.leads()) require_disk_space();
}

Json Run::decided_settings() const {
  const Pretrained& model = *inputs_.model;
  const ModelFormat& format = saver_->format();
  Json settings = merged(plan_->request.site_settings(), plan_->layout());
  settings["nvme_path"] = or_null(plan_->request.nvme_path);
  const Mesh& mesh = plan_->choice().distribution.mesh;
  const LayoutSettings& given = inputs_.job.layout;
  if (mesh.tensor_ranks != given.tensor_ranks.value_or(1) ||
      mesh.context_ranks != given.context_ranks.value_or(1))
    settings["total_train_batch_size"] = plan_->request.rows_per_step;
  if (const std::optional<Adapter>& adapter = model.adapter()) settings.update(adapter->settings());
  if (model.settings().quantisation != Quantisation::None)  // perhaps as its adapter records
    settings.update(model.base_settings());
  settings["model_revision"] = or_null(model.files().commit);
  // Given, it would also hold for what an adapter saves in its base's dtype.
  settings["save_dtype"] = format.base_dtype ? Json() : Json(torch_name(format.dtype));
  return settings;
}

Remainder Run::remainder() const {
  const int64_t done = resumed_ ? resumed_->progress().step : 0;
  return remainder_of(*sampler_, inputs_.settings, done);
}

void Run::require_continuation() const {
  const Progress& progress = resumed_->progress();
  resumed_->require_same_model(*inputs_.model, field(job_, "model"));
  if (const int64_t left = remainder().steps; left < 0) {
    throw InputError(cat(resumed_->path().string(), " is of step ", progress.step,
                         ", but this run ends at ", progress.step + left,
                         "; raise max_steps or num_train_epochs"));
  }
  if (inputs_.settings.keep_best && progress.best_step != 0) {
    resumed_->require_same("eval_data", inputs_.eval.facts,
                           "the best model has to be chosen on the same rows");
  }
  resumed_->note_changes(field(job_, "settings"), console_);
}

/// For all checkpoints that are yet to come, and the final model.
void Run::require_disk_space() const {
  const int64_t trained = inputs_.model->parameters(/*only_trainable=*/true);
  const int64_t model = saver_->bytes_for(trained);
  const int64_t slots = 1 + std::ssize(plan_->job().optimizer->slots());
  const int64_t checkpoint = slots * size_of(DType::F32) * trained +
                             (saver_->saves_adapter() ? model : saver_->bytes_for(0));
  const int64_t done = resumed_ ? resumed_->progress().step : 0;
  const auto all = folder_->checkpoints();
  const int64_t present = std::distance(all.begin(), all.upper_bound(done));
  const int64_t best = inputs_.settings.keep_best ? 1 : 0;
  int64_t at_end = present + std::max(remainder().checkpoints, best);
  int64_t at_most = at_end;
  if (output_.checkpoint_limit) {
    const int64_t kept = std::max(*output_.checkpoint_limit, 1 + best);
    at_most = std::min(at_most, kept + 1);
    at_end = std::min(at_end, kept);
  }
  const int64_t more = std::max<int64_t>(at_most - present, 0);
  const bool shared =
      on_same_disk(plan_->request.nvme_path.value_or(""), nearest_existing(folder_->path()));
  const int64_t offloaded = shared ? plan_->choice().needs.disk : 0;
  require_room(folder_->path(),
               std::max((at_most - present) * checkpoint, (at_end - present) * checkpoint + model) +
                   offloaded,
               cat(more, " more checkpoints of ", size_text(checkpoint), " and a final ",
                   size_text(model), offloaded > 0 ? ", beside what is offloaded," : ""),
               more > 0 ? ", or keep fewer with save_total_limit or save_strategy no" : "");
}

void Run::load() {
  if (sampler_ && !saver_) identify_job();
  while (!loaded_) {
    try {
      load_state();
    } catch (const DamagedCheckpoint& damage) {
      if (!resumed_) throw;
      session_.reset();
      offload_files_.reset();
      team_.barrier();  // the next plan counts on their space
      pass_over(damage);
      plan_for_next_checkpoint();
    }
  }
}

void Run::start_session() {
  const Job& job = plan_->job();
  offload_files_ =
      std::make_unique<OffloadFiles>(job, team_, plan_->request.nvme_path.value_or(""));
  const RankResources resources{communicators_of(team_, job.program.mesh), offload_files_->paths()};
  team_.sharing_damage([&] {
    session_ = std::make_unique<Session>(job, inputs_.model->weights(), inputs_.settings, resources,
                                         resumed_ ? &resumed_->state() : nullptr, inputs_.checks);
  });
}

void Run::load_state() {
  if (folder_ && team_.leads()) {
    folder_->claim();
    const auto resumed = resumed_ ? std::optional(resumed_->path()) : std::nullopt;
    folder_->check_for_run(output_.resume, resumed);  // again, now that it is locked
    wrote_records_ = true;
    folder_->begin(field(job_, "settings"), record_of(*plan_, *inputs_.model));
  }
  team_.barrier();  // no rank loads before the plan is on record

  own_memory_ = std::make_unique<OwnMemory>(plan_->request);
  inputs_.job.objective.has_reference() ? start_with_reference() : start_session();

  Progress& progress = session_->progress();
  const int64_t best_step = progress.best_step;
  if (best_step != 0 && !keeps_best()) progress.best_step = 0;
  if (folder_ && team_.leads()) {
    folder_->rewind(progress.step, progress.step > 0 && !progress.evaluation_pending,
                    best_step != progress.best_step && best_step != progress.step);
  }
  if (resumed_) {
    console_(Severity::Info,
             cat("Resumed from ", resumed_->path().string(), ", after step ", progress.step));
  }
  loaded_ = true;
}

/// Whether the best checkpoint so far can still become the final model.
bool Run::keeps_best() const {
  if (!inputs_.settings.keep_best) return false;
  const Progress& progress = session_->progress();
  const auto is_there = [&] { return find_best(progress, job_, folder_->path()).has_value(); };
  if (team_.from_leader(is_there) == true) return true;
  const std::string lost = cat("checkpoint-", progress.best_step, ", the best, is gone or damaged");
  if (remainder().steps == 0) {
    unanimously([&] {
      throw InputError(lost + "; bring it back, or set load_best_model_at_end to false");
    });
  }
  console_(Severity::Note, lost + "; the best of the later ones will count");
  return false;
}

}  // namespace trimtab
