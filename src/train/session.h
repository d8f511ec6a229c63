#pragma once

#include <optional>
#include <string>

#include "checkpoint/weight_source.h"
#include "compile/job.h"
#include "data/dealer.h"
#include "data/micro_batch.h"
#include "runtime/executor.h"
#include "runtime/memory_meter.h"
#include "train/loss_scaler.h"

namespace trimtab {

/// Where a step's seconds went on this rank.
struct StepTimes {
  double forward_backward = 0;
  double reduce = 0;
  double update = 0;
  double waiting = 0;  ///< For other ranks and for copies; a part of the three above.
};

/// Of all ranks together, but for the times.
struct StepResult {
  double loss = 0;
  std::optional<double> grad_norm;   ///< Before clipping. None if fp16 overflowed: no update then.
  std::optional<double> loss_scale;  ///< With fp16.
  int64_t tokens = 0;
  StepTimes seconds;
};

/// A rank's share of a job, with its memory and its weights: each method runs one phase. All ranks
/// make the same calls with the same arguments.
class Session {
 public:
  /// Allocates the arenas and loads the weights. `job` and the communicator must outlive it.
  Session(const Job& job, const WeightSource& weights, const RunSettings& settings,
          const Seat& seat = {});

  /// Runs step number `step`, from 1, on the rows. If the loss or the gradient is not finite, and
  /// not for fp16's loss scale, it throws and leaves the weights as they were.
  StepResult train_step(const RowFile& file, const RowList& rows, int64_t step,
                        double learning_rate);

  /// The summed loss of the rows' supervised tokens.
  double loss_sum(const RowFile& file, const RowList& rows);

  /// Streams what trains to a new safetensors file, which every rank has to be able to reach.
  void save(const std::string& path, DType dtype);

  /// The steps so far that were not skipped.
  [[nodiscard]] int64_t updates() const { return updates_; }
  [[nodiscard]] const RunSettings& settings() const { return settings_; }
  [[nodiscard]] const MemoryMeter& meter() const { return meter_; }

 private:
  /// Runs a segment on the current micro-batch, and returns the seconds that it took.
  double run(std::size_t segment);
  /// The rank's last micro-batch, which is empty if it has none, runs `last_segment`.
  double run_micro_batches(std::size_t segment, std::size_t last_segment, const RowFile& file,
                           const RowList& rows, int64_t step);
  void barrier() const;

  const Job& job_;
  RunSettings settings_;
  Seat seat_;
  MemoryMeter meter_;
  Executor executor_;
  Dealer dealer_;
  MicroBatch batch_;
  std::optional<LossScaler> scaler_;
  int64_t updates_ = 0;
  StepScalars scalars_;
  std::array<double, 2> results_{};
};

}  // namespace trimtab
