#pragma once

#include "core/folder.h"

namespace trimtab {

/// The bytes that this process could still take, within its container's limits. File cache counts
/// as free. `root` is the folder that holds proc and sys.
std::int64_t free_memory(const Path& root = "/");

/// The processor's model name.
std::string processor_name();

}  // namespace trimtab
