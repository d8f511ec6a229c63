#pragma once

#include "checkpoint/checkpoint.h"
#include "fit/request.h"
#include "pretrained/pretrained.h"

namespace trimtab {

/// A checkpoint, with what it records of its job.
class SavedRun {
 public:
  /// Checks all that can be checked without reading the tensors or the other files.
  explicit SavedRun(const Path& path);

  [[nodiscard]] const Path& path() const { return path_; }
  [[nodiscard]] const Checkpoint& state() const { return state_; }
  [[nodiscard]] const Progress& progress() const { return state_.manifest().progress; }
  [[nodiscard]] const Json& job() const { return job_; }
  [[nodiscard]] const Json& part(std::string_view name) const { return field(job_, name); }
  /// Those know their model by samples of its tensors, and read some rows otherwise.
  [[nodiscard]] bool is_of_first_release() const { return !job_.contains("first_reading"); }

  /// These throw an InputError that names the first fact that differs.
  void require_same(std::string_view name, const Facts& facts, const char* advice) const;
  /// `facts` lack the config if a script has loaded the model.
  void require_same_model(Pretrained& model, const Facts& facts) const;

  /// Its plan's choices for what the request leaves open, if all that the request fixes is the
  /// same. Others would change the rounding.
  [[nodiscard]] Json choices(const JobRequest& request, int64_t longest_row) const;
  /// A run may change its recipe as it resumes, and is told that it has.
  void note_changes(const Json& settings, const Console& console) const;

 private:
  Path path_;
  Checkpoint state_;
  Json job_;
};

/// None if it cannot be read.
std::unique_ptr<SavedRun> try_saved_run(const Path& path);

/// The best checkpoint of a job. A folder of that name counts only if it is that job's.
std::optional<std::string> find_best(const Progress& progress, const Json& job, const Path& output);

}  // namespace trimtab
