#include "trimtab/settings.h"

#include "bindings/bindings.h"
#include "core/console.h"
#include "model/objective_settings.h"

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
      .value("constant_with_warmup", Schedule::ConstantWithWarmup)
      .value("cosine_with_restarts", Schedule::CosineWithRestarts)
      .value("cosine_with_min_lr", Schedule::CosineWithMinLr)
      .value("cosine_warmup_with_min_lr", Schedule::CosineWarmupWithMinLr)
      .value("polynomial", Schedule::Polynomial)
      .value("inverse_sqrt", Schedule::InverseSqrt)
      .value("warmup_stable_decay", Schedule::WarmupStableDecay);
  nb::enum_<Ramp>(module, "Ramp")
      .value("linear", Ramp::Linear)
      .value("cosine", Ramp::Cosine)
      .value("one_minus_sqrt", Ramp::OneMinusSqrt);
  nb::class_<ScheduleArguments>(module, "ScheduleArguments")
      .def_rw("num_cycles", &ScheduleArguments::num_cycles)
      .def_rw("min_lr", &ScheduleArguments::min_lr)
      .def_rw("min_lr_rate", &ScheduleArguments::min_lr_rate)
      .def_rw("warmup_lr_rate", &ScheduleArguments::warmup_lr_rate)
      .def_rw("lr_end", &ScheduleArguments::lr_end)
      .def_rw("power", &ScheduleArguments::power)
      .def_rw("timescale", &ScheduleArguments::timescale)
      .def_rw("num_decay_steps", &ScheduleArguments::num_decay_steps)
      .def_rw("num_stable_steps", &ScheduleArguments::num_stable_steps)
      .def_rw("warmup_type", &ScheduleArguments::warmup_type)
      .def_rw("decay_type", &ScheduleArguments::decay_type)
      .def_rw("min_lr_ratio", &ScheduleArguments::min_lr_ratio);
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
      .def(nb::init<double, double, double, double, bool, bool, bool>());
  nb::class_<Interval>(module, "Interval").def(nb::init<double, bool>());

  nb::enum_<ObjectiveKind>(module, "ObjectiveKind")
      .value("sft", ObjectiveKind::Sft)
      .value("dpo", ObjectiveKind::Dpo)
      .value("kto", ObjectiveKind::Kto)
      .value("reward", ObjectiveKind::Reward);
  nb::class_<ObjectiveSettings>(module, "ObjectiveSettings")
      .def(nb::init<>())
      .def_rw("kind", &ObjectiveSettings::kind)
      .def_rw("batch_rows", &ObjectiveSettings::batch_rows)
      .def_rw("eval_batch_rows", &ObjectiveSettings::eval_batch_rows)
      .def_rw("beta", &ObjectiveSettings::beta)
      .def_rw("loss_types", &ObjectiveSettings::loss_types)
      .def_rw("loss_weights", &ObjectiveSettings::loss_weights)
      .def_rw("label_smoothing", &ObjectiveSettings::label_smoothing)
      .def_rw("ld_alpha", &ObjectiveSettings::ld_alpha)
      .def_rw("f_divergence_type", &ObjectiveSettings::f_divergence_type)
      .def_rw("f_alpha_divergence_coef", &ObjectiveSettings::f_alpha_divergence_coef)
      .def_rw("discopop_tau", &ObjectiveSettings::discopop_tau)
      .def_rw("desirable_weight", &ObjectiveSettings::desirable_weight)
      .def_rw("undesirable_weight", &ObjectiveSettings::undesirable_weight)
      .def_rw("center_rewards_coefficient", &ObjectiveSettings::center_rewards_coefficient);

  nb::class_<RunSettings>(module, "RunSettings")
      .def(nb::init<>())
      .def_rw("seed", &RunSettings::seed)
      .def_rw("shuffle", &RunSettings::shuffle)
      .def_rw("epochs", &RunSettings::epochs)
      .def_rw("max_steps", &RunSettings::max_steps)
      .def_rw("learning_rate", &RunSettings::learning_rate)
      .def_rw("schedule", &RunSettings::schedule)
      .def_rw("schedule_arguments", &RunSettings::schedule_arguments)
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
