#include "fit/record.h"

#include "compile/traffic.h"
#include "core/text.h"
#include "memory/timeline.h"

namespace trimtab {
namespace {

constexpr int64_t kTimelinePoints = 400;

Json by_purpose(const std::function<Json(std::size_t)>& value) {
  Json values;
  for (std::size_t i = 0; i < kPurposes; ++i) values[name_of(static_cast<Purpose>(i))] = value(i);
  return values;
}

std::vector<const Candidate*> by_time(const Plan& plan) {
  std::vector<const Candidate*> candidates;
  candidates.reserve(plan.fit.candidates.size());
  for (const Candidate& candidate : plan.fit.candidates) candidates.push_back(&candidate);
  std::ranges::stable_sort(candidates, {},
                           [](const Candidate* one) { return one->estimate.seconds(); });
  return candidates;
}

Json settings_record(const Plan& plan) {
  const JobRequest& request = plan.request;
  Json settings{{"device", request.target.device == Device::Cpu ? "cpu" : "cuda"},
                {"bf16", request.compute_dtype == DType::BF16},
                {"fp16", request.compute_dtype == DType::F16},
                {"kernels", request.asks_for_aten ? "aten" : "auto"},
                {"nnodes", request.nodes},
                {"nproc_per_node", request.ranks_per_node}};
  settings = merged(settings, plan.layout());
  settings["recomputed_layers"] = plan.job().choices.recomputed_layers;
  settings["threads"] = request.target.threads;
  return settings;
}

Json estimate_record(const Plan& plan) {
  const Estimate& estimate = plan.choice().estimate;
  return {{"step_seconds", estimate.seconds()},
          {"tokens_per_second", plan.workload.rows * plan.workload.row_tokens / estimate.seconds()},
          {"bf16_step_seconds", plan.in_bf16 ? Json(plan.in_bf16->seconds()) : Json()},
          {"hardware", plan.site.hardware_name},
          {"seconds",
           {{"compute", estimate.compute},
            {"traffic", estimate.traffic},
            {"copies", estimate.copies},
            {"host", estimate.host}}}};
}

Json ranks_record(const Plan& plan) {
  const MemoryPlan& memory = plan.job().plan;
  const Traffic traffic = traffic_of(plan.job());
  const int64_t shared_disk = memory.arena_bytes(Arena::SharedDisk);
  Json each{{"rank", 0},
            {"device_bytes", memory.device_bytes()},
            {"host_bytes", plan.choice().needs.host},
            {"shared_host_bytes", memory.arena_bytes(Arena::SharedHost)},
            {"disk_bytes", memory.arena_bytes(Arena::Disk) + shared_disk},
            {"shared_disk_bytes", shared_disk},
            {"runtime_bytes", plan.runtime_bytes()},
            {"sent_bytes", {{"data", traffic.data}, {"tensor", traffic.tensor}}}};
  for (const Phase which : plan.job().program.phases()) {
    const std::size_t i = index_of(which);
    const std::string_view phase = name_of(which);
    each["phases"][phase] = memory.phases[i].device_bytes();
    each["purposes"][phase] =
        by_purpose([&](std::size_t purpose) { return memory.phases[i].purpose_bytes[purpose]; });
  }
  Json ranks;
  for (int rank = 0; rank < plan.request.ranks(); ++rank) {
    each["rank"] = rank;
    ranks.push_back(each);
  }
  return ranks;
}

Json timeline_record(const Program& program) {
  Json timeline = Json::array();
  for (const Stretch& stretch : step_timeline(program, kTimelinePoints)) {
    const auto series = [&](std::size_t purpose) {
      Json points = Json::array();
      for (const PurposeBytes& point : stretch.contents) points.push_back(point[purpose]);
      return points;
    };
    timeline.push_back({{"segment", stretch.segment},
                        {"name", stretch.name},
                        {"ops", stretch.ops},
                        {"first_ops", stretch.first_ops},
                        {"bytes", by_purpose(series)}});
  }
  return timeline;
}

std::string largest_parts(const Plan& plan, const Limit& limit, int64_t runtime) {
  std::vector<std::pair<std::string_view, int64_t>> parts{{"runtime", runtime}};
  if (limit.of == Limit::Of::Node) parts.emplace_back("offloaded state", plan.choice().needs.host);
  if (limit.of != Limit::Of::Node || plan.request.target.device == Device::Cpu) {
    const PhaseMemory& fullest =
        *std::ranges::max_element(plan.job().plan.phases, {}, &PhaseMemory::device_bytes);
    int64_t rest = fullest.device_bytes();
    for (std::size_t i = 0; i < kPurposes; ++i) {
      parts.emplace_back(name_of(static_cast<Purpose>(i)), fullest.purpose_bytes[i]);
      rest -= fullest.purpose_bytes[i];
    }
    parts.emplace_back("gaps and library", rest);
  }
  std::ranges::stable_sort(parts, {}, [](const auto& part) { return -part.second; });
  Names largest;
  for (const auto& [name, bytes] : parts) {
    if (bytes > 0 && largest.size() < 4) largest.push_back(cat(name, " ", size_text(bytes)));
  }
  return join(largest);
}

std::string advice(const Plan& plan) {
  if (plan.remedies.empty())
    return "No change that was tried fits; it needs more memory, or a smaller model";
  Names lines;
  std::optional<bool> changes_result;
  bool more_ranks = false;
  for (const Remedy& remedy : plan.remedies) {
    if (std::exchange(changes_result, remedy.changes_result) != remedy.changes_result) {
      lines.emplace_back(remedy.changes_result ? "It fits, with another result, with any of:"
                                               : "It fits, and trains the same, with any of:");
    }
    lines.push_back("  " + remedy.flags);
    more_ranks = more_ranks || remedy.flags.starts_with("--nproc_per_node") ||
                 remedy.flags.starts_with("--nnodes");
  }
  if (more_ranks) lines.emplace_back("More ranks need as many GPUs, and several nodes a launcher.");
  if (!plan.request.advice_note.empty()) lines.push_back(plan.request.advice_note);
  return join(lines, "\n");
}

}  // namespace

Json record_of(const Plan& plan, const Pretrained& model) {
  const Budget& budget = plan.site.budget;
  const Needs& needs = plan.choice().needs;
  const Architecture& architecture = model.model().architecture;
  Json candidates = Json::array();
  for (const Candidate* candidate : by_time(plan)) {
    candidates.push_back({{"settings", settings_of(*candidate, architecture.layers).to_json()},
                          {"step_seconds", candidate->estimate.seconds()},
                          {"device_bytes", candidate->needs.device},
                          {"node_bytes", budget.overhead.node_bytes(candidate->needs)},
                          {"fits", candidate->fits},
                          {"chosen", candidate == &plan.choice()}});
  }
  Json remedies = Json::array();
  for (const Remedy& remedy : plan.remedies)
    remedies.push_back({{"flags", remedy.flags}, {"changes_result", remedy.changes_result}});
  Json budgets = Json::array();
  for (const Limit& limit : budget.limits) {
    if (const int64_t needed = budget.needed(limit, needs); needed > 0)
      budgets.push_back({{"name", limit.name}, {"limit", limit.bytes}, {"needed", needed}});
  }
  Names chosen = plan.request.layout.open();
  if (model.model().routed_layers == 0) std::erase(chosen, "expert_parallel_size");
  if (!plan.job().has_long_rows()) std::erase(chosen, "context_parallel_size");
  const char* lora = model.model().quantisation == Quantisation::None ? "LoRA" : "QLoRA";
  return {{"fits", plan.fits()},
          {"settings", settings_record(plan)},
          {"chosen", chosen},
          {"estimate", estimate_record(plan)},
          {"candidates", candidates},
          {"remedies", remedies},
          {"ranks", ranks_record(plan)},
          {"node", {{"host_bytes", budget.overhead.node_bytes(needs)}, {"disk_bytes", needs.disk}}},
          {"budgets", budgets},
          {"job",
           {{"family", architecture.family},
            {"layers", architecture.layers},
            {"parameters", model.parameters()},
            {"trainable_parameters", model.parameters(/*only_trainable=*/true)},
            {"method", model.adapter() ? lora : "full fine-tuning"},
            {"rows_per_step", plan.request.rows_per_step},
            {"longest_row", plan.lengths.longest}}},
          {"timeline", timeline_record(plan.job().program)}};
}

std::vector<int64_t> candidate_totals(const Plan& plan) {
  std::vector<int64_t> totals;
  for (const Candidate* one : by_time(plan))
    totals.push_back(one->needs.device + plan.site.budget.overhead.runtime_bytes(one->needs));
  return totals;
}

void require_fit(const Plan& plan) {
  if (plan.fits()) return;
  const Budget& budget = plan.site.budget;
  const auto excess = [&](const Limit& limit) {
    return budget.needed(limit, plan.choice().needs) - limit.bytes;
  };
  const Limit& limit = *std::ranges::max_element(budget.limits, {}, excess);
  const bool of_a_node = plan.request.ranks() > 1 && limit.of != Limit::Of::Device;
  const std::string shortage =
      cat(of_a_node ? "a node" : "the job", " needs ", size_text(excess(limit) + limit.bytes),
          ", which is ", size_text(excess(limit)), " more than the ", limit.name, " of ",
          size_text(limit.bytes));
  if (limit.of == Limit::Of::Disk)
    throw OutOfMemory(cat(shortage, "; name a larger disk. ", advice(plan)));
  int64_t runtime = limit.of == Limit::Of::Node ? budget.overhead.process_bytes : 0;
  if (limit.of == Limit::Of::Device) runtime = plan.runtime_bytes();
  const bool hopeless = runtime * (of_a_node ? plan.request.ranks_per_node : 1) >= limit.bytes;
  throw OutOfMemory(cat(shortage, hopeless ? ", and the runtime alone needs more than that" : "",
                        of_a_node ? ". Largest parts of each rank: " : ". Its largest parts: ",
                        largest_parts(plan, limit, runtime), ". ", advice(plan)));
}

}  // namespace trimtab
