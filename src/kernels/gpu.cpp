#include "kernels/gpu.h"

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

const c10::impl::DeviceGuardImplInterface& gpus() {
  return *c10::impl::getDeviceGuardImpl(at::kCUDA);
}

}  // namespace

bool has_gpu() { return at::hasCUDA(); }

void prepare_gpu() {
  // NVIDIA's containers turn TF32 on in torch, and this variable can do so in cuBLAS itself.
  // NOLINTNEXTLINE(concurrency-mt-unsafe): replacing a value moves no other
  if (std::getenv("NVIDIA_TF32_OVERRIDE") != nullptr) setenv("NVIDIA_TF32_OVERRIDE", "0", 1);
  at::globalContext().setAllowTF32CuBLAS(false);
  // By default, cuBLAS may round the parts of a split sum to the narrow dtype.
  at::globalContext().setAllowBF16ReductionCuBLAS(false);
  at::globalContext().setAllowFP16ReductionCuBLAS(false);
  at::globalContext().setAllowFP16AccumulationCuBLAS(false);
  if (!has_gpu()) throw InputError("torch finds no usable NVIDIA GPU; set device to cpu");
  at::globalContext().lazyInitDevice(at::kCUDA);
}

int current_gpu() { return static_cast<unsigned char>(gpus().getDevice().index()); }

int compute_capability() {
  constexpr int kMajor = 75;  // CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR
  constexpr int kMinor = 76;
  int device = 0;
  int major = 0;
  int minor = 0;
  const driver::Function<int*, int, int> attribute("cuDeviceGetAttribute");
  driver::Function<int*, int>("cuDeviceGet")(&device, current_gpu());
  attribute(&major, kMajor, device);
  attribute(&minor, kMinor, device);
  return 10 * major + minor;
}

void* current_cuda_stream() { return gpus().getStream(gpus().getDevice()).native_handle(); }

void reserve_library_memory(std::int64_t library_bytes) {
  const at::TensorOptions gpu = at::device(gpus().getDevice());
  try {
    const at::Tensor small = at::zeros({8, 8}, gpu.dtype(at::kFloat));
    // Each thread and stream would get a workspace, so all matmuls run on this one. It takes 32 MiB
    // on Hopper and Blackwell and 8.1 MiB before, unless CUBLAS_WORKSPACE_CONFIG changes it.
    small.mm(small);
    at::empty({std::max<int64_t>(0, library_bytes - kGpuLibraryReserve)}, gpu.dtype(at::kByte));
  } catch (const c10::OutOfMemoryError&) {
    throw OutOfMemory(
        "the GPU refused the memory planned for its libraries; stop what else runs on it, or lower "
        "device_memory");
  }
}

bool gpu_works() {
  try {
    gpus().getStream(gpus().getDevice()).synchronize();
    return true;
  } catch (const c10::Error&) {
    return false;
  }
}

}  // namespace trimtab
