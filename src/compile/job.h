#pragma once

#include <memory>

#include "compile/job_settings.h"
#include "compile/optimizer.h"
#include "compile/tiles.h"
#include "memory/plan.h"
#include "model/model.h"
#include "model/objective.h"

namespace trimtab {

/// The settings that change memory and speed, but not results.
struct Choices {
  int64_t micro_batch_tokens = 0;
  int64_t recomputed_layers = 0;
};

/// The index of each segment in the program.
struct SegmentIds {
  std::size_t load = 0;
  std::size_t begin = 0;        ///< Clears the gradients and the loss.
  std::size_t micro_batch = 0;  ///< Forward and backward; repeated.
  /// Every rank runs it once a step. Where gradients are reduced once, it starts on that.
  std::size_t last_micro_batch = 0;
  std::size_t reduce = 0;  ///< Fetches the loss and the gradient's norm.
  std::size_t update = 0;  ///< Skipped unless both are finite.
  std::size_t eval_begin = 0;
  std::size_t eval_micro_batch = 0;
  std::size_t eval_reduce = 0;
  std::size_t generate_begin = 0;  ///< Clears the cache.
  std::size_t generate = 0;  ///< Takes tokens into it, and fetches the logits of what follows.
  TileSegments tiles;
  TileSegments eval_tiles;
  std::size_t save = 0;
  std::size_t save_optimizer = 0;  ///< Follows `save` for a checkpoint.
};

/// A verified program with its checked memory plan.
struct Job {
  JobSettings settings;
  Choices choices;
  Model model;
  std::shared_ptr<const Objective> objective;
  std::shared_ptr<const Optimizer> optimizer;
  Program program;
  SegmentIds segments;
  MemoryPlan plan;

  /// Whether some rows exceed a micro-batch, and so go in tiles.
  [[nodiscard]] bool has_long_rows() const {
    return choices.micro_batch_tokens < settings.longest_row;
  }
  /// Those that generation takes in at once.
  [[nodiscard]] int64_t generated_tokens() const;
};

/// Compiles, verifies and plans. It needs no weights, no data and no device.
Job compile_job(const JobSettings& settings, const Choices& choices);

/// For a search among many: the same program, neither verified nor planned.
Job draft_job(const JobSettings& settings, const Choices& choices);

/// Quicker still: a program with the buffers of weights, gradients and optimizer, and no ops. With
/// `tiles` it has one more, no larger than what a long row keeps for its backward.
Job draft_state(const JobSettings& settings, bool tiles = false);

}  // namespace trimtab
