#include "bindings/bindings.h"
#include "train/loop.h"

namespace trimtab {

namespace nb = nanobind;

void bind_training(nb::module_& module) {
  using Paths = std::vector<std::string>;

  module.def("warm_up", warm_up);
  module.def("resident_bytes", [] { return resident_memory().now; });
  module.def("peak_resident_bytes", [] { return resident_memory().peak; });

  nb::class_<RowFile>(module, "RowFile").def(nb::init<const std::string&, int64_t>());

  nb::class_<Sampler>(module, "Sampler")
      .def(nb::init<const RowFile&, const RunSettings&>(), nb::keep_alive<1, 2>());

  nb::class_<WeightSource>(module, "WeightSource")
      .def(nb::init<const ModelSettings&, const Paths&, const Paths&>())
      .def_prop_ro("matrix_dtype", &WeightSource::matrix_dtype)
      .def_prop_ro("unties_head", &WeightSource::unties_head)
      .def_prop_ro("unused", &WeightSource::unused);

  nb::class_<StepReport>(module, "StepReport")
      .def_ro("step", &StepReport::step)
      .def_ro("total_steps", &StepReport::total_steps)
      .def_ro("epoch", &StepReport::epoch)
      .def_ro("loss", &StepReport::loss)
      .def_ro("grad_norm", &StepReport::grad_norm)
      .def_ro("learning_rate", &StepReport::learning_rate)
      .def_ro("tokens", &StepReport::tokens)
      .def_ro("tokens_per_second", &StepReport::tokens_per_second);

  nb::class_<Events>(module, "Events")
      .def(nb::init<>())
      .def_rw("on_step", &Events::on_step)
      .def_rw("on_log", &Events::on_log)
      .def_rw("on_evaluating", &Events::on_evaluating)
      .def_rw("on_evaluated", &Events::on_evaluated)
      .def_rw("on_save", &Events::on_save);

  // The long calls let go of the interpreter, so that the progress bar keeps moving.
  const nb::call_guard<nb::gil_scoped_release> unlocked;
  nb::class_<Session>(module, "Session")
      .def(nb::init<const Job&, const WeightSource&, const RunSettings&>(), nb::keep_alive<1, 2>())
      .def("measured_bytes",
           [](const Session& session, Phase phase) { return session.meter().peak(phase); })
      .def("save", &Session::save, unlocked)
      .def("train", train, nb::arg("sampler"), nb::arg("eval_rows").none(), nb::arg("events"),
           unlocked);
}

}  // namespace trimtab
