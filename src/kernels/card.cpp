#include "kernels/card.h"

#include <ATen/Context.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <dlfcn.h>

#include "core/text.h"
#include "ops/workspace.h"
#include "trimtab/error.h"

namespace trimtab {
namespace {

const c10::impl::DeviceGuardImplInterface& cards() {
  return *c10::impl::getDeviceGuardImpl(at::kCUDA);
}

/// Calls a function of the driver, which ATen has loaded and started.
template <class... Arguments>
void call_driver(const char* name, Arguments... arguments) {
  static void* const driver = dlopen("libcuda.so.1", RTLD_LAZY);
  void* function = driver == nullptr ? nullptr : dlsym(driver, name);
  if (function == nullptr) throw Error(cat("found no NVIDIA driver with ", name));
  const int status = reinterpret_cast<int (*)(Arguments...)>(function)(arguments...);
  if (status != 0) throw Error(cat(name, " failed with CUDA error ", status));
}

}  // namespace

bool has_card() { return at::hasCUDA(); }

void prepare_card() {
  if (!has_card()) throw InputError("torch finds no usable NVIDIA GPU; set device to cpu");
  at::globalContext().lazyInitDevice(at::kCUDA);
  at::globalContext().setAllowBF16ReductionCuBLAS(false);
  at::globalContext().setAllowFP16ReductionCuBLAS(false);
}

int current_card() { return static_cast<unsigned char>(cards().getDevice().index()); }

int compute_capability() {
  constexpr int kMajor = 75;  // CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR
  constexpr int kMinor = 76;
  int device = 0;
  int major = 0;
  int minor = 0;
  call_driver("cuDeviceGet", &device, current_card());
  call_driver("cuDeviceGetAttribute", &major, kMajor, device);
  call_driver("cuDeviceGetAttribute", &minor, kMinor, device);
  return 10 * major + minor;
}

void* current_cuda_stream() { return cards().getStream(cards().getDevice()).native_handle(); }

void reserve_library_memory(std::int64_t library_bytes) {
  const at::TensorOptions card = at::device(cards().getDevice());
  const at::Tensor small = at::zeros({8, 8}, card.dtype(at::kFloat));
  small.mm(small);
  at::empty({std::max<int64_t>(0, library_bytes - kGpuLibraryReserve)}, card.dtype(at::kByte));
}

}  // namespace trimtab
