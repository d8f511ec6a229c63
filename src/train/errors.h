#pragma once

#include <functional>

namespace trimtab {

/// Lets the exceptions of torch and of the file system out of `body` as the engine's.
void as_engines_errors(const std::function<void()>& body);

}  // namespace trimtab
