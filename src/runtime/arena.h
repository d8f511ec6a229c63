#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "core/file.h"

namespace trimtab {

/// Host memory for an arena. Every page is touched at once, so a shortage shows before training
/// starts. With `shared`, the memory is that file's, and other processes may map it too.
std::shared_ptr<void> map_memory(std::int64_t bytes, const File* shared = nullptr);

}  // namespace trimtab
