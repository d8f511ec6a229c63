#include "bindings/bindings.h"
#include "compile/fit.h"
#include "train/rates.h"

namespace trimtab {

namespace nb = nanobind;

void bind_fitting(nb::module_& module) {
  nb::class_<Hardware>(module, "Hardware")
      .def(nb::init<>())
      .def_rw("flops", &Hardware::flops)
      .def_rw("matmul_bytes", &Hardware::matmul_bytes)
      .def_rw("memory_bytes", &Hardware::memory_bytes)
      .def_rw("launch_seconds", &Hardware::launch_seconds)
      .def_rw("copy_bytes", &Hardware::copy_bytes)
      .def_rw("host_bytes", &Hardware::host_bytes)
      .def_rw("peer_bytes", &Hardware::peer_bytes)
      .def_rw("hop_seconds", &Hardware::hop_seconds)
      .def_rw("network_bytes", &Hardware::network_bytes)
      .def_rw("disk_bytes", &Hardware::disk_bytes);
  module.def("measure_rates", measure_rates, kUnlocked);

  using Limit = std::optional<int64_t>;
  nb::class_<Budget>(module, "Budget")
      .def(nb::init<Limit, Limit, Limit, int64_t>(), nb::arg("device") = nb::none(),
           nb::arg("node") = nb::none(), nb::arg("disk") = nb::none(), nb::arg("communicator") = 0);
  nb::class_<Workload>(module, "Workload")
      .def(nb::init<double, double, double>())
      .def_ro("rows", &Workload::rows)
      .def_ro("row_tokens", &Workload::row_tokens);
  nb::class_<Question>(module, "Question")
      .def(nb::init<JobSettings, std::vector<Distribution>, Budget, Workload, Hardware, bool>());

  nb::class_<Estimate>(module, "Estimate")
      .def_prop_ro("seconds", &Estimate::seconds)
      .def_ro("compute", &Estimate::compute)
      .def_ro("traffic", &Estimate::traffic)
      .def_ro("copies", &Estimate::copies)
      .def_ro("host", &Estimate::host);
  nb::class_<Needs>(module, "Needs")
      .def_ro("device", &Needs::device)
      .def_ro("node", &Needs::node)
      .def_ro("disk", &Needs::disk)
      .def_ro("communicators", &Needs::communicators);
  nb::class_<Candidate>(module, "Candidate")
      .def_ro("distribution", &Candidate::distribution)
      .def_prop_ro("micro_batch_tokens",
                   [](const Candidate& of) { return of.choices.micro_batch_tokens; })
      .def_prop_ro("recomputed_layers",
                   [](const Candidate& of) { return of.choices.recomputed_layers; })
      .def_ro("estimate", &Candidate::estimate)
      .def_ro("needs", &Candidate::needs)
      .def_ro("fits", &Candidate::fits);
  nb::class_<Fit>(module, "Fit").def_ro("job", &Fit::job).def_ro("candidates", &Fit::candidates);

  module.def("auto_fit", auto_fit, kUnlocked);
  module.def("fit_job", fit_job, kUnlocked);
}

}  // namespace trimtab
