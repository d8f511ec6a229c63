// The check of a kernel set that `trimtab doctor` runs, and the choice of a set for a device.

#include "kernel_harness.h"
#include "ops/kinds/activation.h"
#include "ops/kinds/adamw.h"
#include "ops/kinds/norm.h"
#include "ops/kinds/residual.h"
#include "ops/kinds/rope.h"
#include "trimtab/error.h"

namespace trimtab::test {
namespace {

using enum DType;

using Names = std::vector<std::string_view>;

Names failed(const std::vector<KernelCheck>& checks) {
  Names names;
  for (const KernelCheck& check : checks) {
    if (!check.passed()) names.push_back(check.name);
  }
  return names;
}

void require_all_pass(const Bench& bench, DType dtype, bool thorough) {
  switch_onednn_for(bench);
  const std::vector<KernelCheck> checks = check_kernels(bench, dtype, thorough);
  CHECK(checks.size() == bench.set.size());
  for (const KernelCheck& check : checks) {
    INFO(label_of(bench), " ", std::string(check.name), " ", check.error, " ", check.problem);
    CHECK(check.passed());
  }
}

TEST_CASE("the doctor's check covers every kernel, and passes each set") {
  for (const Bench& bench : benches()) {
    for (const DType dtype : {F32, BF16, F16})
      require_all_pass(bench, dtype, /*thorough=*/bench.memory == Device::Cuda);
  }
  require_all_pass(benches().front(), BF16, /*thorough=*/true);
}

TEST_CASE("the doctor's check finds sabotaged kernels, and their fallbacks take over") {
  Bench bench = benches().front();
  static const KernelSet sound = bench.set;
  bench.set.fuse<ops::Residual>(
      [](const CallOf<ops::Residual>&) { throw std::runtime_error("no launch\nat"); });
  bench.set.fuse<ops::RmsNorm>([](const CallOf<ops::RmsNorm>& call) {
    sound.get<ops::RmsNorm>()(call);
    *call.rstd.row<float>(1) *= 1.01F;
  });
  bench.set.fuse<ops::Rope>([](const CallOf<ops::Rope>& call) {
    sound.get<ops::Rope>()(call);
    call.x.row<float>(0)[call.x.cols] = 0;
  });
  bench.set.fuse<ops::Activate>([](const CallOf<ops::Activate>&) {});
  bench.set.add<ops::AdamW>([](const CallOf<ops::AdamW>& call) {
    sound.get<ops::AdamW>()(call);
    at::randn({4});
  });

  const auto checks = check_kernels(bench.set, bench.target, F32, /*thorough=*/false);
  const auto of = [&](std::string_view name) {
    return *std::ranges::find(checks, name, &KernelCheck::name);
  };
  CHECK(of("residual").problem == "it fails: no launch");
  CHECK(of("rms_norm").error > of("rms_norm").tolerance);
  CHECK(of("rope").problem == "it writes outside its operands");
  CHECK(std::isinf(of("activation").error));
  CHECK(of("adamw").problem == "it allocates 16 bytes, but declares 0");
  CHECK(failed(checks).size() == 5);

  CHECK((replace_failed_kernels(bench.set, checks) ==
         Names{"residual", "rms_norm", "rope", "activation"}));
  CHECK((failed(check_kernels(bench, F32, /*thorough=*/false)) == Names{"adamw"}));
}

TEST_CASE("a set is refused on a device that it cannot run on") {
  CHECK_THROWS_AS(kernels_for({Device::Cpu, Kernels::Cuda}), InputError);
  CHECK_THROWS_AS(kernels_for({Device::Cuda, Kernels::Cpu}), InputError);
  if (has_gpu()) {
    const bool fused = has_cuda_kernels() && compute_capability() >= 80;
    CHECK(kernels_for({Device::Cuda, Kernels::Cuda}).name == (fused ? "cuda" : "aten"));
  } else {
    CHECK_THROWS_WITH(kernels_for({Device::Cuda, Kernels::Cuda}), doctest::Contains("no usable"));
  }
}

}  // namespace
}  // namespace trimtab::test
