#pragma once

#include <atomic>

#include "fit/planning.h"
#include "pretrained/saver.h"
#include "run/offload_files.h"
#include "run/output_folder.h"
#include "run/saved_run.h"
#include "train/generation.h"
#include "train/loop.h"

namespace trimtab {

struct OutputSettings {
  std::string folder;
  bool resume = false;  ///< From `checkpoint`, or else from the newest good one in the folder.
  std::optional<std::string> checkpoint;
  std::optional<int64_t> checkpoint_limit;
  bool logs_first_step = false;
  bool logs_times = false;
};

struct Rows {
  std::shared_ptr<RowFile> file;  ///< None if the job has no such rows.
  Facts facts = Json::object();

  void open(const std::string& path, const Pretrained& model, const ObjectiveSettings& objective) {
    file = std::make_shared<RowFile>(path, model.vocabulary(), objective,
                                     model.model().architecture.causal_up_to());
  }
};

struct RunInputs {
  std::shared_ptr<Pretrained> model;
  JobRequest job;
  RunSettings settings;  ///< Its batch sizes and bins follow from the job's.
  SaveSettings save;
  Rows train;
  Rows eval;
  /// Frozen. Without it, an objective's reference is the model as it starts.
  std::shared_ptr<Pretrained> reference;
  /// How the front has read the rows, which it needs to know again when the run resumes.
  Json reading{{"first_reading", false}, {"template_date", nullptr}};
  Checks checks;
  /// What each evaluation also replies to. The job needs a cache for it.
  Generation samples;

  /// A pointer, so that a front in another language does not copy the program.
  std::function<void(const Plan*)> on_plan = [](const Plan*) {};
  /// Completes what the engine has decided to all settings as they are used.
  std::function<Json(const Json&)> settings_record = [](const Json& decided) { return decided; };
  /// The progress of the reference pass, which is a part of loading.
  std::function<void(int64_t rows_done, int64_t rows)> on_reference = [](int64_t, int64_t) {};

  [[nodiscard]] Lengths lengths() const {
    if (!train.file && !eval.file) return {};  // it only generates
    return train.file ? Lengths::of(*train.file, eval.file.get())
                      : Lengths::of(*eval.file, nullptr);
  }
};

/// Who hears of a run's progress, between steps and on any rank. The run waits for it.
struct Listener {
  std::function<void(const Json& settings, int64_t step, int64_t steps, int64_t steps_per_epoch)>
      on_start = [](const Json&, int64_t, int64_t, int64_t) {};
  /// `metrics` is what a line of metrics.jsonl would hold for that step alone.
  std::function<void(const StepReport&, const Json& metrics)> on_step = [](auto&&...) {};
  std::function<void(const StepReport&, const Json& metrics)> on_log = [](auto&&...) {};
  /// The share that is done of a step, or of a batch to evaluate, that takes a while.
  std::function<void(double done)> on_working = [](double) {};
  std::function<void(int64_t rows_done, int64_t rows)> on_evaluating = [](auto&&...) {};
  std::function<void(const Json& metrics)> on_evaluated = [](auto&&...) {};
  /// On rank 0, after that: makes the lines of samples.jsonl from the replies, by adding their
  /// text.
  std::function<Json(const Json& replies)> on_samples = [](const Json& replies) { return replies; };
  /// The checkpoint is whole, and has its final name.
  std::function<void(int64_t step, const std::string& checkpoint)> on_save = [](auto&&...) {};
  /// Why the run has to save a checkpoint and stop, if it has.
  std::function<std::optional<std::string>()> stop_reason = [] { return std::nullopt; };

  /// If any rank sets this, all meet after every step, and hear the other two.
  std::function<Requests()> requests;
  std::function<void()> after_epoch = [] {};
  std::function<void(int64_t step)> before_step = [](int64_t) {};
};

/// A job from its inputs to its saved model, as one rank runs it. All ranks make the same calls in
/// the same order, and all save; rank 0 keeps the output folder.
class Run {
 public:
  /// Finds the checkpoints to resume from, before the front spends time on the inputs. Without
  /// `output` the run writes nothing by itself.
  explicit Run(const std::optional<OutputSettings>& output, Team team = {},
               Console console = to_standard_error);
  Run(const Run&) = delete;
  Run& operator=(const Run&) = delete;
  ~Run() { close(); }

  /// The first of those that can be read. The front reads model and rows as its run did.
  [[nodiscard]] std::unique_ptr<SavedRun> to_resume() const;

  /// Plans the job, and refuses one that does not fit or is not the checkpoint's. Writes nothing.
  void prepare(RunInputs inputs);
  /// Claims the folder, records the plan in it, and then loads. The methods below need that.
  void load();

  /// Trains to the last step and saves the model, or else says why it has stopped. A later call
  /// goes on from there.
  std::optional<std::string> train(const Listener& listener);
  /// As a line of metrics.jsonl, without its step.
  Json evaluate(const std::function<void(int64_t rows_done, int64_t rows)>& on_batch);
  void generate(const Generation& generation, const OnToken& on_token);
  /// Unless there is one of this step. Returns the path of the new one.
  std::optional<std::string> save_checkpoint();
  /// Takes the weights and the optimizer's state of a checkpoint of this job.
  void restore(const std::string& checkpoint);
  /// Into an empty folder that all ranks reach.
  void save_model(const Path& folder);
  /// What all ranks write into the folder that they are given joins the output folder.
  void add_files(const std::function<void(const std::string&)>& write);
  Profile& start_profile(std::size_t most_spans) { return session_->start_profile(most_spans); }

  /// Leaves the output folder tidy, however the run has ended. Any thread may call it, at any time.
  void close() noexcept;

  [[nodiscard]] const Plan& plan() const { return *plan_; }
  [[nodiscard]] int64_t step() const { return session_->progress().step; }
  /// Each rank's entry of memory.json, as of the end of `train`.
  [[nodiscard]] const Json& memory() const { return memory_; }

 private:
  class Training;
  class Reference;

  [[nodiscard]] Json find_checkpoints();
  void plan_for_next_checkpoint();
  void pass_over(const DamagedCheckpoint& damage);
  void make_job_plan();
  void choose_plan(const JobRequest& request);
  void identify_job();
  [[nodiscard]] Json decided_settings() const;
  void require_continuation() const;
  void require_disk_space() const;
  void load_state();
  void start_session();
  /// What tells one reference from another, where the model's identity does not.
  [[nodiscard]] Facts reference_facts();
  /// As `start_session`, and finds or computes the reference of all rows that the run will use.
  void start_with_reference();
  void write_reference(const Path& checkpoint) const;
  [[nodiscard]] bool keeps_best() const;

  /// Rank 0 opens a folder by `publish`, and all write into it.
  void write_together(const std::function<void(const OutputFolder::Writer&)>& publish,
                      const OutputFolder::Writer& write) const;
  void write_model(const Path& folder, bool with_weights);
  [[nodiscard]] Json memory_record() const;
  [[nodiscard]] Remainder remainder() const;

  OutputSettings output_;
  Team team_;
  Console console_;
  std::unique_ptr<OutputFolder> folder_;
  std::vector<Path> checkpoints_;  ///< Those that are yet to be tried, in order.

  RunInputs inputs_;
  std::unique_ptr<SavedRun> resumed_;
  std::unique_ptr<Sampler> sampler_;
  std::unique_ptr<Plan> plan_;
  std::unique_ptr<Job> reference_job_;
  std::unique_ptr<Saver> saver_;
  Facts identity_;  ///< Of the model: found once, though one checkpoint may give way to another.
  Json job_;        ///< What a checkpoint records of it.

  std::unique_ptr<OffloadFiles> offload_files_;
  std::unique_ptr<Session> session_;
  std::unique_ptr<OwnMemory> own_memory_;
  std::mutex closing_;
  Json memory_;
  std::atomic<bool> wrote_records_ = false;
  std::atomic<bool> loaded_ = false;
};

Json evaluation_metrics(const Means& means, const ObjectiveSettings& objective);

/// Of a checkpoint's files that hold the reference; `train` or `eval` follows.
inline constexpr std::string_view kReferencePrefix = "reference.";

}  // namespace trimtab
