#pragma once

// The layouts that a job's settings leave open to auto-fit.

#include "fit/request.h"
#include "fit/search.h"
#include "pretrained/pretrained.h"

namespace trimtab {

/// Throws an InputError, with the sizes that would do, unless the model divides among such a group.
void require_divisible(const Architecture& architecture, int tensor_ranks, int ranks_per_node);
/// The same for the expert size of a mesh whose tensor size is sound.
void require_expert_size(const Architecture& architecture, const Mesh& mesh);

Problem problem_of(const JobRequest& request, const Pretrained& model, const Lengths& lengths,
                   const Budget& budget, const Hardware& hardware);

/// The settings that would leave auto-fit no other choice.
LayoutSettings settings_of(const Candidate& candidate, int64_t layers);

}  // namespace trimtab
