#include "run/gpu_kernels.h"

#include <doctest/doctest.h>

#include "support.h"
#include "trimtab/error.h"

namespace trimtab::test {
namespace {

using Checked = std::vector<KernelCheck>;

struct Gpu {
  Checked fused;
  Checked aten{{"rope"}, {"sum"}};
  std::string warnings;

  std::vector<std::string> unfused(Kernels kernels = Kernels::Cuda) {
    return unfused_kernels(
        kernels, [&](Kernels set) { return set == Kernels::Cuda ? fused : aten; }, "H100",
        [&](Severity /*severity*/, const std::string& text) { warnings += text; });
  }
};

TEST_CASE("a fused kernel that disagrees gives way, unless the aten one does too") {
  Gpu gpu{{{"rope", 0.5, 1e-5}, {"sum"}}};
  CHECK(gpu.unfused() == std::vector<std::string>{"rope"});
  CHECK(gpu.warnings.starts_with("the fused rope fails its check on the H100"));
  gpu.aten = gpu.fused;
  check_rejected([&] { gpu.unfused(); }, "rope fails its check on the H100: it is off by 5.0e-01");
}

TEST_CASE("a GPU job gets the aten set only by asking") {
  Gpu gpu;
  check_rejected([&] { gpu.unfused(); }, "lacks the fused GPU kernels");
  CHECK(gpu.unfused(Kernels::Aten).empty());
}

TEST_CASE("kernels that cannot start are refused with the remedy") {
  const auto unfused = [](const char* problem) { Gpu{{{"rope", 0, 0, problem}}}.unfused(); };
  check_rejected([&] { unfused("CUDA driver version is insufficient for CUDA runtime version"); },
                 "CUDACXX");
  CHECK_THROWS_AS(unfused("no kernel image is available for execution on the device"), InputError);
  CHECK_THROWS_AS(unfused("CUDA out of memory. Tried to allocate 2.00 MiB"), OutOfMemory);
}

}  // namespace
}  // namespace trimtab::test
