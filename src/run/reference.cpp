// The reference's log-probabilities of a run's rows. They are computed once, from the starting
// weights, and kept in each checkpoint and in the cache, so no second model is ever in memory.

#include <unistd.h>

#include <cmath>
#include <numeric>

#include "core/checksum.h"
#include "core/stopwatch.h"
#include "core/text.h"
#include "pretrained/identity.h"
#include "run/run.h"

namespace trimtab {
namespace {

constexpr double kSecondsBetweenWrites = 60;

std::string digest_of(const Json& facts) {
  const std::string text = to_line(facts);
  return hex(checksum(text.data(), std::ssize(text)));
}

/// Those that decide a model's numbers, but for the weights in its own files.
Json how_loaded(const Pretrained& model) {
  const ModelSettings& settings = model.settings();
  const bool has_frozen_weights = settings.frozen || model.adapter();
  const bool quantised = settings.quantisation != Quantisation::None;
  return {torch_name(has_frozen_weights ? model.frozen_dtype() : model.dtype()),
          settings.quantisation,
          quantised ? settings.saved_modules : Names{},
          model.vocabulary(),
          adapter_checksum(model),
          model.adapter_files() ? adapter_identity_of(model) : Json()};
}

/// The values as they lie in memory, and then their checksum.
void write_values(const Path& path, std::span<const double> values) {
  const auto bytes = static_cast<int64_t>(values.size_bytes());
  const std::uint64_t sum = checksum(values.data(), bytes);
  const File file = File::create(path);
  file.write(0, values.data(), bytes);
  file.write(bytes, &sum, sizeof sum);
  file.sync();
}

/// Fills in those that are unknown. A file that is missing or damaged knows none.
void read_values(const Path& path, std::span<double> values) try {
  const auto bytes = static_cast<int64_t>(values.size_bytes());
  std::vector<double> stored(values.size());
  std::uint64_t sum = 0;
  const File file = File::open(path);
  file.read(0, stored.data(), bytes);
  file.read(bytes, &sum, sizeof sum);
  if (sum != checksum(stored.data(), bytes)) return;
  std::ranges::transform(values, stored, values.begin(),
                         [](double own, double other) { return std::isnan(own) ? other : own; });
} catch (const Error&) {
  return;
}

std::string file_of(const char* split) { return cat(kReferencePrefix, split); }

}  // namespace

class Run::Reference {
 public:
  explicit Reference(Run& run) : run_(run), inputs_(run.inputs_), team_(run.team_) {
    if (run.sampler_) {
      const int64_t done = run.resumed_ ? run.resumed_->progress().step : 0;
      add("train", inputs_.train, rows_to_come(*run.sampler_, inputs_.settings, done), "data");
    }
    if (inputs_.eval.file) {
      RowList all(index_of(inputs_.eval.file->size()));
      std::iota(all.begin(), all.end(), 0);
      add("eval", inputs_.eval, std::move(all), "eval_data");
    }
  }

  void start_session() {
    const SavedRun* resumed = run_.resumed_.get();
    if (missing_ > 0 && inputs_.reference) compute_with_own_model();
    const bool from_start = missing_ > 0 && !inputs_.reference;
    if (from_start && resumed != nullptr && !same_start()) {
      unanimously([&] {
        throw InputError(cat(resumed->path().string(), " lacks the reference of ", missing_,
                             " rows; resume with the adapter that its run started from"));
      });
    }
    run_.start_session();
    if (!from_start) return;
    if (resumed != nullptr) run_.session_->load(inputs_.model->weights(), nullptr);
    compute(*run_.session_);
    if (resumed != nullptr) run_.restore(resumed->path());
  }

 private:
  struct Split {
    RowFile& file;
    RowList missing;
    Path cached;  ///< Empty for none.
  };

  [[nodiscard]] bool same_start() const {
    return run_.resumed_->part("first_adapter") == adapter_checksum(*inputs_.model);
  }

  /// With all that changes the rounding, so that a run gives the same bits without the cache.
  [[nodiscard]] Path cache_of(const Facts& rows) {
    if (model_.is_null()) {
      Pretrained& model = inputs_.reference ? *inputs_.reference : *inputs_.model;
      const bool known = !inputs_.reference && !run_.identity_.is_null();
      model_ = {known ? run_.identity_ : identity_of(model, inputs_.job.target.threads, team_),
                how_loaded(model)};
    }
    const std::optional<std::string>& folder = inputs_.job.machine.cache;
    if (!folder || field(model_.front(), "random_weights") == true) return {};
    const Job& job = run_.plan_->job();
    const Partition& partition = job.model.partition;
    const JobSettings& settings = job.settings;
    Json key{model_,
             field(rows, rows.contains("the eval data") ? "the eval data" : "the train data"),
             or_null(settings.objective.ld_alpha),
             settings.compute_dtype,
             settings.target.kernels,
             inputs_.job.machine.gpu_name,
             partition.tensor_ranks,
             partition.expert_ranks,
             partition.vocabulary_slices};
    const Mesh& mesh = settings.distribution.mesh;
    if (job.has_long_rows())
      key.push_back({job.choices.micro_batch_tokens, mesh.ranks, mesh.context_ranks});
    return Path(*folder) / "reference" / digest_of(key);
  }

  void add(const char* name, const Rows& rows, RowList wanted, const char* recorded_as) {
    Split split{*rows.file, std::move(wanted), cache_of(rows.facts)};
    const std::span<double> values = split.file.reference();
    const SavedRun* resumed = run_.resumed_.get();
    std::ranges::fill(values, team_.leads() ? NAN : 0);
    if (team_.leads()) {
      if (resumed != nullptr && same(resumed->part(recorded_as), rows.facts))
        read_values(resumed->path() / file_of(name), values);
      if (!split.cached.empty() && (resumed == nullptr || same_start()))
        read_values(split.cached, values);
    }
    const auto axes = communicators_of(team_, run_.plan_->job().program.mesh);
    if (const Communicator* all = axes[index_of(Axis::World)]) all->sum_on_host(values);
    std::erase_if(split.missing,
                  [&](int64_t row) { return !std::isnan(values[2 * index_of(row)]); });
    missing_ += std::ssize(split.missing);
    splits_.push_back(std::move(split));
  }

  void compute_with_own_model() {
    const Job& job = *run_.reference_job_;
    {
      const OffloadFiles files(job, team_, run_.plan_->request.nvme_path.value_or(""));
      Session session(job, inputs_.reference->weights(), inputs_.settings,
                      {communicators_of(team_, job.program.mesh), files.paths()}, nullptr,
                      inputs_.checks);
      compute(session);
    }
    team_.barrier();  // the job counts on that space
  }

  void compute(Session& session) {
    // Enough micro-batches at a time to fill most of them, and a long row for each context group.
    const Job& job = run_.plan_->job();
    const int64_t capacity = job.choices.micro_batch_tokens;
    const int ranks = job.program.mesh.size(Axis::Data);
    const int groups = ranks / job.program.mesh.size(Axis::Context);
    int64_t done = 0;
    for (const Split& split : splits_) {
      Stopwatch since_write;
      for (auto next = split.missing.begin(); next != split.missing.end();) {
        inputs_.on_reference(done, missing_);
        RowList rows;
        for (int64_t tokens = 0, long_rows = 0; next != split.missing.end(); ++next) {
          const int64_t length = split.file.length(*next);
          const bool has_idle_group = length > capacity && long_rows % groups != 0;
          if (tokens >= 8 * capacity * ranks && !has_idle_group) break;
          rows.push_back(*next);
          tokens += length;
          long_rows += length > capacity ? 1 : 0;
        }
        session.compute_reference(split.file, rows);
        require_finite(split.file, rows);
        done += std::ssize(rows);
        if (since_write.seconds() < kSecondsBetweenWrites && next != split.missing.end()) continue;
        keep(split);
        since_write = {};
      }
    }
    inputs_.on_reference(done, missing_);
  }

  static void require_finite(const RowFile& file, const RowList& rows) {
    for (const int64_t row : rows) {
      const std::span<const double> own = file.reference().subspan(2 * index_of(row), 2);
      if (std::isfinite(own[0] + own[1])) continue;
      unanimously([] {
        throw Error(
            "the reference's log-probabilities are not finite; check its weights for NaN and "
            "infinity, and with fp16, use bf16");
      });
    }
  }

  void keep(const Split& split) const {
    if (!team_.leads() || split.cached.empty()) return;
    const Path own = cat(split.cached.string(), ".", getpid());
    try {
      std::filesystem::create_directories(own.parent_path());
      write_values(own, split.file.reference());
      std::filesystem::rename(own, split.cached);
    } catch (const std::runtime_error&) {
      std::error_code ignored;
      std::filesystem::remove(own, ignored);  // the next run computes it again
    }
  }

  Run& run_;
  const RunInputs& inputs_;
  const Team& team_;
  Json model_;
  std::vector<Split> splits_;
  int64_t missing_ = 0;
};

Facts Run::reference_facts() {
  Facts facts = Json::object();
  if (const std::optional<double> alpha = inputs_.job.objective.ld_alpha)
    facts["ld_alpha"] = *alpha;
  if (const std::shared_ptr<Pretrained>& model = inputs_.reference; model && inputs_.train.file) {
    const Facts weights = without_config(identity_of(*model, inputs_.job.target.threads, team_));
    facts["the reference's checksum"] = digest_of({weights, adapter_checksum(*model)});
  }
  return facts;
}

void Run::start_with_reference() { Reference(*this).start_session(); }

void Run::write_reference(const Path& checkpoint) const {
  for (const auto& [name, rows] : {std::pair{"train", &inputs_.train}, {"eval", &inputs_.eval}}) {
    if (rows->file && !rows->file->reference().empty())
      write_values(checkpoint / file_of(name), rows->file->reference());
  }
}

}  // namespace trimtab
