#pragma once

// What CUDA, NCCL and Gloo throw, in words for a user.

#include <string>
#include <string_view>

namespace trimtab {

/// A library's message on one line, without its frames. NCCL names the cause last, so all of its
/// message stays; of any other, whose rest is advice, the first sentence.
std::string cause_of(std::string_view message);

/// Throws OutOfMemory, with the remedy, if the message says that a GPU's memory ran out.
void refuse_full_gpu(std::string_view message);

}  // namespace trimtab
