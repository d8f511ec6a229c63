#pragma once

// Writing a model or adapter without a session. A few pieces of 4 MiB are in memory at a time.

#include "checkpoint/checkpoint.h"
#include "checkpoint/model_writer.h"
#include "checkpoint/weight_source.h"

namespace trimtab {

/// The weights that the checkpoint holds: a model, or an adapter.
void export_checkpoint(const Checkpoint& checkpoint, const std::string& folder,
                       const ModelFormat& format, int threads);

/// The base model with each adapter's scale B A added to its weight, in fp32. Returns true if an
/// adapter on a tied head made it necessary to store the head by itself.
bool export_merged(const ModelSettings& settings, const WeightSource& weights,
                   const std::string& folder, const ModelFormat& format, int threads);

}  // namespace trimtab
