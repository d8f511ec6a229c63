#pragma once

#include <optional>
#include <string>

#include "checkpoint/model_writer.h"
#include "checkpoint/parts.h"
#include "checkpoint/weight_source.h"
#include "compile/job.h"
#include "core/stopwatch.h"
#include "data/balancer.h"
#include "data/micro_batch.h"
#include "runtime/executor.h"
#include "runtime/memory_meter.h"
#include "train/loss_scaler.h"
#include "train/row_losses.h"

namespace trimtab {

/// Where a step's seconds went on this rank.
struct StepTimes {
  double forward_backward = 0;
  double reduce = 0;
  double update = 0;
  double waiting = 0;  ///< For other ranks and for copies; a part of the three above.
};

/// The tokens that the busiest and the idlest expert of any layer had, over those of an even load.
struct ExpertLoad {
  double busiest = 1;
  double idlest = 1;
};

/// Of all ranks together, but for the times.
struct StepResult {
  double loss = 0;
  std::optional<double> grad_norm;   ///< Before clipping. None if fp16 overflowed: no update then.
  std::optional<double> loss_scale;  ///< With fp16.
  int64_t tokens = 0;
  StepTimes seconds;
  std::optional<double> aux_loss;  ///< The balancing loss, which `loss` has times its coefficient.
  std::optional<ExpertLoad> expert_load;
  Means metrics;  ///< What the objective logs besides its loss.
};

/// What guards against the engine's own faults.
struct Checks {
  std::vector<std::string> unfused;  ///< Ops whose fused kernel gives way to the aten set's.
  bool poison = false;  ///< Fill every dead buffer with NaNs, to expose a wrong lifetime.
  /// The seed of an adversarial order, in which a CPU runs the streams of a GPU's program.
  std::optional<std::uint64_t> stream_order;
};

/// Hears how much of a step, or of a batch to evaluate, is done after so many seconds. If it
/// answers true on any rank, and the ranks meet then, they all throw Interrupted. No weight has
/// changed.
using Watch = std::function<bool(double done, double seconds)>;
struct Interrupted : std::exception {};

/// A rank's share of a job, with its memory and its weights: each method runs one phase. All ranks
/// make the same calls with the same arguments.
class Session {
 public:
  /// Allocates the arenas and loads the weights, or goes on from where `resumed` was saved. `job`
  /// and the communicator must outlive it.
  Session(const Job& job, const WeightSource& weights, const RunSettings& settings,
          const RankResources& resources = {}, const Checkpoint* resumed = nullptr,
          const Checks& checks = {});

  /// Loads again: what trains from the checkpoint, if one is given. If any rank finds it damaged,
  /// all throw DamagedCheckpoint, and the state is of no use until a load has succeeded.
  void load(const WeightSource& weights, const Checkpoint* checkpoint);

  /// Runs step number `step`, from 1, on the rows. If the loss or the gradient is not finite, and
  /// not for fp16's loss scale, it throws and leaves the weights as they were.
  StepResult train_step(const RowFile& file, const RowList& rows, int64_t step,
                        double learning_rate);

  /// The loss and the objective's metrics, in a form that can be added to those of other rows.
  Means evaluate(const RowFile& file, const RowList& rows);

  /// Takes the weights as they are now for the reference of these rows.
  void compute_reference(RowFile& file, const RowList& rows);

  /// Empties the cache.
  void begin_generation() { run(job_.segments.generate_begin); }
  /// Takes the tokens into the cache. Each sequence whose last is among them then gets a next token
  /// from `choose`, in their order and the same on all ranks. It is told each word's logit.
  using Chooser = c10::function_ref<std::int32_t(std::size_t sequence, std::span<float> logits)>;
  std::vector<std::int32_t> extend(const std::vector<Continuation>& parts, Chooser choose);
  void end_generation() { meter_.record(Phase::Generate); }

  /// Each rank streams its own part of what trains into a folder that all of them can reach, as
  /// the files that Transformers or PEFT loads.
  void save_model(const std::string& folder, const ModelFormat& format);
  /// The same, with the optimizer and the progress, as a checkpoint that lists what else is in the
  /// folder. It is whole and on disk when rank 0 returns. `run` is as in `write_manifest`.
  void save_checkpoint(const std::string& folder, const std::string& run);

  void set_watch(Watch watch) { watch_ = std::move(watch); }
  /// Times the ops of all training steps from now on. Call it once.
  Profile& start_profile(std::size_t most_spans);

  [[nodiscard]] bool on_any_rank(bool holds) const;
  [[nodiscard]] const Job& job() const { return job_; }
  [[nodiscard]] int64_t vocabulary() const { return job_.model.architecture.vocabulary; }
  [[nodiscard]] Progress& progress() { return progress_; }
  [[nodiscard]] const RunSettings& settings() const { return settings_; }
  [[nodiscard]] const MemoryMeter& meter() const { return meter_; }

 private:
  class LongRows;

  /// Runs a segment on the current micro-batch, and returns the seconds that it took.
  double run(std::size_t segment);
  double run(std::size_t segment, const Sizes& sizes);
  void serve(const Call& call);
  /// Rows that exceed a micro-batch, in train/long_rows.cpp. They are that share of the work.
  void run_long_rows(const TileSegments& segments, const RowFile& file, RowList rows, RandomKey key,
                     double share);
  void report(double done, bool ranks_meet);
  /// The rank's last micro-batch, which is empty if it has none, runs `last_segment`.
  double run_rows(const TileSegments& tiles, std::size_t segment, std::size_t last_segment,
                  const RowFile& file, const RowList& rows, int64_t step);
  /// For a preference objective, starts `losses_` anew. If that needs a forward pass of its own
  /// before any backward, it runs that, and returns its seconds.
  double begin_rows(const RowFile& file, const RowList& rows, int64_t batch_rows);
  /// What has come of the rows since, on all ranks. The sums have to be fetched.
  Means end_rows(const RowFile& file, const RowList& rows, bool by_rows);
  double forward(const RowFile& file, const RowList& rows);
  void share_losses();
  void load_part(const Call& call, const WeightSource& weights, const Checkpoint* checkpoint) const;
  /// Runs a segment of the save phase, and hands `sink` the fp32 values of each piece that it
  /// stores.
  using Sink = c10::function_ref<void(const Slab&, const Matrix&)>;
  void store(std::size_t segment, int64_t piece_size, const Sink& sink);
  void barrier() const;

  const Job& job_;
  RunSettings settings_;
  RankResources resources_;
  MemoryMeter meter_;
  std::unique_ptr<Profile> profile_;  ///< Before the executor, whose streams write to it.
  Executor executor_;
  LoadBalancer balancer_;
  MicroBatch batch_;
  Progress progress_;
  std::optional<LossScaler> scaler_;
  StepScalars scalars_;
  const RowList* packed_ = nullptr;  ///< The rows of the micro-batch that runs; none for a tile.
  /// For a tile: its part of its row's values, hits and weights.
  std::array<float*, 3> of_tile_{};
  Watch watch_;
  Stopwatch watched_;
  c10::function_ref<void(const Matrix&)> on_logits_ = nullptr;
  std::unique_ptr<RowLosses> losses_;
  std::array<double, kSums> sums_{};
  std::optional<ExpertLoad> expert_load_;
};

}  // namespace trimtab
