#include "kernels/driver.h"

#include <dlfcn.h>

#include "core/text.h"
#include "trimtab/error.h"

namespace trimtab::driver {

void* find(const char* name) {
  static void* const library = dlopen("libcuda.so.1", RTLD_LAZY);
  void* function = library == nullptr ? nullptr : dlsym(library, name);
  if (function == nullptr) throw Error(cat("found no NVIDIA driver with ", name));
  return function;
}

void check(const char* name, int status) {
  if (status == 0) return;
  const char* words = nullptr;
  reinterpret_cast<int (*)(int, const char**)>(find("cuGetErrorString"))(status, &words);
  throw Error(
      cat(name, " failed with CUDA error ", status, ": ", words == nullptr ? "unknown" : words));
}

}  // namespace trimtab::driver
