#include "runtime/library_errors.h"

#include <algorithm>

#include "core/text.h"
#include "trimtab/error.h"

namespace trimtab {
namespace {

bool has_any(std::string_view text, std::initializer_list<std::string_view> words) {
  return std::ranges::any_of(
      words, [&](std::string_view word) { return text.find(word) != std::string_view::npos; });
}

}  // namespace

std::string cause_of(std::string_view message) {
  message = message.substr(0, message.find("\nException raised from"));
  if (const auto end = message.find("] "); message.starts_with('[') && end < message.size())
    message.remove_prefix(end + 2);
  if (!has_any(message, {"NCCL"}))
    return std::string(message.substr(0, std::min(message.find('\n'), message.find(". "))));

  if (const auto end = message.find(", ");
      message.starts_with("NCCL error in: ") && end < message.size())
    message.remove_prefix(end + 2);  // the place in torch's source
  std::string line(message.substr(0, message.find_last_not_of(" \n") + 1));
  std::ranges::replace(line, '\n', ' ');
  return line;
}

void refuse_full_gpu(std::string_view message) {
  const std::string cause = cause_of(message);
  if ((has_any(cause, {"CUDA", "Cuda"}) && has_any(cause, {"out of memory"})) ||
      has_any(cause,
              {"CUBLAS_STATUS_ALLOC_FAILED", "Failed to CUDA calloc", "Failed to CUDA malloc"})) {
    throw OutOfMemory(cat("the GPU ran out of memory (", cause,
                          "); stop what else runs on it, or set device_memory below the planned "
                          "peak, so that the plan leaves more free"));
  }
}

}  // namespace trimtab
