#pragma once

#include <map>
#include <mutex>

#include "core/console.h"
#include "core/folder.h"
#include "core/json.h"

namespace trimtab {

inline constexpr const char* kMetrics = "metrics.jsonl";
inline constexpr const char* kSamples = "samples.jsonl";

/// A run's output folder. What has its final name in it is always whole. Another thread may
/// `record`, `abandon` and `release` while one is at work.
class OutputFolder {
 public:
  /// Fills an empty folder.
  using Writer = std::function<void(const Path&)>;

  explicit OutputFolder(Path path, Console console = to_standard_error);
  OutputFolder(const OutputFolder&) = delete;
  OutputFolder& operator=(const OutputFolder&) = delete;
  ~OutputFolder() { release(); }

  [[nodiscard]] const Path& path() const { return path_; }
  /// By step.
  [[nodiscard]] std::map<int64_t, Path> checkpoints() const;
  /// The step of the last from which a later step went well; 0 for none.
  [[nodiscard]] int64_t sound_checkpoint(int64_t sound_step) const;

  /// These make sure that the folder can be used, and touch nothing. It has to hold no run, unless
  /// the `checkpoint` that is resumed is its own. A run that is `resuming` may also take over from
  /// one that left only records.
  void check_for_run(bool resuming, const std::optional<Path>& checkpoint) const;
  void check_for_result() const;

  /// Keeps other runs out until `release`, or until this process ends in any way.
  void claim();
  void release() noexcept;

  /// Writes a run's first records, and holds on to those that are here.
  void begin(const Json& settings, const Json& plan);
  void record(const std::string& name, const Json& content) const;
  void log(const Json& line, const char* name = kMetrics) const;
  /// A run that trained nothing leaves the records as they were, and blocks no later run.
  void abandon();
  /// Takes the folder back to just after `step`, whose evaluation may be yet to come. All that is
  /// of a later step moves to a folder of its own. So does the final model if the run
  /// `forgets_best`, as that may be the last copy of the best.
  void rewind(int64_t step, bool evaluated, bool forgets_best);

  void add_checkpoint(int64_t step, const Writer& write) const;
  /// The file by which a loader finds the weights is the first to go, and the last to come.
  void add_model(const Writer& write) const;
  void add_files(const Writer& write) const;
  /// Removes the oldest beyond `limit`, but never the newest, the best or the last sound.
  void prune(std::optional<int64_t> limit, int64_t best_step, int64_t sound_step) const;

 private:
  void require_writable() const;
  void require_none(bool of_records, const char* other_way) const;
  [[nodiscard]] std::vector<Path> model_after(int64_t step) const;
  void in_partial(const Writer& body) const;
  void remove_partial() const;
  void replace(const Path& name, std::string_view content) const;

  Path path_;
  Console console_;
  std::mutex mutex_;
  std::unique_ptr<File> lock_;
  std::map<std::string, std::string> earlier_;  ///< The records that were here, until `rewind`.
};

/// Saves a model or adapter into a folder that holds no other, and has room for `bytes`.
void save_result(const Path& folder, int64_t bytes, const OutputFolder::Writer& write);

/// Throws OutOfMemory unless the disk of that folder has room.
void require_room(const Path& folder, int64_t bytes, const std::string& what,
                  const std::string& advice = "");

}  // namespace trimtab
