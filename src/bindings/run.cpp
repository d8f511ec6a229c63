#include "run/run.h"

#include "bindings/bindings.h"

namespace trimtab {
namespace {

void bind_inputs(nb::module_& module) {
  nb::class_<OutputSettings>(module, "OutputSettings")
      .def(nb::init<std::string>())
      .def_rw("resume", &OutputSettings::resume)
      .def_rw("checkpoint", &OutputSettings::checkpoint)
      .def_rw("checkpoint_limit", &OutputSettings::checkpoint_limit)
      .def_rw("logs_first_step", &OutputSettings::logs_first_step)
      .def_rw("logs_times", &OutputSettings::logs_times);

  nb::class_<Rows>(module, "Rows")
      .def_rw("facts", &Rows::facts)
      .def("open", &Rows::open, kUnlocked);

  nb::class_<Checks>(module, "Checks")
      .def_rw("poison", &Checks::poison)
      .def_rw("stream_order", &Checks::stream_order);

  nb::class_<Sampling>(module, "Sampling").def(nb::init<int64_t, double, int64_t, double>());
  nb::class_<Generation>(module, "Generation")
      .def(nb::init<std::vector<Tokens>, Sampling, int64_t>());
  nb::enum_<Stop>(module, "Stop")
      .value("not_yet", Stop::NotYet)
      .value("eos", Stop::Eos)
      .value("length", Stop::Length);

  nb::class_<RunInputs>(module, "RunInputs")
      .def(nb::init<>())
      .def_rw("model", &RunInputs::model)
      .def_rw("job", &RunInputs::job)
      .def_rw("settings", &RunInputs::settings)
      .def_rw("save", &RunInputs::save)
      .def_rw("train", &RunInputs::train)
      .def_rw("eval", &RunInputs::eval)
      .def_rw("reference", &RunInputs::reference)
      .def("lengths", &RunInputs::lengths)
      .def_rw("on_reference", &RunInputs::on_reference)
      .def_rw("reading", &RunInputs::reading)
      .def_rw("checks", &RunInputs::checks)
      .def_rw("samples", &RunInputs::samples)
      .def_rw("on_plan", &RunInputs::on_plan)
      .def_rw("settings_record", &RunInputs::settings_record);
}

void bind_progress(nb::module_& module) {
  nb::class_<StepTimes>(module, "StepTimes")
      .def_ro("forward_backward", &StepTimes::forward_backward)
      .def_ro("reduce", &StepTimes::reduce)
      .def_ro("update", &StepTimes::update)
      .def_ro("waiting", &StepTimes::waiting);

  nb::class_<StepReport>(module, "StepReport")
      .def_ro("step", &StepReport::step)
      .def_ro("total_steps", &StepReport::total_steps)
      .def_ro("loss", &StepReport::loss)
      .def_ro("grad_norm", &StepReport::grad_norm)
      .def_ro("aux_loss", &StepReport::aux_loss)
      .def_ro("loss_scale", &StepReport::loss_scale)
      .def_ro("seconds", &StepReport::seconds)
      .def_ro("tokens", &StepReport::tokens)
      .def_ro("tokens_per_second", &StepReport::tokens_per_second);

  nb::class_<Requests>(module, "Requests").def(nb::init<bool, bool, bool>());

  nb::class_<Listener>(module, "Listener")
      .def(nb::init<>())
      .def_rw("on_start", &Listener::on_start)
      .def_rw("on_step", &Listener::on_step)
      .def_rw("on_log", &Listener::on_log)
      .def_rw("on_working", &Listener::on_working)
      .def_rw("on_evaluating", &Listener::on_evaluating)
      .def_rw("on_evaluated", &Listener::on_evaluated)
      .def_rw("on_samples", &Listener::on_samples)
      .def_rw("on_save", &Listener::on_save)
      .def_rw("stop_reason", &Listener::stop_reason)
      .def_rw("requests", &Listener::requests)
      .def_rw("after_epoch", &Listener::after_epoch)
      .def_rw("before_step", &Listener::before_step);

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
}

}  // namespace

void bind_run(nb::module_& module) {
  bind_inputs(module);
  bind_progress(module);

  nb::class_<OwnMemory>(module, "OwnMemory").def("now", &OwnMemory::now);

  nb::class_<OutputFolder>(module, "OutputFolder")
      .def(nb::init<Path>())
      .def("check_for_run", &OutputFolder::check_for_run)
      .def("check_for_result", &OutputFolder::check_for_result);

  nb::class_<SavedRun>(module, "SavedRun")
      .def(nb::init<const Path&>(), kUnlocked)
      .def_prop_ro("path", &SavedRun::path)
      .def_prop_ro("job", &SavedRun::job)
      .def_prop_ro("is_of_first_release", &SavedRun::is_of_first_release)
      .def("verify_documents", [](const SavedRun& saved) { saved.state().verify_documents(); });

  nb::class_<Run>(module, "Run")
      .def(nb::init<std::optional<OutputSettings>, Team, Console>(), kUnlocked)
      .def("to_resume", &Run::to_resume, kUnlocked,
           nb::sig("def to_resume(self) -> SavedRun | None"))
      .def("prepare", &Run::prepare, kUnlocked)
      .def("load", &Run::load, kUnlocked)
      .def("train", &Run::train, kUnlocked)
      .def("evaluate", &Run::evaluate, kUnlocked)
      .def("generate", &Run::generate, kUnlocked)
      .def("save_checkpoint", &Run::save_checkpoint, kUnlocked)
      .def("restore", &Run::restore, kUnlocked)
      .def("add_files", &Run::add_files, kUnlocked)
      .def("start_profile", &Run::start_profile, nb::rv_policy::reference_internal)
      .def("close", &Run::close, kUnlocked)
      .def_prop_ro("peak_bytes", [](const Run& run) { return run.plan().peak_bytes(); })
      .def_prop_ro("step", &Run::step)
      .def_prop_ro("own_memory", [](const Run& run) { return OwnMemory(run.plan().request); })
      .def_prop_ro("memory", &Run::memory);
}

}  // namespace trimtab
