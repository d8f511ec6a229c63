#pragma once

// Saves a result without a session, into a folder that holds no other.

#include "pretrained/saver.h"

namespace trimtab {

/// A checkpoint as a Transformers or PEFT folder. It needs nothing but the checkpoint. Of
/// `settings` only the dtype and the shards' size count. `base` replaces keys of an adapter's
/// config.
void export_saved_run(const Path& checkpoint, const Path& folder, const SaveSettings& settings,
                      const Json& base);

/// The model with its adapter folded in.
void export_merge(Pretrained& model, const Path& folder, const SaveSettings& settings, int threads,
                  const Console& console);

/// What a run has saved at its end, without its records and checkpoints.
void copy_result(const Path& from, const Path& folder);

}  // namespace trimtab
