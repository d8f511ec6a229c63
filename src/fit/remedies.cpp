#include "fit/remedies.h"

#include <bit>

#include "core/text.h"

namespace trimtab {
namespace {

constexpr int64_t kMiB = 1024 * 1024;
constexpr int kShortestPower = 6;  // of two, in tokens
constexpr int kGpusOfANode = 8;

/// New values of settings, by the names of their flags.
using Changes = Json;
using Trials = std::vector<Changes>;

Remedy remedy_of(const Changes& changes) {
  const Names keeping{"device_memory", "host_memory",    "nvme_path",
                      "nnodes",        "nproc_per_node", "total_train_batch_size"};
  Remedy remedy;
  Names flags;
  for (const auto& [name, value] : changes.items()) {
    std::string word = value.is_string() ? value.get<std::string>() : value.dump();
    if (name.ends_with("_memory")) word = cat(value.get<int64_t>() / kMiB, "MiB");
    flags.push_back(cat("--", name, " ", word));
    if (!contains(keeping, name) && !contains(LayoutSettings{}.open(), name))
      remedy.changes_result = true;
  }
  remedy.flags = join(flags, " ");
  return remedy;
}

class Search {
 public:
  Search(const Plan& closest, const Pretrained& model)
      : closest_(closest),
        request_(closest.request),
        model_(model),
        fixed_(request_.layout.fixed()) {}

  std::vector<Remedy> run() && {
    for (const Changes& changes : layouts(Json::object())) add_first(Trials(1, changes));
    add_first(more_ranks());
    add_first(methods());
    add_longest_rows();
    for (const Changes& method : methods()) {  // else two kinds of change together
      if (found_.empty()) add_first(layouts(method));
    }
    add_first(larger_budgets());
    std::ranges::stable_sort(found_, {}, &Remedy::changes_result);
    return std::move(found_);
  }

 private:
  /// With these changes, and the `freed` settings left out, if the job then fits.
  [[nodiscard]] std::optional<Plan> plan(const Changes& changes, const Names& freed = {},
                                         bool fastest = false) const {
    JobRequest request = request_;
    Lengths lengths = closest_.lengths;
    Site site = closest_.site;
    Json layout = merged(request.layout.to_json(), changes);
    for (const std::string& name : freed) layout.erase(name);
    request.layout = LayoutSettings::of(layout);
    request.nodes = changes.value("nnodes", request.nodes);
    request.ranks_per_node = changes.value("nproc_per_node", request.ranks_per_node);
    site.budget.overhead.ranks_per_node = request.ranks_per_node;
    if (request_.ranks() == 1 && request.ranks() > 1)  // so no communicator has been measured
      site.budget.overhead.communicator_bytes = kCommunicatorBytes;
    if (changes.contains("bf16")) request.compute_dtype = DType::BF16;
    if (changes.contains("fp16")) request.compute_dtype = DType::F16;
    if (changes.contains("max_length")) {
      lengths = lengths.cut_to(changes.at("max_length"));
      if (request.bin_tokens > 0) request.bin_tokens = lengths.longest;
    }
    for (Limit& limit : site.budget.limits) limit.bytes = changes.value(limit.name, limit.bytes);
    if (changes.contains("nvme_path")) {
      request.nvme_path = ".";
      if (site.budget.find(limit_name::kFreeMemory) != nullptr)  // the plan is for this machine
        site.budget.set({Limit::Of::Disk, limit_name::kFreeDisk, free_bytes(".")});
    }
    try {
      const bool lora = changes.contains("use_peft");
      const bool nf4 = changes.contains("load_in_4bit");
      auto found = lora || nf4 ? search(request, model_.with(lora, nf4), lengths, site, !fastest)
                               : search(request, model_, lengths, site, !fastest);
      if (found && found->fits()) return found;
    } catch (const InputError&) {
      return {};  // such as a method that the model cannot take
    }
    return {};
  }

  void add_first(const Trials& trials) {
    for (const Changes& changes : trials) {
      if (!plan(changes)) continue;
      Remedy remedy = remedy_of(changes);
      if (std::ranges::count(found_, remedy.flags, &Remedy::flags) == 0)
        found_.push_back(std::move(remedy));
      return;
    }
  }

  /// Lets auto-fit have one given setting, or else all of them, or else a disk too.
  [[nodiscard]] Trials layouts(const Changes& method) const {
    for (const bool disk : {false, true}) {
      if (disk && request_.nvme_path) break;
      const Changes extra = disk ? merged(method, {{"nvme_path", "."}}) : method;
      if ((fixed_.empty() && extra.empty()) || !plan(extra, fixed_)) continue;
      std::vector<Names> enough;
      if (disk && plan(extra)) {
        enough.emplace_back();
      } else {
        for (const std::string& name : fixed_) {
          if (plan(extra, {name})) enough.push_back({name});
        }
      }
      if (enough.empty()) enough.push_back(fixed_);
      Trials trials;
      for (const Names& freed : enough) {
        if (const std::optional<Plan> found = plan(extra, freed, /*fastest=*/true))
          trials.push_back(merged(differences(*found, freed), extra));
      }
      return trials;
    }
    return {};
  }

  [[nodiscard]] Changes differences(const Plan& found, const Names& freed) const {
    const Json given = request_.layout.to_json();
    const Json layout = found.layout();
    Changes changes = Json::object();
    for (const auto& [name, value] : layout.items()) {
      if ((contains(freed, name) && value != field(given, name)) || value == "nvme")
        changes[name] = value;
    }
    const int tensor = found.choice().distribution.mesh.tensor_ranks;
    if (!changes.empty() && tensor != request_.layout.tensor_ranks.value_or(1)) {
      changes["tensor_parallel_size"] = tensor;  // a stage that is given might rule it out
      changes["total_train_batch_size"] = request_.rows_per_step;
    }
    if (changes.contains("context_parallel_size"))
      changes["total_train_batch_size"] = request_.rows_per_step;
    return changes;
  }

  [[nodiscard]] Trials more_ranks() const {
    Trials trials;
    if (request_.target.device != Device::Cuda) return trials;
    for (const int factor : {2, 4, 8}) {
      const int ranks = factor * request_.ranks();
      int local = request_.ranks_per_node;
      if (request_.nodes == 1 && kGpusOfANode % local == 0) local = std::min(ranks, kGpusOfANode);
      Changes& changes = trials.emplace_back();
      if (local != request_.ranks_per_node) changes["nproc_per_node"] = local;
      if (ranks / local != request_.nodes) changes["nnodes"] = ranks / local;
      changes["total_train_batch_size"] = request_.rows_per_step;
    }
    return trials;
  }

  /// Each saves more than the one before.
  [[nodiscard]] Trials methods() const {
    Trials trials;
    if (request_.compute_dtype == DType::F32) {
      const bool bf16 = request_.target.device == Device::Cpu || request_.machine.gpus_have_bf16;
      trials.push_back({{bf16 ? "bf16" : "fp16", true}});
    }
    Changes lora;
    if (!model_.adapter() && !model_.settings().frozen)
      trials.push_back(lora = {{"use_peft", true}});
    if (model_.model().quantisation == Quantisation::None)
      trials.push_back(merged(lora, {{"load_in_4bit", true}}));
    return trials;
  }

  /// The longest power of two that fits.
  void add_longest_rows() {
    const auto rows_of = [](int power) {
      return Changes{{"max_length", 1ULL << static_cast<unsigned>(power)}};
    };
    int fitting = kShortestPower;
    auto too_long = static_cast<int>(
        std::bit_width(static_cast<std::uint64_t>(closest_.lengths.longest_sequence() - 1)));
    if (too_long <= fitting || !plan(rows_of(fitting))) return;
    while (too_long - fitting > 1) {
      const int power = (fitting + too_long) / 2;
      (plan(rows_of(power)) ? fitting : too_long) = power;
    }
    found_.push_back(remedy_of(rows_of(fitting)));
  }

  /// With a little to spare, since the runtime's share differs between two starts.
  [[nodiscard]] Trials larger_budgets() const {
    const Budget& budget = closest_.site.budget;
    const Json given = request_.site_settings();
    Changes changes = Json::object();
    for (const Limit& limit : budget.limits) {
      const int64_t needed = budget.needed(limit, closest_.choice().needs);
      if (needed <= limit.bytes) continue;
      if (field(given, limit.name) != limit.bytes) return {};
      changes[limit.name] = (needed / (32 * kMiB) + 2) * 32 * kMiB;
    }
    Trials trials;
    trials.push_back(changes);
    return trials;
  }

  const Plan& closest_;
  const JobRequest& request_;
  const Pretrained& model_;
  Names fixed_;
  std::vector<Remedy> found_;
};

}  // namespace

std::vector<Remedy> find_remedies(const Plan& closest, const Pretrained& model) {
  return Search(closest, model).run();
}

}  // namespace trimtab
