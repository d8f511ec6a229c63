#include "fit/planning.h"

#include <bit>
#include <cmath>
#include <utility>

#include "core/text.h"
#include "fit/remedies.h"
#include "parallel/layout.h"

namespace trimtab {
namespace {

/// What any rank was given is not open, and a disk is a choice only if every node has one.
void reconcile(JobRequest& request, const Team& team, const Console& console) {
  Json given;
  for (const Json& of_rank : team.gather(request.layout.to_json())) given = merged(given, of_rank);
  const LayoutSettings& layout = request.layout = LayoutSettings::of(given);
  require_offload_folder(request);
  const bool usable = team.all(request.nvme_path && is_writable_folder(*request.nvme_path));
  if (usable || layout.offloads_to_disk() || !request.nvme_path) return;
  if (!layout.optimizer || !layout.parameters) {
    console(Severity::Note, cat("nvme_path ", *request.nvme_path,
                                " cannot be written to, so nothing is offloaded to it"));
  }
  request.nvme_path.reset();
}

void note_untrained_positions(const Pretrained& model, const Lengths& lengths,
                              const Console& console) {
  const Json config = text_config(model.files().config);
  const auto number = [](const Json& keys, const char* name) {
    return field(keys, name).is_number() ? field(keys, name).get<double>() : 0;
  };
  double trained = number(config, "max_position_embeddings");
  for (const char* name : {"rope_scaling", "rope_parameters"}) {
    const Json& rope = field(config, name);
    if (field(rope, "rope_type") == "yarn" || field(rope, "type") == "yarn")
      trained = std::max(trained,
                         number(rope, "factor") * number(rope, "original_max_position_embeddings"));
  }
  if (trained == 0 || static_cast<double>(lengths.longest_sequence()) <= trained ||
      model.model().architecture.positions > 0)
    return;
  console(Severity::Note,
          cat("a row has ", count_text(lengths.longest_sequence()),
              " tokens, but the model was trained on ", count_text(std::llround(trained)),
              " positions; expect a high loss beyond those, unless its config.json scales RoPE"));
}

/// Connections take memory, so they are made before that is measured.
void connect(const Team& team, const Mesh& mesh, const Pretrained& model) {
  communicators_of(team, {mesh, model.model().architecture.kv_copies(mesh.tensor_ranks)});
}

/// It chooses for the assumed overhead, so that a plan on paper and a launch choose alike, and
/// records the measured one. Only where those two disagree on whether the choice fits does it
/// choose again, for the measured one.
Plan fit_to(Site site, const JobRequest& request, const Pretrained& model, const Lengths& lengths,
            Launch launch) {
  const Team& team = launch.ranks();
  // Nodes may know the weights' dtype or not, until all have fetched them.
  const auto on_leader = [&](bool holds) { return team.gather(holds).front() == true; };
  for (bool measured = false;; measured = true) {
    // NOLINTNEXTLINE(bugprone-unchecked-optional-access): a full search always has a result
    Plan plan = *search(request, model, lengths, site, /*first_fit=*/false);
    const bool fitted = on_leader(plan.fits());
    if (!fitted && (measured || !launch)) return plan;
    if (fitted && launch) {
      const Mesh& own = plan.choice().distribution.mesh;
      const Json sizes =
          team.gather(Json::array({own.tensor_ranks, own.expert_ranks, own.context_ranks})).front();
      connect(team, {team.ranks, team.local_ranks, sizes.at(0), sizes.at(1), sizes.at(2)}, model);
    }
    site.budget.overhead = measure_overhead(request, launch, site.budget.overhead);
    plan.site = site;
    if (fitted && on_leader(plan.fits())) return plan;
  }
}

/// The same layout with `bf16`, at the rates that this CPU has for that.
Estimate estimate_in_bf16(const Plan& plan, const Pretrained& model) {
  JobRequest request = plan.request;
  JobSettings settings = plan.job().settings;
  settings.compute_dtype = request.compute_dtype = DType::BF16;
  const Choices& choices = plan.job().choices;
  return estimate_step(draft_job(settings, choices), choices.micro_batch_tokens, plan.workload,
                       rates_for(request, model));
}

}  // namespace

void require_offload_folder(const JobRequest& request) {
  if (!request.layout.offloads_to_disk() || is_writable_folder(request.nvme_path.value_or("")))
    return;
  throw InputError(cat("nvme_path is ", request.nvme_path.value_or("not given"),
                       ", which is not a folder that can be written to; create it, or name "
                       "another on a fast local disk"));
}

std::array<const Communicator*, kAxes> communicators_of(const Team& team, const DeviceMesh& mesh) {
  std::array<const Communicator*, kAxes> communicators{};
  for (std::size_t i = 0; i < kAxes; ++i) {
    const auto axis = static_cast<Axis>(i);
    communicators[i] = team.subgroup(mesh.size(axis), mesh.stride(axis), connects_apart(axis));
  }
  return communicators;
}

Plan make_plan(JobRequest request, Pretrained& model, const Lengths& lengths, Launch launch,
               const Console& console, bool advising) {
  const Team& team = launch.ranks();
  if (launch || !is_for_another_machine(request)) reconcile(request, team, console);
  const int tensor_ranks = request.layout.tensor_ranks.value_or(1);
  require_divisible(model.stored().architecture, tensor_ranks, request.ranks_per_node);
  const Mesh given{request.ranks(), request.ranks_per_node, tensor_ranks,
                   request.layout.expert_ranks.value_or(1),
                   request.layout.context_ranks.value_or(1)};
  require_expert_size(model.stored().architecture, given);
  layout_of({given});  // refuses a mesh that cannot be
  note_untrained_positions(model, lengths, console);
  if (launch) connect(team, given, model);
  const Site site = survey(request, model, launch, console);
  std::optional<Plan> plan = fit_to(site, request, model, lengths, launch);
  if (launch && !team.all(model.has_weights()) && team.any(plan->fits())) {
    plan.reset();
    model.weights();
    plan = fit_to(site, request, model, lengths, launch);
  }
  if (advising && !plan->fits()) plan->remedies = find_remedies(*plan, model);
  if (!launch && plan->fits() && request.machine.measures_rates &&
      request.target.device == Device::Cpu && request.compute_dtype == DType::F32)
    plan->in_bf16 = estimate_in_bf16(*plan, model);
  return std::move(*plan);
}

int64_t longest_row(JobRequest request, Pretrained& model, const Console& console) {
  constexpr int64_t kLeast = 2;
  constexpr int64_t kMost = 16'777'216;
  const Plan shortest = make_plan(std::move(request), model, Lengths::up_to(kLeast, {}), {},
                                  console, /*advising=*/false);
  const Budget& budget = shortest.site.budget;
  const bool on_gpu = shortest.request.target.device == Device::Cuda;
  if (on_gpu ? budget.find(limit_name::kDevice) == nullptr : budget.limits.empty())
    throw InputError("--longest needs a budget to fill; give --device_memory or --hardware");
  const auto fits = [&](int64_t length) {
    JobRequest own = shortest.request;
    if (own.bin_tokens > 0) own.bin_tokens = length;
    own.cache.length += length;
    return search(own, model, Lengths::up_to(length, own.objective), shortest.site,
                  /*first_fit=*/true)
        .has_value();
  };
  const int64_t positions = model.model().architecture.positions;
  const int64_t most = positions > 0 ? positions : kMost;
  int64_t fitting = kLeast;
  int64_t too_long = 1024;
  for (; fits(std::min(too_long, most)); fitting = std::exchange(too_long, 4 * too_long)) {
    if (too_long >= most) return most;
  }
  if (fitting == kLeast) fitting = 0;  // so that halves are round numbers
  while (too_long - fitting > std::max<int64_t>(1, fitting / 256)) {
    const auto step =
        static_cast<int64_t>(std::bit_floor(static_cast<std::uint64_t>(too_long - fitting - 1)));
    const int64_t length = fitting + step;
    (length <= most && fits(length) ? fitting : too_long) = length;
  }
  return std::max(fitting, kLeast);
}

Job add_reference(Plan& plan, const Pretrained& model, const Pretrained& reference) {
  Job job;
  in_context("the reference " + reference.files().name, [&] {
    if (reference.vocabulary() != model.vocabulary()) {
      throw InputError(cat("it has ", reference.vocabulary(), " words, but the model has ",
                           model.vocabulary(), "; both need the same tokenizer"));
    }
    JobSettings settings = plan.job().settings;
    settings.model = reference.settings();
    settings.cache = {};
    settings.source_dtype = reference.frozen_dtype();
    job = compile_job(settings, {plan.job().choices.micro_batch_tokens});
    if (job.program.mesh.size(Axis::KeyValue) != plan.job().program.mesh.size(Axis::KeyValue))
      throw InputError("its heads divide otherwise than the model's; lower tensor_parallel_size");
  });
  const Needs own = needs_of(job);
  Candidate& choice = plan.fit.candidates.front();
  for (const auto part : {&Needs::device, &Needs::node, &Needs::disk, &Needs::host})
    choice.needs.*part = std::max(choice.needs.*part, own.*part);
  choice.fits = plan.fits();
  return job;
}

}  // namespace trimtab
