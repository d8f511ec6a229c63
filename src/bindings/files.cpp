#include "bindings/bindings.h"
#include "checkpoint/export.h"

namespace trimtab {

namespace nb = nanobind;

void bind_files(nb::module_& module) {
  using Paths = std::vector<std::string>;

  nb::class_<BaseWeights>(module, "BaseWeights")
      .def_prop_ro("matrix_dtype", &BaseWeights::matrix_dtype)
      .def_prop_ro("unties_head", &BaseWeights::unties_head)
      .def_prop_ro("unused", &BaseWeights::unused)
      .def("checksums", &BaseWeights::checksums, kUnlocked)
      .def("sampled_checksums", &BaseWeights::sampled_checksums, kUnlocked);
  nb::class_<WeightSource>(module, "WeightSource")
      .def(nb::init<const ModelSettings&, const Paths&, const Paths&>(), kUnlocked)
      .def_prop_ro("base", &WeightSource::base);
  module.def("stored_shape", [](const Paths& paths, const std::string& tensor) {
    return TensorFiles(paths).shape_of(tensor);
  });

  nb::class_<Progress>(module, "Progress")
      .def_ro("step", &Progress::step)
      .def_ro("evaluation_pending", &Progress::evaluation_pending)
      .def_ro("sound_step", &Progress::sound_step)
      .def_rw("best_step", &Progress::best_step)
      .def_ro("best_loss", &Progress::best_loss);

  nb::class_<Checkpoint>(module, "Checkpoint")
      .def(nb::init<std::string>(), kUnlocked)
      .def_prop_ro("progress",
                   [](const Checkpoint& checkpoint) { return checkpoint.manifest().progress; })
      .def("verify_documents", &Checkpoint::verify_documents, kUnlocked);

  nb::class_<ModelFormat>(module, "ModelFormat")
      .def(nb::init<std::string, DType, int64_t, std::uint64_t, std::optional<DType>>(),
           nb::arg("stem"), nb::arg("dtype"), nb::arg("shard_bytes"), nb::arg("seed"),
           nb::arg("base_dtype").none());
  module.def("export_checkpoint", export_checkpoint, kUnlocked);
  module.def("export_merged", export_merged, kUnlocked);
}

}  // namespace trimtab
