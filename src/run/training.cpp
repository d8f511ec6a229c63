// A run from its first step to its saved model: what it does when the loop calls.

#include <iomanip>

#include "core/text.h"
#include "run/run.h"
#include "train/divergence.h"
#include "train/errors.h"

namespace trimtab {
namespace {

Json metrics_of(const StepReport& report) {
  Json metrics{{"step", report.step},
               {"epoch", report.epoch},
               {"loss", report.loss},
               {"grad_norm", or_null(report.grad_norm)},
               {"learning_rate", report.learning_rate},
               {"tokens", report.tokens},
               {"tokens_per_second", report.tokens_per_second}};
  for (const auto& [name, mean] : report.metrics) metrics[name] = mean.value();
  if (report.aux_loss) metrics["aux_loss"] = *report.aux_loss;
  if (const std::optional<ExpertLoad>& load = report.expert_load)
    metrics.update({{"expert_load_busiest", load->busiest}, {"expert_load_idlest", load->idlest}});
  return metrics;
}

}  // namespace

class Run::Training {
 public:
  Training(Run& run, const Listener& listener)
      : run_(run),
        listener_(listener),
        team_(run.team_),
        folder_(run.folder_.get()),
        progress_(run.session_->progress()),
        first_step_(progress_.step) {}

  std::optional<std::string> run() {
    prune();  // the run may have been killed before it could
    listener_.on_start(field(run_.job_, "settings"), first_step_,
                       remainder_of(*run_.sampler_, run_.inputs_.settings, 0).steps,
                       run_.sampler_->steps_per_epoch());
    const bool finished = loop();
    if (finished && folder_ != nullptr) save_final_model();
    const Json memory = team_.gather(run_.memory_record());
    {
      const std::scoped_lock guard(run_.closing_);
      run_.memory_ = memory;
    }
    return finished ? std::nullopt : std::optional(why_stopped());
  }

 private:
  bool loop() {
    Events events{.on_step = [&](const StepReport& report) { stepped(report); },
                  .on_log = [&](const StepReport& report) { log(report); },
                  .on_evaluating = listener_.on_evaluating,
                  .on_evaluated = std::bind_front(&Training::evaluated, this),
                  .on_save = [&](int64_t step) { save(step); },
                  .should_stop = [&] { return stop_reason().has_value(); },
                  .on_working = listener_.on_working,
                  .after_epoch = listener_.after_epoch,
                  .before_step = listener_.before_step};
    if (team_.any(listener_.requests != nullptr)) events.requests = [&] { return requests(); };
    try {
      const bool finished = trimtab::train(*run_.session_, *run_.sampler_, eval_rows(), events);
      if (finished && run_.output_.checkpoint_limit) prune_at_end();
      return finished;
    } catch (const Diverged& error) {
      // The newest checkpoint may be of no use, whatever the rate.
      const std::optional<std::string> sound = sound_checkpoint();
      throw Error(sound ? cat(error.what(), ", with --resume_from_checkpoint ", *sound,
                              ", the last from which a step went well")
                        : cat(error.what(), ", in a new run"));
    }
  }

  /// Without a folder, the loop's evaluations would be recorded nowhere.
  [[nodiscard]] const RowFile* eval_rows() const {
    return folder_ == nullptr ? nullptr : run_.inputs_.eval.file.get();
  }

  [[nodiscard]] std::optional<std::string> stop_reason() const {
    return own_reason_ ? own_reason_ : listener_.stop_reason();
  }

  /// For rank 0. A folder that fails it asks for a stop, instead of losing the run.
  void keep_folder(const std::function<void()>& body) {
    if (folder_ == nullptr || !team_.leads()) return;
    try {
      as_engines_errors(body);
    } catch (const Error& error) {
      own_reason_ = stop_reason().value_or(error.what());
    }
  }

  Requests requests() {
    const Requests own = listener_.requests ? listener_.requests() : Requests{};
    const std::vector<Json> answers =
        team_.gather(Json::array({own.evaluate, own.save, own.finish, stop_reason().has_value()}));
    const auto any = [&](std::size_t which) {
      return std::ranges::any_of(answers, [&](const Json& all) { return all[which] == true; });
    };
    Requests wanted{any(0), any(1), any(2), any(3)};
    if (wanted.evaluate && !wanted.stop && eval_rows() == nullptr) {
      own_reason_ = "a callback set should_evaluate, which needs an eval_strategy";
      wanted.stop = true;
    }
    return wanted;
  }

  void stepped(const StepReport& report) {
    listener_.on_step(report, metrics_of(report));
    if (report.step == 1 && run_.output_.logs_first_step) log(report);
    if (awaits_sound_step_ > 0 && progress_.sound_step >= awaits_sound_step_) prune();
  }

  void log(const StepReport& report) {
    if (std::exchange(logged_step_, report.step) == report.step) return;
    Json metrics = metrics_of(report);
    if (report.loss_scale) metrics["loss_scale"] = *report.loss_scale;
    if (run_.output_.logs_times) {
      metrics["seconds"] = {{"forward_backward", report.seconds.forward_backward},
                            {"reduce", report.seconds.reduce},
                            {"update", report.seconds.update},
                            {"waiting", report.seconds.waiting}};
    }
    keep_folder([&] { folder_->log(metrics); });
    listener_.on_log(report, metrics);
  }

  void evaluated(int64_t step, const Means& means, bool scheduled) {
    const Json metrics =
        merged({{"step", step}}, evaluation_metrics(means, run_.inputs_.job.objective));
    keep_folder([&] { folder_->log(metrics); });
    listener_.on_evaluated(metrics);
    if (!run_.inputs_.samples.prompts.empty()) sample(step);
    if (!scheduled && run_.inputs_.settings.keep_best) {
      run_.console_(Severity::Note,
                    "only the evaluations of eval_strategy count for load_best_model_at_end");
    }
  }

  void sample(int64_t step) {
    Json replies = Json::array();
    for (std::size_t row = 0; row < run_.inputs_.samples.prompts.size(); ++row)
      replies.push_back({{"step", step}, {"row", row}, {"output_ids", Json::array()}});
    run_.generate(run_.inputs_.samples, [&](int64_t row, std::int32_t token, Stop stop) {
      Json& reply = replies[index_of(row)];
      reply["output_ids"].push_back(token);
      reply["stop"] = stop == Stop::Eos ? "eos" : "length";
    });
    keep_folder([&] {
      for (const Json& line : listener_.on_samples(replies)) folder_->log(line, kSamples);
    });
  }

  void save(int64_t step) {
    if (folder_ == nullptr) return;
    if (const std::optional<std::string> path = run_.save_checkpoint()) {
      prune();
      listener_.on_save(step, *path);
    }
  }

  void prune() {
    keep_folder([&] {
      folder_->prune(run_.output_.checkpoint_limit, progress_.best_step, progress_.sound_step);
      const auto left = folder_->checkpoints();
      const int64_t newest = left.empty() ? 0 : left.rbegin()->first;
      awaits_sound_step_ = newest > progress_.sound_step ? newest : 0;
    });
  }

  void prune_at_end() {
    judge_last_update(*run_.session_, *run_.sampler_);
    prune();
    if (const auto sound = awaits_sound_step_ > 0 ? sound_checkpoint() : std::nullopt)
      run_.console_(Severity::Note, *sound + " is kept too, as the loss has been far higher since");
  }

  [[nodiscard]] std::optional<std::string> sound_checkpoint() const {
    if (folder_ == nullptr) return {};
    if (const int64_t step = folder_->sound_checkpoint(progress_.sound_step); step > 0)
      return folder_->path() / cat("checkpoint-", step);
    if (!run_.resumed_) return {};
    // The later ones of the folder that it came from are of another run.
    const OutputFolder earlier(run_.resumed_->path().parent_path());
    const int64_t step = earlier.sound_checkpoint(std::min(progress_.sound_step, first_step_));
    if (step == 0) return {};
    return earlier.path() / cat("checkpoint-", step);
  }

  void save_final_model() {
    const int64_t best = progress_.best_step;
    if (best != 0 && best != progress_.step) {
      const Json path = team_.from_leader(
          [&] { return or_null(find_best(progress_, run_.job_, folder_->path())); });
      if (path.is_null()) throw Error(cat("checkpoint-", best, ", the best, is gone or damaged"));
      try {
        run_.restore(path);
      } catch (const DamagedCheckpoint& damage) {
        unanimously([&] {
          throw DamagedCheckpoint(
              cat(damage.what(), "; that is the best checkpoint, so export another"));
        });
      }
    }
    run_.write_together([&](const auto& write) { folder_->add_model(write); },
                        [&](const Path& folder) { run_.save_model(folder); });
    if (best != 0) {
      run_.console_(Severity::Info, cat("The best is step ", best, ", with eval_loss ", std::fixed,
                                        std::setprecision(4), progress_.best_loss));
    }
  }

  [[nodiscard]] std::string why_stopped() const {
    const std::vector<Json> reasons = team_.gather(or_null(stop_reason()));
    std::string reason = *std::ranges::find_if(reasons, &Json::is_string);
    if (folder_ == nullptr) return reason;
    if (progress_.step == 0) return reason + ", before the first step";
    return cat(reason, "; step ", progress_.step, " is saved in ", folder_->path().string(),
               "/checkpoint-", progress_.step,
               ", and --resume_from_checkpoint true goes on from there");
  }

  Run& run_;
  const Listener& listener_;
  const Team& team_;
  const OutputFolder* folder_;
  const Progress& progress_;
  int64_t first_step_;
  int64_t logged_step_ = 0;
  int64_t awaits_sound_step_ = 0;  ///< That of the newest checkpoint, while it may have diverged.
  std::optional<std::string> own_reason_;
};

std::optional<std::string> Run::train(const Listener& listener) {
  return Training(*this, listener).run();
}

}  // namespace trimtab
