#include "trimtab/settings.h"

#include "bindings/bindings.h"
#include "core/console.h"

namespace trimtab {

void bind_settings(nb::module_& module) {
  nb::enum_<DType>(module, "DType")
      .value("float32", DType::F32)
      .value("bfloat16", DType::BF16)
      .value("float16", DType::F16);
  nb::enum_<Device>(module, "Device").value("cpu", Device::Cpu).value("cuda", Device::Cuda);
  nb::enum_<Kernels>(module, "Kernels")
      .value("aten", Kernels::Aten)
      .value("cpu", Kernels::Cpu)
      .value("cuda", Kernels::Cuda);
  nb::enum_<Schedule>(module, "Schedule")
      .value("linear", Schedule::Linear)
      .value("cosine", Schedule::Cosine)
      .value("constant", Schedule::Constant)
      .value("constant_with_warmup", Schedule::ConstantWithWarmup);
  nb::enum_<Severity>(module, "Severity")
      .value("info", Severity::Info)
      .value("note", Severity::Note)
      .value("warning", Severity::Warning);

  nb::class_<WarmupSchedule>(module, "WarmupSchedule")
      .def(nb::init<Schedule, double, double, double, double, std::int64_t, bool>());
  nb::class_<LossScaling>(module, "LossScaling")
      .def(nb::init<double, bool, std::int64_t, std::int64_t, bool, double, bool>());
  nb::class_<Target>(module, "Target").def(nb::init<Device, Kernels, int>());
  nb::class_<AdamSettings>(module, "AdamSettings")
      .def(nb::init<double, double, double, double, bool, bool>());
  nb::class_<Interval>(module, "Interval").def(nb::init<double, bool>());

  nb::class_<RunSettings>(module, "RunSettings")
      .def(nb::init<>())
      .def_rw("seed", &RunSettings::seed)
      .def_rw("shuffle", &RunSettings::shuffle)
      .def_rw("epochs", &RunSettings::epochs)
      .def_rw("max_steps", &RunSettings::max_steps)
      .def_rw("learning_rate", &RunSettings::learning_rate)
      .def_rw("schedule", &RunSettings::schedule)
      .def_rw("warmup", &RunSettings::warmup)
      .def_rw("max_grad_norm", &RunSettings::max_grad_norm)
      .def_rw("warmup_schedule", &RunSettings::warmup_schedule)
      .def_rw("loss_scaling", &RunSettings::loss_scaling)
      .def_rw("log", &RunSettings::log)
      .def_rw("evaluate", &RunSettings::evaluate)
      .def_rw("save", &RunSettings::save)
      .def_rw("eval_on_start", &RunSettings::eval_on_start)
      .def_rw("keep_best", &RunSettings::keep_best);
}

}  // namespace trimtab
