#include "bindings/bindings.h"
#include "compile/traffic.h"
#include "program/printer.h"

namespace trimtab {
namespace {

namespace nb = nanobind;

int64_t count_parameters(const Model& model, bool only_trainable) {
  int64_t count = 0;
  for (const Parameter* tensor : model.tensors()) {
    if (tensor->trainable || !only_trainable)
      count += tensor->shape.front() * (tensor->is_matrix() ? tensor->shape.back() : 1);
  }
  return count;
}

std::map<std::string_view, int64_t> purposes(const Job& job, Phase phase) {
  std::map<std::string_view, int64_t> bytes;
  for (std::size_t i = 0; i < kPurposes; ++i) {
    bytes[name_of(static_cast<Purpose>(i))] = job.plan.phases[index_of(phase)].purpose_bytes[i];
  }
  return bytes;
}

}  // namespace

void bind_planning(nb::module_& module) {
  nb::enum_<Phase>(module, "Phase")
      .value("load", Phase::Load)
      .value("train", Phase::Train)
      .value("eval", Phase::Eval)
      .value("save", Phase::Save);

  nb::enum_<Arena>(module, "Arena")
      .value("host", Arena::Host)
      .value("shared_host", Arena::SharedHost)
      .value("disk", Arena::Disk)
      .value("shared_disk", Arena::SharedDisk);

  nb::class_<Model>(module, "Model")
      .def(nb::new_([](const ModelSettings& settings) { return build_model(settings); }))
      .def_prop_ro("family", [](const Model& model) { return model.architecture.family; })
      .def_prop_ro("vocabulary", [](const Model& model) { return model.architecture.vocabulary; })
      .def_prop_ro("layers", [](const Model& model) { return model.architecture.layers; })
      .def_prop_ro("heads", [](const Model& model) { return model.architecture.heads; })
      .def_prop_ro("kv_heads", [](const Model& model) { return model.architecture.kv_heads; })
      .def("divides_among",
           [](const Model& model, int ranks) { return model.architecture.divides_among(ranks); })
      .def("kv_copies",
           [](const Model& model, int ranks) { return model.architecture.kv_copies(ranks); })
      .def_prop_ro("dtype", [](const Model& model) { return model.architecture.dtype; })
      .def_prop_ro("default_lora_targets",
                   [](const Model& model) { return model.architecture.default_lora_targets; })
      .def_prop_ro("embedding_module",
                   [](const Model& model) { return model.architecture.names.embedding; })
      .def_prop_ro("tied_head", [](const Model& model) { return model.architecture.tied_head; })
      .def_prop_ro("transposed", [](const Model& model) { return model.architecture.transposed; })
      .def_ro("quantisation", &Model::quantisation)
      .def_ro("modules", &Model::modules)
      .def_ro("linear_modules", &Model::linear_modules)
      .def_prop_ro("parameters", [](const Model& model) { return count_parameters(model, false); })
      .def_prop_ro("trainable_parameters",
                   [](const Model& model) { return count_parameters(model, true); });

  nb::class_<Traffic>(module, "Traffic")
      .def_ro("data", &Traffic::data)
      .def_ro("tensor", &Traffic::tensor);

  nb::class_<Job>(module, "Job")
      .def_ro("model", &Job::model)
      .def_prop_ro("micro_batch_tokens",
                   [](const Job& job) { return job.choices.micro_batch_tokens; })
      .def_prop_ro("recomputed_layers",
                   [](const Job& job) { return job.choices.recomputed_layers; })
      .def_prop_ro("device_bytes", [](const Job& job) { return job.plan.device_bytes(); })
      .def_prop_ro("vocabulary_slices",
                   [](const Job& job) { return job.model.embedding.slices.size(); })
      .def("arena_bytes", [](const Job& job, Arena arena) { return job.plan.arena_bytes(arena); })
      .def("phase_bytes",
           [](const Job& job, Phase phase) {
             return job.plan.phases[index_of(phase)].device_bytes();
           })
      .def("purposes", purposes)
      .def_prop_ro("traffic", traffic_of)
      .def("program_text", [](const Job& job) { return to_text(job.program); });
}

}  // namespace trimtab
