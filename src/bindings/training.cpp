#include "bindings/bindings.h"
#include "train/loop.h"

namespace trimtab {

namespace nb = nanobind;

void bind_training(nb::module_& module) {
  nb::class_<RowFile>(module, "RowFile").def(nb::init<const std::string&, int64_t>(), kUnlocked);

  nb::class_<Sampler>(module, "Sampler")
      .def(nb::init<const RowFile&, const RunSettings&>(), nb::keep_alive<1, 2>(), kUnlocked);

  nb::class_<Remainder>(module, "Remainder")
      .def(nb::new_(&remainder_of))
      .def_ro("steps", &Remainder::steps)
      .def_ro("checkpoints", &Remainder::checkpoints);

  nb::class_<Communicator>(module, "Communicator")
      .def(nb::init<const std::string&, Device, double, bool>())
      .def("check", &Communicator::check, kUnlocked);
  nb::class_<ArenaFiles>(module, "ArenaFiles")
      .def(nb::init<std::string, std::string, std::string>());
  nb::class_<RankResources>(module, "Seat")
      .def(nb::init<std::array<const Communicator*, kAxes>, ArenaFiles>(), nb::keep_alive<1, 2>())
      .def("shuffle_streams", [](RankResources& seat, std::uint64_t seed) {
        seat.make_streams = [seed](Streams::Runner runner) {
          return adversarial_streams(seed, std::move(runner));
        };
      });

  nb::class_<StepTimes>(module, "StepTimes")
      .def_ro("forward_backward", &StepTimes::forward_backward)
      .def_ro("reduce", &StepTimes::reduce)
      .def_ro("update", &StepTimes::update)
      .def_ro("waiting", &StepTimes::waiting);

  nb::class_<StepReport>(module, "StepReport")
      .def_ro("step", &StepReport::step)
      .def_ro("total_steps", &StepReport::total_steps)
      .def_ro("epoch", &StepReport::epoch)
      .def_ro("loss", &StepReport::loss)
      .def_ro("grad_norm", &StepReport::grad_norm)
      .def_ro("learning_rate", &StepReport::learning_rate)
      .def_ro("loss_scale", &StepReport::loss_scale)
      .def_ro("seconds", &StepReport::seconds)
      .def_ro("tokens", &StepReport::tokens)
      .def_ro("tokens_per_second", &StepReport::tokens_per_second);

  nb::class_<Events>(module, "Events")
      .def(nb::init<>())
      .def_rw("on_step", &Events::on_step)
      .def_rw("on_log", &Events::on_log)
      .def_rw("on_evaluating", &Events::on_evaluating)
      .def_rw("on_evaluated", &Events::on_evaluated)
      .def_rw("on_save", &Events::on_save)
      .def_rw("should_stop", &Events::should_stop);

  nb::class_<OpTotal>(module, "OpTotal")
      .def_ro("op", &OpTotal::op)
      .def_ro("shape", &OpTotal::shape)
      .def_ro("stream", &OpTotal::stream)
      .def_ro("count", &OpTotal::count)
      .def_ro("seconds", &OpTotal::seconds)
      .def_ro("flops", &OpTotal::flops)
      .def_ro("bytes", &OpTotal::bytes);
  nb::class_<TraceSpan>(module, "TraceSpan")
      .def_ro("what", &TraceSpan::what)
      .def_ro("buffer", &TraceSpan::buffer)
      .def_ro("step", &TraceSpan::step)
      .def_ro("start", &TraceSpan::start);
  nb::class_<Profile>(module, "Profile")
      .def_prop_ro("origin", &Profile::origin)
      .def_prop_ro("steps", &Profile::steps)
      .def_prop_ro("seconds", &Profile::seconds)
      .def_prop_ro("spans", &Profile::spans)
      .def_prop_ro("trace_is_cut", &Profile::trace_is_cut)
      .def("totals", &Profile::totals)
      .def("span", &Profile::span);

  nb::class_<Session>(module, "Session")
      .def(nb::init<const Job&, const WeightSource&, const RunSettings&, const RankResources&,
                    const Checkpoint*>(),
           nb::arg("job"), nb::arg("weights"), nb::arg("settings"), nb::arg("seat"),
           nb::arg("resumed").none(), nb::keep_alive<1, 2>(), nb::keep_alive<1, 5>(), kUnlocked)
      .def("measured_bytes",
           [](const Session& session, Phase phase) { return session.meter().peak(phase); })
      .def_prop_ro("progress", &Session::progress)
      .def("start_profile", &Session::start_profile, nb::rv_policy::reference_internal)
      .def("load", &Session::load, kUnlocked)
      .def("save_model", &Session::save_model, kUnlocked)
      .def("save_checkpoint", &Session::save_checkpoint, kUnlocked)
      .def("judge_last_update", judge_last_update, kUnlocked)
      .def("evaluate", evaluate, kUnlocked)
      .def("train", train, nb::arg("sampler"), nb::arg("eval_rows").none(), nb::arg("events"),
           kUnlocked);
}

}  // namespace trimtab
