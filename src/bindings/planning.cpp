#include "fit/planning.h"

#include "bindings/bindings.h"
#include "fit/record.h"
#include "program/printer.h"

namespace trimtab {

void bind_planning(nb::module_& module) {
  nb::class_<LayoutSettings>(module, "LayoutSettings").def_static("of", LayoutSettings::of);
  nb::class_<GpuPreset>(module, "GpuPreset")
      .def(nb::init<std::string, double, double, double, double, double, double>());
  nb::class_<CacheSize>(module, "CacheSize").def(nb::init<int64_t, int64_t>());
  nb::class_<Lengths>(module, "Lengths").def_static("up_to", Lengths::up_to);

  nb::class_<Machine>(module, "Machine")
      .def(nb::init<>())
      .def_rw("preset", &Machine::preset)
      .def_rw("preset_is_named", &Machine::preset_is_named)
      .def_rw("gpus_have_bf16", &Machine::gpus_have_bf16)
      .def_rw("gpus", &Machine::gpus)
      .def_rw("gpu_name", &Machine::gpu_name)
      .def_rw("gpu_free_bytes", &Machine::gpu_free_bytes)
      .def_rw("network_speed", &Machine::network_speed)
      .def_rw("disk_speed", &Machine::disk_speed)
      .def_rw("cache", &Machine::cache);

  nb::class_<JobRequest>(module, "JobRequest")
      .def(nb::init<>())
      .def_rw("target", &JobRequest::target)
      .def_rw("asks_for_aten", &JobRequest::asks_for_aten)
      .def_rw("simulates_gpu", &JobRequest::simulates_gpu)
      .def_rw("compute_dtype", &JobRequest::compute_dtype)
      .def_rw("adam", &JobRequest::adam)
      .def_rw("objective", &JobRequest::objective)
      .def_rw("cache", &JobRequest::cache)
      .def_rw("nodes", &JobRequest::nodes)
      .def_rw("ranks_per_node", &JobRequest::ranks_per_node)
      .def_rw("layout", &JobRequest::layout)
      .def_rw("rows_per_step", &JobRequest::rows_per_step)
      .def_rw("eval_rows", &JobRequest::eval_rows)
      .def_rw("bin_tokens", &JobRequest::bin_tokens)
      .def_rw("device_memory", &JobRequest::device_memory)
      .def_rw("host_memory", &JobRequest::host_memory)
      .def_rw("nvme_path", &JobRequest::nvme_path)
      .def_rw("machine", &JobRequest::machine)
      .def_rw("advice_note", &JobRequest::advice_note)
      .def("require_offload_folder", require_offload_folder);

  nb::class_<Plan>(module, "Plan")
      .def_prop_ro("peak_bytes", &Plan::peak_bytes)
      .def_prop_ro("candidate_totals", candidate_totals)
      .def("add_reference",
           [](Plan& plan, const Pretrained& model, const Pretrained& reference) {
             add_reference(plan, model, reference);
           })
      .def("record", record_of)
      .def("program_text", [](const Plan& plan) { return to_text(plan.job().program); })
      .def("require_fit", require_fit);

  module.def("longest_row", longest_row, kUnlocked);
  module.def(
      "plan_on_paper",
      [](const JobRequest& request, Pretrained& model, const Lengths& lengths,
         const Console& console) { return make_plan(request, model, lengths, {}, console); },
      kUnlocked);
}

}  // namespace trimtab
