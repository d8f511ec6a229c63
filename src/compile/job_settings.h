#pragma once

#include "model/objective_settings.h"
#include "model/settings.h"

namespace trimtab {

/// All that decides a job's program, and with it the memory.
struct JobSettings {
  ModelSettings model;
  Target target;
  Distribution distribution;
  AdamSettings adam;
  DType compute_dtype = DType::F32;
  DType source_dtype = DType::F32;  ///< Of the weight matrices in the model's files.
  std::int64_t longest_row = 1;
  std::int64_t step_tokens = 1;                    ///< The most of a step, per tensor group.
  std::optional<std::int64_t> micro_batch_tokens;  ///< Chosen to fit when left out.
  std::optional<std::int64_t> recomputed_layers;   ///< As few as fit when left out.
  bool simulates_gpu = false;                      ///< As in Program.
  ObjectiveSettings objective = {};
  std::optional<std::int64_t> longest_of_pair = {};  ///< The longest sequence, if rows are pairs.
  CacheSize cache = {};

  [[nodiscard]] std::int64_t longest_sequence() const {
    return longest_of_pair.value_or(longest_row);
  }
};

}  // namespace trimtab
