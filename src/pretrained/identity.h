#pragma once

// The facts that tell one model or adapter from another. Checkpoints store them, so a name or a
// value that changes here needs a migration of the format.

#include "pretrained/pretrained.h"
#include "train/team.h"

namespace trimtab {

/// It reads every weight. The ranks of a node that have the same files divide them.
Facts identity_of(Pretrained& model, int threads, const Team& team = {});
/// By which the checkpoints of the first release know their model.
Facts sampled_identity_of(Pretrained& model);
/// What is at its default is left out, as it is in checkpoints from before it could be set.
Facts adapter_identity_of(const Pretrained& model);
/// Of the weights of the adapter that it starts from; null for none.
Json adapter_checksum(const Pretrained& model);

/// For a model that a script has loaded: Transformers respells its config.
Facts without_config(const Facts& facts);
bool has_config(const Facts& facts);

/// Whether an adapter of `base` belongs on the model. Of the configs, only the keys count that both
/// have and that change numbers.
std::optional<Difference> difference_from_base(const Facts& model, const Facts& base);

}  // namespace trimtab
