#include "bindings/bindings.h"
#include "kernels/check/check.h"
#include "runtime/gpu_memory.h"
#include "runtime/memory_meter.h"

namespace trimtab {

namespace nb = nanobind;

void bind_machine(nb::module_& module) {
  module.def("warm_up", warm_up, kUnlocked);
  module.def("resident_bytes", [] { return resident_memory().now; });
  module.def("peak_resident_bytes", [] { return resident_memory().peak; });

  nb::class_<gpu::Usage>(module, "CardUsage")
      .def_ro("total", &gpu::Usage::total)
      .def_ro("used", &gpu::Usage::used);
  module.def("card_usage", gpu::usage);

  nb::class_<KernelCheck>(module, "KernelCheck")
      .def_prop_ro("name", [](const KernelCheck& check) { return check.name; })
      .def_prop_ro("passed", &KernelCheck::passed)
      .def_ro("error", &KernelCheck::error)
      .def_ro("tolerance", &KernelCheck::tolerance)
      .def_ro("problem", &KernelCheck::problem);
  module.def("has_cuda_kernels", has_cuda_kernels);
  module.def(
      "check_kernels",
      [](const Target& target, DType dtype, bool thorough) {
        return check_kernels(kernels_for(target), target, dtype, thorough);
      },
      kUnlocked);
}

}  // namespace trimtab
