#pragma once

// The NVIDIA driver's own interface, found at run time, so that the build needs no CUDA headers.

#include <cstddef>

namespace trimtab::driver {

/// Throws an Error if there is no driver, or it has no such function.
void* find(const char* name);

/// Throws an Error with the driver's words, unless `status` is success.
void check(const char* name, int status);

/// A function of the driver, with its parameters as cuda.h has them but for pointers to opaque
/// types and to the device, which are all `void*` here. It needs a context that ATen has started.
template <class... Parameters>
class Function {
 public:
  explicit Function(const char* name)
      : name_(name), function_(reinterpret_cast<int (*)(Parameters...)>(find(name))) {}

  void operator()(Parameters... arguments) const { check(name_, function_(arguments...)); }

 private:
  const char* name_;
  int (*function_)(Parameters...);
};

}  // namespace trimtab::driver
