// The host's stand-in for CUDA has to catch what a GPU would punish.

#include <doctest/doctest.h>

#include <vector>

#include "kernels/cuda/device.h"

namespace trimtab::cuda::host {
namespace {

__global__ void uneven_barrier(unsigned reaching) {
  if (threadIdx.x < reaching) __syncthreads();
}

__global__ void uneven_shuffle(unsigned reaching) {
  if (threadIdx.x < reaching) __shfl_xor_sync(kAllLanes, 1.0F, 1);
}

__global__ void copy_pack(Matrix row, int64_t from) {
  store<float>(row, 0, 0, load<float, 4>(row, 0, from));
}

__global__ void pass_on(Matrix out, bool with_barrier) {
  __shared__ float value;
  if (threadIdx.x == 0) value = static_cast<float>(blockIdx.x + 1);
  if (with_barrier) __syncthreads();
  element<float>(out, blockIdx.x, threadIdx.x) = value;
}

TEST_CASE("a barrier or shuffle that some threads miss fails the launch") {
  const Grid block{1, 1, 64};
  CHECK_THROWS_WITH(launch(uneven_barrier, block, nullptr, 32), doctest::Contains("of a block"));
  CHECK_THROWS_WITH(launch(uneven_barrier, block, nullptr, 63), doctest::Contains("of a warp"));
  CHECK_THROWS_WITH(launch(uneven_shuffle, block, nullptr, 40), doctest::Contains("of a warp"));
  CHECK_NOTHROW(launch(uneven_barrier, block, nullptr, 64));
  CHECK_NOTHROW(launch(uneven_shuffle, block, nullptr, 32));
}

TEST_CASE("a misaligned vector load fails the launch") {
  alignas(16) float values[8] = {0, 1, 2, 3, 4, 5, 6, 7};
  const Matrix row{values, DType::F32, 1, 8, 8};
  CHECK_THROWS_WITH(launch(copy_pack, {1, 1, 32}, nullptr, row, 2),
                    doctest::Contains("misaligned"));
  launch(copy_pack, {1, 1, 32}, nullptr, row, 4);
  CHECK(values[3] == 7);
}

TEST_CASE("a missing barrier changes the result") {
  for (const bool with_barrier : {false, true}) {
    std::vector<float> out(128);
    launch(pass_on, {2, 1, 64}, nullptr, Matrix{out.data(), DType::F32, 2, 64, 64}, with_barrier);
    CHECK((std::ranges::count(out, 2.0F) == 64) == with_barrier);
  }
}

TEST_CASE("a grid that no GPU takes fails the launch") {
  CHECK_THROWS_WITH(launch(uneven_barrier, {1, 65536, 32}, nullptr, 0),
                    doctest::Contains("invalid"));
}

}  // namespace
}  // namespace trimtab::cuda::host
