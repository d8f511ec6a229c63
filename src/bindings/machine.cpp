// The ranks, the devices and their checks.

#include "bindings/bindings.h"
#include "fit/free_memory.h"
#include "run/gpu_kernels.h"
#include "run/rehearsal.h"
#include "runtime/memory_meter.h"
#include "train/team.h"

namespace trimtab {

void bind_machine(nb::module_& module) {
  nb::class_<Communicator>(module, "Communicator")
      .def(nb::init<const std::string&, Device, double, bool>())
      .def("check", &Communicator::check, kUnlocked);

  nb::class_<Team>(module, "Team")
      .def(nb::init<int, int, int, int>())
      .def_rw("gather", &Team::gather)
      .def_rw("subgroup", &Team::subgroup,
              nb::for_getter(
                  nb::sig("def subgroup(self, /) -> collections.abc.Callable[[int, int, bool], "
                          "Communicator | None]")),
              nb::for_setter(
                  nb::sig("def subgroup(self, arg: collections.abc.Callable[[int, int, bool], "
                          "Communicator | None], /) -> None")))
      .def("require_same", &Team::require_same, kUnlocked);

  module.def("warm_up", warm_up, kUnlocked);
  module.def("free_memory", free_memory);

  module.def("has_cuda_kernels", has_cuda_kernels);
  module.attr("NO_FUSED_KERNELS") = kNoFusedKernels;
  module.def(
      "kernel_problems",
      [](const Target& target, DType dtype) {
        std::vector<std::string> problems;
        for (const KernelCheck& check : check_kernels(kernels_for(target), target, dtype, true)) {
          if (!check.passed()) problems.push_back(std::string(check.name) + ": " + verdict(check));
        }
        return problems;
      },
      kUnlocked);
  module.def("rehearse", rehearse, kUnlocked);
}

}  // namespace trimtab
