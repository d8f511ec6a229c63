// The check of a kernel set that `trimtab doctor` runs, and the choice of a set for a device.

#include "kernel_harness.h"
#include "trimtab/error.h"

namespace trimtab::test {
namespace {

using enum DType;

std::vector<OpKind> failed(const std::vector<KernelCheck>& checks) {
  std::vector<OpKind> kinds;
  for (const KernelCheck& check : checks) {
    if (!check.passed()) kinds.push_back(check.kind);
  }
  return kinds;
}

void require_all_pass(const Bench& bench, DType dtype, bool thorough) {
  const std::vector<KernelCheck> checks = check_kernels(bench, dtype, thorough);
  CHECK(std::ssize(checks) == std::ranges::count_if(bench.set.kernels, std::identity{}));
  for (const KernelCheck& check : checks) {
    INFO(label_of(bench), " ", std::string(spec_of(check.kind).name), " ", check.error, " ",
         check.problem);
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

TEST_CASE("the doctor's check finds sabotaged kernels, and their twins take over") {
  Bench bench = benches().front();
  static const KernelSet sound = bench.set;
  bench.set.fuse(OpKind::Residual, [](const Call&) { throw std::runtime_error("no launch\nat"); });
  bench.set.fuse(OpKind::RmsNorm, [](const Call& call) {
    sound[OpKind::RmsNorm](call);
    *call.matrices[3].row<float>(1) *= 1.01F;
  });
  bench.set.fuse(OpKind::Rope, [](const Call& call) {
    sound[OpKind::Rope](call);
    call.matrices[0].row<float>(0)[call.matrices[0].cols] = 0;
  });
  bench.set.fuse(OpKind::SwiGlu, [](const Call&) {});
  bench.set[OpKind::AdamW] = [](const Call& call) {
    sound[OpKind::AdamW](call);
    at::randn({4});
  };

  const auto checks = check_kernels(bench.set, bench.target, F32, /*thorough=*/false);
  const auto of = [&](OpKind kind) { return *std::ranges::find(checks, kind, &KernelCheck::kind); };
  CHECK(of(OpKind::Residual).problem == "it fails: no launch");
  CHECK(of(OpKind::RmsNorm).error > of(OpKind::RmsNorm).tolerance);
  CHECK(of(OpKind::Rope).problem == "it writes outside its operands");
  CHECK(std::isinf(of(OpKind::SwiGlu).error));
  CHECK(of(OpKind::AdamW).problem == "it allocates 16 bytes, but declares 0");
  CHECK(failed(checks).size() == 5);

  CHECK((replace_failed_kernels(bench.set, checks) ==
         std::vector{OpKind::Residual, OpKind::RmsNorm, OpKind::Rope, OpKind::SwiGlu}));
  CHECK((failed(check_kernels(bench, F32, /*thorough=*/false)) == std::vector{OpKind::AdamW}));
}

TEST_CASE("a set is refused on a device that it cannot run on") {
  CHECK_THROWS_AS(kernels_for({Device::Cpu, Kernels::Cuda}), InputError);
  CHECK_THROWS_AS(kernels_for({Device::Cuda, Kernels::Cpu}), InputError);
  if (has_card()) {
    const bool fused = has_cuda_kernels() && compute_capability() >= 80;
    CHECK(kernels_for({Device::Cuda, Kernels::Cuda}).name == (fused ? "cuda" : "aten"));
  } else {
    CHECK_THROWS_WITH(kernels_for({Device::Cuda, Kernels::Cuda}), doctest::Contains("no usable"));
  }
}

}  // namespace
}  // namespace trimtab::test
