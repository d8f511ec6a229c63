#pragma once

// Writing a model or adapter without a session. A few pieces of 4 MiB are in memory at a time.

#include "checkpoint/checkpoint.h"
#include "checkpoint/model_writer.h"
#include "checkpoint/weight_source.h"

namespace trimtab {

/// The weights that the checkpoint holds: a model, or an adapter.
void export_checkpoint(const Checkpoint& checkpoint, const std::string& folder,
                       const ModelFormat& format);

/// The base model with all that the adapter trains, and with each scale B A added to its weight in
/// fp32. A weight that the settings quantise counts as dequantised, which is how it was trained on.
/// Returns whether the head is stored by itself: a tied one is, if only it was adapted.
bool export_merged(const ModelSettings& settings, const WeightSource& weights, DType source_dtype,
                   const std::string& folder, const ModelFormat& format, int threads);

}  // namespace trimtab
