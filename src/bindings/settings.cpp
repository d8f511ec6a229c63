#include "trimtab/settings.h"

#include "bindings/bindings.h"

namespace trimtab {

namespace nb = nanobind;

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

  nb::enum_<Offload>(module, "Offload")
      .value("none", Offload::None)
      .value("cpu", Offload::Host)
      .value("nvme", Offload::Disk);

  nb::enum_<Quantisation>(module, "Quantisation")
      .value("none", Quantisation::None)
      .value("nf4", Quantisation::Nf4)
      .value("nested_nf4", Quantisation::NestedNf4);
  nb::enum_<LoraBias>(module, "LoraBias")
      .value("none", LoraBias::None)
      .value("all", LoraBias::All)
      .value("lora_only", LoraBias::OfAdapted);

  nb::class_<Mesh>(module, "Mesh")
      .def(nb::init<int, int, int>())
      .def_ro("tensor_ranks", &Mesh::tensor_ranks);
  nb::class_<WarmupSchedule>(module, "WarmupSchedule")
      .def(nb::init<Schedule, double, double, double, double, std::int64_t, bool>());
  nb::class_<LossScaling>(module, "LossScaling")
      .def(nb::init<double, bool, std::int64_t, std::int64_t, bool, double, bool>());
  nb::class_<Target>(module, "Target")
      .def(nb::init<Device, Kernels, int>())
      .def_ro("kernels", &Target::kernels)
      .def_rw("apart", &Target::apart);
  nb::class_<LoraTarget>(module, "LoraTarget")
      .def(nb::init<std::string, std::int64_t, float>())
      .def_ro("module", &LoraTarget::module);
  nb::class_<AdamSettings>(module, "AdamSettings")
      .def(nb::init<double, double, double, double, bool, bool>());
  nb::class_<Interval>(module, "Interval").def(nb::init<double, bool>());

  nb::class_<ModelSettings>(module, "ModelSettings")
      .def(nb::init<>())
      .def(nb::init<const ModelSettings&>())
      .def_rw("config", &ModelSettings::config)
      .def_rw("lora", &ModelSettings::lora)
      .def_rw("lora_dropout", &ModelSettings::lora_dropout)
      .def_rw("untie_head", &ModelSettings::untie_head)
      .def_rw("frozen", &ModelSettings::frozen)
      .def_rw("vocabulary", &ModelSettings::vocabulary)
      .def_rw("quantisation", &ModelSettings::quantisation)
      .def_rw("lora_bias", &ModelSettings::lora_bias)
      .def_rw("saved_modules", &ModelSettings::saved_modules)
      .def_rw("trained_tokens", &ModelSettings::trained_tokens)
      .def_rw("token_modules", &ModelSettings::token_modules);

  nb::class_<Distribution>(module, "Distribution")
      .def(nb::init<>())
      .def_rw("mesh", &Distribution::mesh)
      .def_rw("zero_stage", &Distribution::zero_stage)
      .def_rw("optimizer", &Distribution::optimizer)
      .def_rw("parameters", &Distribution::parameters)
      .def_rw("offload_activations", &Distribution::offload_activations)
      .def_rw("sequence_parallel", &Distribution::sequence_parallel)
      .def_rw("vocabulary_slices", &Distribution::vocabulary_slices, nb::arg().none());

  nb::class_<JobSettings>(module, "JobSettings")
      .def(nb::init<>())
      .def_rw("model", &JobSettings::model)
      .def_rw("target", &JobSettings::target)
      .def_rw("distribution", &JobSettings::distribution)
      .def_rw("adam", &JobSettings::adam)
      .def_rw("compute_dtype", &JobSettings::compute_dtype)
      .def_rw("source_dtype", &JobSettings::source_dtype)
      .def_rw("longest_row", &JobSettings::longest_row)
      .def_rw("step_tokens", &JobSettings::step_tokens)
      .def_rw("micro_batch_tokens", &JobSettings::micro_batch_tokens, nb::arg().none())
      .def_rw("recomputed_layers", &JobSettings::recomputed_layers, nb::arg().none());

  nb::class_<RunSettings>(module, "RunSettings")
      .def(nb::init<>())
      .def_rw("seed", &RunSettings::seed)
      .def_rw("shuffle", &RunSettings::shuffle)
      .def_rw("bin_tokens", &RunSettings::bin_tokens)
      .def_rw("batch_size", &RunSettings::batch_size)
      .def_rw("eval_batch_size", &RunSettings::eval_batch_size)
      .def_rw("epochs", &RunSettings::epochs)
      .def_rw("max_steps", &RunSettings::max_steps)
      .def_rw("learning_rate", &RunSettings::learning_rate)
      .def_rw("schedule", &RunSettings::schedule)
      .def_rw("warmup", &RunSettings::warmup)
      .def_rw("max_grad_norm", &RunSettings::max_grad_norm)
      .def_rw("warmup_schedule", &RunSettings::warmup_schedule, nb::arg().none())
      .def_rw("loss_scaling", &RunSettings::loss_scaling)
      .def_rw("log", &RunSettings::log)
      .def_rw("evaluate", &RunSettings::evaluate)
      .def_rw("save", &RunSettings::save)
      .def_rw("eval_on_start", &RunSettings::eval_on_start)
      .def_rw("keep_best", &RunSettings::keep_best)
      .def_rw("unfused", &RunSettings::unfused)
      .def_rw("poison", &RunSettings::poison);
}

}  // namespace trimtab
