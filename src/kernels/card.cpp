#include "kernels/card.h"

#include <ATen/Context.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <cstdlib>

#include "kernels/driver.h"
#include "ops/workspace.h"
#include "trimtab/error.h"

namespace trimtab {
namespace {

const c10::impl::DeviceGuardImplInterface& cards() {
  return *c10::impl::getDeviceGuardImpl(at::kCUDA);
}

}  // namespace

bool has_card() { return at::hasCUDA(); }

void prepare_card() {
  // NVIDIA's containers turn TF32 on in torch, and this variable can do so in cuBLAS itself.
  // NOLINTNEXTLINE(concurrency-mt-unsafe): replacing a value moves no other
  if (std::getenv("NVIDIA_TF32_OVERRIDE") != nullptr) setenv("NVIDIA_TF32_OVERRIDE", "0", 1);
  at::globalContext().setAllowTF32CuBLAS(false);
  at::globalContext().setAllowBF16ReductionCuBLAS(false);
  at::globalContext().setAllowFP16ReductionCuBLAS(false);
  at::globalContext().setAllowFP16AccumulationCuBLAS(false);
  if (!has_card()) throw InputError("torch finds no usable NVIDIA GPU; set device to cpu");
  at::globalContext().lazyInitDevice(at::kCUDA);
}

int current_card() { return static_cast<unsigned char>(cards().getDevice().index()); }

int compute_capability() {
  constexpr int kMajor = 75;  // CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR
  constexpr int kMinor = 76;
  int device = 0;
  int major = 0;
  int minor = 0;
  const driver::Function<int*, int, int> attribute("cuDeviceGetAttribute");
  driver::Function<int*, int>("cuDeviceGet")(&device, current_card());
  attribute(&major, kMajor, device);
  attribute(&minor, kMinor, device);
  return 10 * major + minor;
}

void* current_cuda_stream() { return cards().getStream(cards().getDevice()).native_handle(); }

void reserve_library_memory(std::int64_t library_bytes) {
  const at::TensorOptions card = at::device(cards().getDevice());
  try {
    const at::Tensor small = at::zeros({8, 8}, card.dtype(at::kFloat));
    small.mm(small);
    at::empty({std::max<int64_t>(0, library_bytes - kGpuLibraryReserve)}, card.dtype(at::kByte));
  } catch (const c10::OutOfMemoryError&) {
    throw OutOfMemory(
        "the GPU refused the memory planned for its libraries; stop what else runs on it, or lower "
        "device_memory");
  }
}

bool card_works() {
  try {
    cards().getStream(cards().getDevice()).synchronize();
    return true;
  } catch (const c10::Error&) {
    return false;
  }
}

}  // namespace trimtab
