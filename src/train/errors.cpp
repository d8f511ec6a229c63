#include "train/errors.h"

#include <c10/util/Exception.h>

#include <filesystem>

#include "runtime/library_errors.h"
#include "trimtab/error.h"

namespace trimtab {

void as_engines_errors(const std::function<void()>& body) {
  try {
    body();
  } catch (const c10::Error& error) {
    // CUDA's own errors can come from any call that touches the GPU.
    refuse_full_gpu(error.what_without_backtrace());
    const std::string cause = cause_of(error.what_without_backtrace());
    throw Error(cause.starts_with("CUDA error") ? cause : error.what_without_backtrace());
  } catch (const std::filesystem::filesystem_error& error) {
    throw Error(error.path1().string() + ": " + error.code().message());
  }
}

}  // namespace trimtab
