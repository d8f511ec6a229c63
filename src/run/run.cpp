// A run's folder, and what it saves there.

#include "run/run.h"

#include <c10/util/ScopeExit.h>

#include <cmath>
#include <ranges>

#include "core/text.h"
#include "train/errors.h"

namespace trimtab {

Run::Run(const std::optional<OutputSettings>& output, Team team, Console console)
    : output_(output.value_or(OutputSettings{})),
      team_(std::move(team)),
      console_(std::move(console)) {
  if (!output) return;
  folder_ = std::make_unique<OutputFolder>(output_.folder, console_);
  for (const Json& path : team_.from_leader([&] { return find_checkpoints(); }))
    checkpoints_.emplace_back(path.get<std::string>());
}

Json Run::find_checkpoints() {
  // Claimed before looking: the run that is resumed may still be saving.
  if (output_.resume && is_writable_folder(folder_->path())) folder_->claim();
  std::vector<Path> paths;
  if (output_.checkpoint) {
    paths.emplace_back(*output_.checkpoint);
  } else if (output_.resume) {
    const auto own = folder_->checkpoints();
    for (const auto& [step, path] : own | std::views::reverse) paths.push_back(path);
  }
  Json absolute = Json::array();
  for (Path& path : paths) {
    path = std::filesystem::absolute(path);
    while (path.has_relative_path() && (!path.has_filename() || path.filename() == "."))
      path = path.parent_path();
    absolute.push_back(path.string());
  }
  folder_->check_for_run(
      output_.resume, paths.empty() ? std::optional<Path>() : absolute.front().get<std::string>());
  if (output_.checkpoint && !is_folder(paths.front())) SavedRun{paths.front()};  // which refuses it
  if (output_.resume && paths.empty()) {
    console_(Severity::Note,
             cat(output_.folder, " has no checkpoint yet, so the run starts from step 1"));
  }
  return absolute;
}

std::unique_ptr<SavedRun> Run::to_resume() const {
  for (const Path& path : checkpoints_) {
    if (auto found = try_saved_run(path)) return found;  // `prepare` reports the others
  }
  return nullptr;
}

Json evaluation_metrics(const Means& means, const ObjectiveSettings& objective) {
  const double loss = means.at(kLoss).value();
  Json metrics{{"eval_loss", loss}};
  // JSON has no infinity.
  if (objective.kind == ObjectiveKind::Sft)
    metrics["eval_perplexity"] = loss < 700 ? Json(std::exp(loss)) : Json();
  for (const auto& [name, mean] : means) metrics["eval_" + name] = mean.value();
  return metrics;
}

Json Run::evaluate(const std::function<void(int64_t, int64_t)>& on_batch) {
  const RowFile& rows = *inputs_.eval.file;
  int64_t rows_done = 0;
  const auto go_on = [&](int64_t done) {
    on_batch(rows_done = done, rows.size());
    return true;
  };
  // Within long rows too, so that the front can end it there.
  session_->set_watch([&](double /*done*/, double /*seconds*/) { return !go_on(rows_done); });
  const auto unwatch = c10::make_scope_exit([&] { session_->set_watch(nullptr); });
  return evaluation_metrics(trimtab::evaluate(*session_, rows, go_on).value_or(Means{}),
                            inputs_.job.objective);
}

void Run::generate(const Generation& generation, const OnToken& on_token) {
  trimtab::generate(*session_, generation, stop_ids_of(*inputs_.model, inputs_.save.stop_ids),
                    on_token);
}

void Run::write_together(const std::function<void(const OutputFolder::Writer&)>& publish,
                         const OutputFolder::Writer& write) const {
  const auto with_all = [&](const Path& own) {
    const auto path = [&] { return std::filesystem::absolute(own).string(); };
    write(team_.from_leader(path).get<std::string>());
  };
  team_.leads() ? publish(with_all) : with_all({});
}

void Run::write_model(const Path& folder, bool with_weights) {
  if (team_.leads()) saver_->write_documents(folder, step());
  if (with_weights) session_->save_model(folder, saver_->format());
}

void Run::save_model(const Path& folder) { write_model(folder, /*with_weights=*/true); }

std::optional<std::string> Run::save_checkpoint() {
  if (team_.from_leader([&] { return folder_->checkpoints().contains(step()); }) == true) return {};
  try {
    as_engines_errors([&] {
      write_together([&](const auto& write) { folder_->add_checkpoint(step(), write); },
                     [&](const Path& folder) {
                       write_model(folder, saver_->saves_adapter());
                       if (const auto& unchanged = saver_->format().unchanged;
                           team_.leads() && !unchanged.empty())
                         write_unchanged(folder / kUnchangedName, unchanged);
                       if (team_.leads()) write_reference(folder);
                       session_->save_checkpoint(folder, to_line(job_));
                     });
    });
  } catch (const CommunicationError&) {
    throw;
  } catch (const Error& error) {
    throw Error(cat("checkpoint-", step(), " could not be saved: ", error.what(),
                    ". Earlier checkpoints are whole; mend that, and go on with "
                    "--resume_from_checkpoint true"));
  }
  return team_.from_leader([&] { return (folder_->path() / cat("checkpoint-", step())).string(); });
}

void Run::restore(const std::string& checkpoint) {
  const Checkpoint state(checkpoint);
  team_.sharing_damage([&] { session_->load(inputs_.model->weights(), &state); });
}

void Run::add_files(const std::function<void(const std::string&)>& write) {
  write_together([&](const auto& all) { folder_->add_files(all); }, write);
}

/// The arenas are held through all phases, so each is planned at the whole job's peak.
Json Run::memory_record() const {
  const bool on_cpu = plan_->request.target.device == Device::Cpu;
  int64_t peak = on_cpu ? resident_memory().peak : 0;
  Json phases;
  for (const Phase phase : plan_->job().program.phases()) {
    const int64_t measured = own_memory_->of(session_->meter().peak(phase));
    if (!on_cpu) peak = std::max(peak, measured);
    phases[name_of(phase)] = {
        {"planned_bytes", plan_->peak_bytes()},
        {"measured_bytes", measured},
        {"device_bytes", plan_->job().plan.phases[index_of(phase)].device_bytes()}};
  }
  return {{"rank", team_.rank},
          {"planned_bytes", plan_->peak_bytes()},
          {"measured_bytes", peak},
          {"phases", phases}};
}

void Run::close() noexcept {
  if (!folder_) return;
  const std::scoped_lock guard(closing_);
  try {
    if (wrote_records_.exchange(false)) {
      if (loaded_ && step() > 0) {
        folder_->record("memory.json",
                        {{"ranks", memory_.empty() ? Json::array({memory_record()}) : memory_}});
      } else {
        folder_->abandon();
      }
    }
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): it must not hide the reason
  }
  folder_->release();
}

}  // namespace trimtab
