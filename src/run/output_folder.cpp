#include "run/output_folder.h"

#include <sys/file.h>

#include <charconv>
#include <cstdlib>
#include <thread>

#include "core/text.h"
#include "pretrained/files.h"
#include "trimtab/error.h"

namespace trimtab {
namespace {

namespace fs = std::filesystem;

constexpr std::array kRecords{"plan.json", kMetrics, kSamples, "memory.json",
                              "training_config.json"};

bool is_entry(const Path& path) {
  return std::ranges::count(file_name::kEntries, path.filename()) > 0;
}

Path new_folder(const Path& parent, const char* prefix) {
  std::string path = parent / cat(prefix, "XXXXXXXX");
  if (mkdtemp(path.data()) == nullptr)
    throw fs::filesystem_error("", parent, {errno, std::generic_category()});
  return path;
}

void move_file(const Path& from, const Path& to) {
  fs::create_directories(to.parent_path());
  fs::rename(from, to);
}

/// For what must not hide, or cost, something that matters more.
void if_possible(const std::function<void()>& body) {
  try {
    body();
  } catch (const std::runtime_error&) {
    return;
  }
}

}  // namespace

OutputFolder::OutputFolder(Path path, Console console)
    : path_(std::move(path)), console_(std::move(console)) {}

std::map<int64_t, Path> OutputFolder::checkpoints() const {
  std::map<int64_t, Path> found;
  for (const Path& path : glob(path_, "checkpoint-[1-9]*")) {
    const std::string name = path.filename();
    int64_t step = 0;
    std::from_chars(name.data() + name.find('-') + 1, name.data() + name.size(), step);
    if (name == cat("checkpoint-", step)) found[step] = path;
  }
  return found;
}

int64_t OutputFolder::sound_checkpoint(int64_t sound_step) const {
  const auto all = checkpoints();
  const auto later = all.upper_bound(sound_step);
  return later == all.begin() ? 0 : std::prev(later)->first;
}

void OutputFolder::require_writable() const {
  const Path existing = nearest_existing(path_);
  if (is_writable_folder(existing)) return;
  throw InputError(cat("output_dir cannot be ", path_.string(), ": ", existing.string(),
                       is_folder(existing) ? " is not writable" : " is a file"));
}

void OutputFolder::require_none(bool of_records, const char* other_way) const {
  const auto refuse = [&](const auto& patterns) {
    for (const char* pattern : patterns) {
      const std::vector<Path> found = glob(path_, pattern);
      if (found.empty()) continue;
      throw InputError(cat(path_.string(), " holds another run or model (",
                           found.front().filename().string(), "); choose another output_dir",
                           other_way, ", or move that one away"));
    }
  };
  if (of_records) refuse(kRecords);
  refuse(std::array{"checkpoint-*"});
  refuse(file_name::kSaved);
  refuse(file_name::kPickledEntries);
}

void OutputFolder::check_for_run(bool resuming, const std::optional<Path>& checkpoint) const {
  require_writable();
  if (checkpoint && is_same_place(checkpoint->parent_path(), path_)) return;
  const bool could_resume = !resuming && !checkpoints().empty();
  require_none(!resuming, could_resume ? ", go on with --resume_from_checkpoint true" : "");
}

void OutputFolder::check_for_result() const {
  require_writable();
  require_none(/*of_records=*/true, "");
}

void OutputFolder::claim() {
  const std::scoped_lock guard(mutex_);
  if (lock_) return;
  std::error_code error;
  fs::create_directories(path_, error);
  if (error) throw InputError(cat("output_dir cannot be ", path_.string(), ": ", error.message()));
  auto folder = std::make_unique<File>(File::open(path_));
  // The ranks of a run that was just killed may take a moment. Some file systems have no locks.
  for (int tries = 0;
       flock(folder->descriptor(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK;) {
    if (++tries == 50) {
      throw InputError(cat("another run is writing to ", path_.string(),
                           "; wait, or choose another output_dir"));
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(100));
  }
  lock_ = std::move(folder);
  remove_partial();
}

void OutputFolder::release() noexcept {
  const std::scoped_lock guard(mutex_);
  if (lock_) if_possible([&] { remove_partial(); });
  lock_.reset();
}

void OutputFolder::begin(const Json& settings, const Json& plan) {
  const std::scoped_lock guard(mutex_);
  if (earlier_.empty()) {
    for (const char* name : kRecords) {
      if (fs::is_regular_file(path_ / name)) earlier_[name] = read_file(path_ / name);
    }
  }
  record("training_config.json", settings);
  record("plan.json", plan);
}

void OutputFolder::record(const std::string& name, const Json& content) const {
  replace(name, to_document(content));
}

void OutputFolder::log(const Json& line, const char* name) const {
  const Path path = path_ / name;
  const File file = is_present(path) ? File::update(path) : File::create(path);
  const std::string text = to_line(line) + "\n";
  file.write(file.size(), text.data(), std::ssize(text));
}

void OutputFolder::abandon() {
  const std::scoped_lock guard(mutex_);
  for (const char* name : kRecords) {
    if_possible([&] {
      if (earlier_.contains(name)) {
        replace(name, earlier_[name]);
      } else if (checkpoints().empty()) {
        fs::remove(path_ / name);
      }
    });
  }
}

void OutputFolder::rewind(int64_t step, bool evaluated, bool forgets_best) {
  const std::scoped_lock guard(mutex_);
  int64_t dropped = 0;
  const auto kept_of = [&](const char* name) {
    std::string kept;
    std::istringstream lines(earlier_.contains(name) ? earlier_[name] : "");
    for (std::string line; std::getline(lines, line);) {
      const Json entry = parse_json(line);
      if (!field(entry, "step").is_number()) continue;  // cut off by a crash
      const int64_t of_step = field(entry, "step");
      const bool of_evaluation = entry.contains("eval_loss") || entry.contains("output_ids");
      if (of_step < step || (of_step == step && (evaluated || !of_evaluation))) kept += line + "\n";
      if (of_step > step) ++dropped;
    }
    return kept;
  };
  const std::string kept = kept_of(kMetrics);
  auto later = checkpoints();
  later.erase(later.begin(), later.upper_bound(step));
  std::vector<Path> moved = model_after(forgets_best ? -1 : step);
  std::vector<std::string> names(moved.empty() ? 0 : 1, "the saved model");
  // The newest first and the metrics last, so that a crash leaves a consistent run.
  const auto model_files = std::ssize(moved);
  for (const auto& [number, path] : later) {
    moved.insert(moved.begin() + model_files, path);
    names.push_back(path.filename());
  }
  if (dropped > 0)
    names.push_back(cat(count_text(dropped), dropped > 1 ? " lines" : " line", " of metrics"));
  if (!names.empty()) {
    const Path aside = new_folder(path_, "set-aside-");
    for (const auto& [name, content] : earlier_) replace(aside.filename() / name, content);
    for (const Path& path : moved) move_file(path, aside / path.lexically_relative(path_));
    sync_path(aside);
    sync_path(path_);
    console_(Severity::Note,
             cat("moved to ", aside.string(), ", as the run would replace them: ", join(names)));
  }
  if (earlier_.contains(kSamples)) replace(kSamples, kept_of(kSamples));
  replace(kMetrics, kept);
  earlier_.clear();
}

/// The files of the final model, unless it is known to be of that step or an earlier one.
std::vector<Path> OutputFolder::model_after(int64_t step) const {
  const auto has = [&](const char* name) { return is_present(path_ / name); };
  Json saved;
  if_possible([&] { saved = field(read_json(path_ / file_name::kProvenance), "step"); });
  if (std::ranges::none_of(file_name::kEntries, has) || (saved.is_number() && saved <= step))
    return {};
  std::vector<Path> paths;
  for (const char* pattern : file_name::kSaved)
    std::ranges::copy(glob(path_, pattern), std::back_inserter(paths));
  std::ranges::stable_partition(paths, is_entry);
  return paths;
}

void OutputFolder::add_checkpoint(int64_t step, const Writer& write) const {
  in_partial([&](const Path& folder) {
    write(folder);
    sync_path(folder);
    if_possible([&] { sync_path(path_ / kMetrics); });
    fs::rename(folder, path_ / cat("checkpoint-", step));
    sync_path(path_);
  });
}

void OutputFolder::add_model(const Writer& write) const {
  in_partial([&](const Path& folder) {
    write(folder);
    if (!is_present(folder / file_name::kAdapterWeights)) {  // an earlier end may have other shards
      for (const char* name : {file_name::kIndex, file_name::kWeights, "model-*-of-*.safetensors"})
        for (const Path& path : glob(path_, name)) fs::remove(path);
    }
    std::vector<Path> files;
    for (const auto& entry : fs::recursive_directory_iterator(folder)) {
      if (entry.is_regular_file()) files.push_back(entry.path());
    }
    std::ranges::stable_partition(files, std::not_fn(is_entry));
    for (const Path& path : files) move_file(path, path_ / path.lexically_relative(folder));
    sync_path(path_);
  });
}

void OutputFolder::add_files(const Writer& write) const {
  in_partial([&](const Path& folder) {
    write(folder);
    for (const Path& path : glob(folder, "*")) fs::rename(path, path_ / path.filename());
  });
}

void OutputFolder::prune(std::optional<int64_t> limit, int64_t best_step,
                         int64_t sound_step) const {
  const auto all = checkpoints();
  const int64_t sound = sound_checkpoint(sound_step);
  int64_t excess = std::ssize(all) - limit.value_or(std::ssize(all));
  for (const auto& checkpoint : all) {
    const int64_t step = checkpoint.first;
    if (step == best_step || step == sound || step == all.rbegin()->first || excess-- <= 0)
      continue;
    in_partial([&](const Path& doomed) { fs::rename(checkpoint.second, doomed / "checkpoint"); });
  }
}

void OutputFolder::in_partial(const Writer& body) const {
  const Path parent = new_folder(path_, ".partial-");
  std::error_code ignored;
  try {
    fs::create_directory(parent / "files");
    body(parent / "files");
  } catch (...) {
    fs::remove_all(parent, ignored);
    throw;
  }
  fs::remove_all(parent, ignored);
}

void OutputFolder::remove_partial() const {
  for (const Path& folder : glob(path_, ".partial-*")) {
    // Renamed first: another thread may be about to publish what is in it.
    const Path doomed = folder.string() + "-removed";
    std::error_code ignored;
    fs::rename(folder, doomed, ignored);
    fs::remove_all(doomed, ignored);
  }
}

void OutputFolder::replace(const Path& name, std::string_view content) const {
  in_partial([&](const Path& folder) {
    write_file(folder / name.filename(), content);
    fs::rename(folder / name.filename(), path_ / name);
  });
}

void save_result(const Path& folder, int64_t bytes, const OutputFolder::Writer& write) {
  OutputFolder output(folder);
  output.check_for_result();
  require_room(folder, bytes, "the export");
  output.claim();
  output.add_model(write);
}

void require_room(const Path& folder, int64_t bytes, const std::string& what,
                  const std::string& advice) {
  const int64_t free = free_bytes(nearest_existing(folder));
  if (bytes <= free) return;
  throw OutOfMemory(cat(what, " will need ", size_text(bytes), " in ", folder.string(), ", but ",
                        size_text(free), " is free; make room or choose another output_dir",
                        advice));
}

}  // namespace trimtab
