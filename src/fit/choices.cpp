#include "fit/choices.h"

#include <cmath>
#include <set>

#include "core/text.h"
#include "parallel/layout.h"

namespace trimtab {
namespace {

std::string either(const std::vector<int>& counts) {
  Names words;
  for (const int count : counts) words.push_back(std::to_string(count));
  const std::string last = words.back();
  words.pop_back();
  return words.empty() ? last : cat(join(words), " or ", last);
}

/// That from which auto-fit starts.
Distribution plain_distribution(const JobRequest& request) {
  const LayoutSettings& given = request.layout;
  const int tensor = given.tensor_ranks.value_or(1);
  return {{request.ranks(), request.ranks_per_node, tensor, given.expert_ranks.value_or(1),
           given.context_ranks.value_or(1)},
          given.zero_stage.value_or(request.ranks() > tensor ? 1 : 0),
          given.optimizer.value_or(Offload::None),
          given.parameters.value_or(Offload::None),
          given.activations.value_or(Offload::None) != Offload::None,
          given.vocabulary_slices,
          given.sequence_parallel.value_or(false),
          given.activations == Offload::Disk};
}

int differences(const Distribution& a, const Distribution& b) {
  const std::array differ{a.mesh.tensor_ranks != b.mesh.tensor_ranks,
                          a.mesh.expert_ranks != b.mesh.expert_ranks,
                          a.sequence_parallel != b.sequence_parallel,
                          a.zero_stage != b.zero_stage,
                          a.optimizer != b.optimizer,
                          a.parameters != b.parameters,
                          a.mesh.context_ranks != b.mesh.context_ranks,
                          activations_of(a) != activations_of(b)};
  return static_cast<int>(std::ranges::count(differ, true));
}

bool divides_experts(const Mesh& mesh, const Architecture& a) {
  const int parts = DeviceMesh{mesh}.expert_parts();
  return mesh.expert_ranks == 1 ||
         (mesh.ranks % parts == 0 && a.experts.count > 0 && a.experts.count % parts == 0);
}

/// The largest expert size that stays within a node, where tokens travel cheaply.
int expert_size_in_node(Mesh mesh, const Architecture& a) {
  const int most = mesh.ranks_per_node / mesh.tensor_ranks;
  mesh.expert_ranks = most;
  while (most % mesh.expert_ranks != 0 || !divides_experts(mesh, a)) --mesh.expert_ranks;
  return mesh.expert_ranks;
}

/// Leaves out those that are another under a second name, or would void a given setting.
bool is_worth_trying(const LayoutSettings& given, const Distribution& other) {
  const int tensor = other.mesh.tensor_ranks;
  const bool chosen_size = tensor != given.tensor_ranks.value_or(1);
  // A size that is chosen comes with sequence parallelism, for the memory that it saves.
  const bool follows_size = !given.sequence_parallel && (chosen_size || tensor == 1);
  if (follows_size && other.sequence_parallel != (tensor > 1)) return false;
  if (tensor < other.mesh.ranks) return true;
  if (given.zero_stage) return !chosen_size;
  // Without data-parallel ranks, a stage decides only whether gradients follow the optimizer.
  return other.zero_stage == 0 || (other.zero_stage == 2 && other.optimizer != Offload::None);
}

std::optional<int64_t> recomputed_layers(std::optional<int64_t> wanted, int64_t layers) {
  if (wanted && *wanted > layers) {
    throw InputError(
        cat("gradient_checkpointing is ", *wanted, ", but the model has ", layers, " layers"));
  }
  return wanted == LayoutSettings::kAllLayers ? layers : wanted;
}

/// Those that the settings allow besides the plain one, the nearest first.
std::vector<Distribution> other_distributions(const JobRequest& request, const Pretrained& model,
                                              bool limits_device, int64_t longest_row) {
  const LayoutSettings& given = request.layout;
  const Distribution plain = plain_distribution(request);
  std::vector<Distribution> all{plain};
  const auto vary = [&]<class T>(const std::optional<T>& fixed, const std::vector<T>& values,
                                 const auto& set) {
    if (fixed) return;
    for (Distribution one : std::exchange(all, {})) {
      for (const T value : values) {
        set(one, value);
        all.push_back(one);
      }
    }
  };
  const bool frozen = model.settings().frozen;
  const int local = request.ranks_per_node;
  std::vector<int> sizes;
  for (int size = 1; size <= local; ++size) {
    if (local % size == 0 && size * given.vocabulary_slices.value_or(1) <= model.vocabulary() &&
        model.model().architecture.divides_among(size))
      sizes.push_back(size);
  }
  const auto offloads = [&](bool to_host, bool to_disk) {
    std::vector values{Offload::None};
    if (to_host) values.push_back(Offload::Host);
    if (to_disk && request.nvme_path) values.push_back(Offload::Disk);
    return values;
  };
  // A CPU's device and host are one memory. Offload saves none, but for the weights that ranks then
  // share, and must not serve to get round device_memory.
  const bool on_gpu = request.target.device == Device::Cuda;
  const bool shares = on_gpu || (local > 1 && !limits_device);

  vary(given.tensor_ranks, sizes, [](Distribution& d, int size) { d.mesh.tensor_ranks = size; });
  const Architecture& architecture = model.model().architecture;
  if (!given.expert_ranks) {
    for (Distribution one : std::vector(all)) {
      one.mesh.expert_ranks = expert_size_in_node(one.mesh, architecture);
      if (one.mesh.expert_ranks > 1) all.push_back(one);
    }
  }
  // Tiles recompute every layer, so with a smaller number given they have to be asked for.
  const int64_t layers = architecture.layers;
  const bool may_tile =
      frozen || given.micro_batch_tokens || given.context_ranks > 1 ||
      recomputed_layers(given.recomputed_layers, layers).value_or(layers) == layers;
  const int64_t capacity =
      given.micro_batch_tokens.value_or(saturating_tokens(request.target.device));
  const bool tiles = may_tile && longest_row > capacity;
  // Of the context sizes, the largest within a node, and that of all ranks.
  if (tiles && !given.context_ranks) {
    for (Distribution one : std::vector(all)) {
      for (const int ranks : std::set{local, request.ranks()}) {
        one.mesh.context_ranks = ranks / one.mesh.tensor_ranks;
        if (one.mesh.context_ranks > 1) all.push_back(one);
      }
    }
  }
  vary(given.sequence_parallel, {false, true},
       [](Distribution& d, bool on) { d.sequence_parallel = on; });
  vary(given.zero_stage, frozen ? std::vector{0, 3} : std::vector{0, 1, 2, 3},
       [](Distribution& d, int stage) { d.zero_stage = stage; });
  vary(given.optimizer, offloads(on_gpu && !frozen, !frozen),
       [](Distribution& d, Offload to) { d.optimizer = to; });
  vary(given.parameters, offloads(shares, true),
       [](Distribution& d, Offload to) { d.parameters = to; });
  if (tiles || (!frozen && given.recomputed_layers != 0)) {
    vary(given.activations, offloads(on_gpu, tiles), [](Distribution& d, Offload to) {
      d.offload_activations = to != Offload::None;
      d.activations_on_disk = to == Offload::Disk;
    });
  }
  const auto distance = [&](const Distribution& other) { return differences(other, plain); };
  std::erase_if(all, [&](const Distribution& other) {
    return distance(other) == 0 || !divides_experts(other.mesh, architecture) ||
           other.mesh.ranks / other.mesh.tensor_ranks % other.mesh.context_ranks != 0 ||
           !is_worth_trying(given, other);
  });
  std::ranges::stable_sort(all, {}, distance);
  return all;
}

}  // namespace

void require_divisible(const Architecture& architecture, int tensor_ranks, int ranks_per_node) {
  const bool divides = architecture.divides_among(tensor_ranks);
  if (divides && ranks_per_node % tensor_ranks == 0) return;
  std::vector<int> possible;
  std::vector<int> here;
  for (int count = 1; count <= architecture.heads; ++count) {
    if (!architecture.divides_among(count)) continue;
    if (count > 1) possible.push_back(count);
    if (ranks_per_node % count == 0) here.push_back(count);
  }
  const std::string given = cat("tensor_parallel_size is ", tensor_ranks, ", but ");
  const std::string advice = cat("; here it can be ", either(here));
  if (const int64_t experts = architecture.experts.count; experts % tensor_ranks != 0)
    throw InputError(cat(given, "the model's ", experts, " experts cannot be divided so", advice));
  if (divides) {
    throw InputError(cat(given, "a tensor group stays within a node, which has ", ranks_per_node,
                         ranks_per_node > 1 ? " ranks" : " rank", advice,
                         ", or start a multiple of ", tensor_ranks,
                         " ranks on each node with nproc_per_node"));
  }
  throw InputError(cat(
      given, "the model's ", architecture.heads, " heads and ", architecture.kv_heads,
      " key-value heads cannot be divided among that many ranks", advice,
      possible.size() < here.size() ? "" : "; with another nproc_per_node, " + either(possible)));
}

void require_expert_size(const Architecture& architecture, const Mesh& mesh) {
  if (divides_experts(mesh, architecture)) return;
  const std::string given = cat("expert_parallel_size is ", mesh.expert_ranks, ", but ");
  if (architecture.experts.count == 0)
    throw InputError(given + "the model has no experts; leave it out");
  std::vector<int> sizes;
  for (int size = 1; size <= architecture.experts.count; ++size) {
    if (divides_experts({mesh.ranks, mesh.ranks_per_node, mesh.tensor_ranks, size}, architecture))
      sizes.push_back(size);
  }
  throw InputError(cat(given, mesh.tensor_ranks > 1 ? "times the tensor size, " : "",
                       "it has to divide both the number of ranks, ", mesh.ranks, ", and the ",
                       architecture.experts.count, " experts; here it can be ", either(sizes)));
}

Problem problem_of(const JobRequest& request, const Pretrained& model, const Lengths& lengths,
                   const Budget& budget, const Hardware& hardware) {
  const Distribution plain = plain_distribution(request);
  const int groups = request.ranks() / plain.mesh.tensor_ranks;
  const bool frozen = model.settings().frozen;
  const int64_t bin = request.bin_tokens;
  const double rows = frozen ? static_cast<double>(request.eval_rows * groups)
                             : static_cast<double>(request.rows_per_step) *
                                   std::max(1.0, static_cast<double>(bin) / lengths.mean);
  const int64_t step_tokens =
      frozen ? request.eval_rows * lengths.longest
             : ceil_div(request.rows_per_step, groups) * (bin > 0 ? bin : lengths.longest);
  const bool limits_device = std::ranges::count(budget.limits, Limit::Of::Device, &Limit::of) > 0;
  return {.settings = {.model = model.settings(),
                       .target = request.target,
                       .distribution = plain,
                       .adam = request.adam,
                       .compute_dtype = request.compute_dtype,
                       .source_dtype = model.frozen_dtype(),
                       .longest_row = lengths.longest,
                       .step_tokens = step_tokens,
                       .micro_batch_tokens = request.layout.micro_batch_tokens,
                       .recomputed_layers = recomputed_layers(request.layout.recomputed_layers,
                                                              model.model().architecture.layers),
                       .simulates_gpu = request.simulates_gpu,
                       .objective = request.objective,
                       .longest_of_pair = lengths.longest_of_pair,
                       .cache = request.cache},
          .others = other_distributions(request, model, limits_device, lengths.longest),
          .budget = budget,
          .workload = {rows, lengths.mean, lengths.supervised_share, lengths.classes},
          .hardware = hardware};
}

LayoutSettings settings_of(const Candidate& candidate, int64_t layers) {
  const Distribution& layout = candidate.distribution;
  const int64_t recomputed = candidate.choices.recomputed_layers;
  const Offload offloaded = layout.activations_on_disk ? Offload::Disk : Offload::Host;
  return {layout.mesh.tensor_ranks,
          layout.mesh.expert_ranks,
          layout.sequence_parallel,
          layout.zero_stage,
          layout.optimizer,
          layout.parameters,
          layout.offload_activations ? offloaded : Offload::None,
          candidate.choices.micro_batch_tokens,
          recomputed == layers ? LayoutSettings::kAllLayers : recomputed,
          std::nullopt,
          layout.mesh.context_ranks};
}

}  // namespace trimtab
