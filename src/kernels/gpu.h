#pragma once

// What the kernels need to know of a GPU, without CUDA's headers.

#include <cstdint>

namespace trimtab {

/// Whether torch's CUDA libraries are loaded, and see a GPU.
bool has_gpu();

/// Starts CUDA in ATen, and makes cuBLAS sum in fp32. Throws InputError without a GPU.
void prepare_gpu();

int current_gpu();

/// Of the current GPU: 80 for sm_80.
int compute_capability();

/// The cudaStream_t that is ATen's current on the current GPU.
void* current_cuda_stream();

/// Makes cuBLAS take its workspace, and leaves the rest of a plan's library bytes in ATen's cache
/// for the current stream, as one block. Ops then split that block, and it is whole again after
/// each. Otherwise the cache would keep a block for each new size of micro-batch.
void reserve_library_memory(std::int64_t library_bytes);

/// False once a kernel has faulted, after which the process cannot use the GPU again.
bool gpu_works();

}  // namespace trimtab
