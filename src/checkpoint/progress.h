#pragma once

#include <cstdint>

namespace trimtab {

struct LossScalerState {
  double scale = 0;  ///< 0 before the first step in fp16.
  std::int64_t patience = 0;
  std::int64_t clean_steps = 0;
};

/// All of a run's state but its tensors. The order of the rows and the dropout masks follow from
/// the seed and the step, and the learning rate from the updates.
struct Progress {
  std::int64_t step = 0;
  std::int64_t updates = 0;  ///< The steps that fp16 did not skip.
  LossScalerState scaler;
  std::int64_t unlogged_steps = 0;
  double unlogged_loss = 0;         ///< Their sum.
  bool evaluation_pending = false;  ///< The run stopped before an evaluation that was due.
  std::int64_t best_step = 0;       ///< That of the lowest evaluation loss; 0 for none.
  double best_loss = 0;
  std::int64_t sound_step = 0;  ///< The last from whose weights a later step went well.
  double usual_loss = 0;        ///< A moving average over such steps; 0 before the first.
};

}  // namespace trimtab
