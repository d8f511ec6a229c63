#pragma once

#include <string>

#include "checkpoint/weight_source.h"
#include "compile/job.h"
#include "data/micro_batch.h"
#include "runtime/executor.h"
#include "runtime/memory_meter.h"

namespace trimtab {

struct StepResult {
  double loss = 0;
  double grad_norm = 0;  ///< Before clipping.
  int64_t tokens = 0;
};

/// A job with its memory and its weights: each method runs one phase.
class Session {
 public:
  /// Allocates the arenas and loads the weights. `job` must outlive the session.
  Session(const Job& job, const WeightSource& weights, const RunSettings& settings);

  /// Trains on the rows and makes update number `step`, from 1. If the loss or the gradient is not
  /// finite, it throws and leaves the weights as they were.
  StepResult train_step(const RowFile& file, const RowList& rows, int64_t step,
                        double learning_rate);

  /// The summed loss of the rows' supervised tokens.
  double loss_sum(const RowFile& file, const RowList& rows);

  /// Streams what trains to a new safetensors file.
  void save(const std::string& path, DType dtype);

  [[nodiscard]] const RunSettings& settings() const { return settings_; }
  [[nodiscard]] const MemoryMeter& meter() const { return meter_; }

 private:
  /// Runs a segment on the current micro-batch.
  void run(std::size_t segment);
  void run_micro_batches(std::size_t segment, const RowFile& file, const RowList& rows,
                         int64_t step);
  [[nodiscard]] const Parameter& parameter_of(const Call& call) const;

  const Job& job_;
  RunSettings settings_;
  MemoryMeter meter_;
  Executor executor_;
  MicroBatch batch_;
  StepScalars scalars_;
  std::array<double, 2> results_{};
};

}  // namespace trimtab
