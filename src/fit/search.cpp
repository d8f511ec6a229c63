#include "fit/search.h"

// A best-first search. Each option is known by lower bounds on its shortage and its time, and the
// most promising one is examined more closely: a distribution is drafted, which gives an option for
// each capacity, and such an option is compiled. The first compiled one to lead has won.

#include <algorithm>
#include <cmath>
#include <optional>
#include <tuple>
#include <utility>

#include "parallel/layout.h"

namespace trimtab {
namespace {

// What a departure from the plain distribution has to gain, so that the model's errors and a
// measurement's noise do not decide.
constexpr double kDeparture = 1.04;
constexpr double kTensorDeparture = 1.10;

/// Whether `a` does no more work than `b`, with the same choices.
bool at_least_as_fast(const Distribution& a, const Distribution& b) {
  // Stage 1 has less to update than stage 0, and with offload, stage 2 may have less to copy.
  const bool shards_less =
      a.zero_stage == b.zero_stage ||
      (a.zero_stage == 2 && b.zero_stage == 3 && b.parameters == Offload::None) ||
      (a.zero_stage == 1 && b.zero_stage > 1 && b.parameters == Offload::None &&
       a.optimizer == Offload::None);
  return shards_less && a.mesh.tensor_ranks == b.mesh.tensor_ranks &&
         a.mesh.context_ranks == b.mesh.context_ranks &&
         a.mesh.expert_ranks == b.mesh.expert_ranks && a.sequence_parallel == b.sequence_parallel &&
         a.optimizer <= b.optimizer && a.parameters <= b.parameters &&
         activations_of(a) <= activations_of(b);
}

double handicap_of(const Distribution& other, const Distribution& plain) {
  const bool same_mesh = other.mesh.tensor_ranks == plain.mesh.tensor_ranks;
  const int plain_stage = DeviceMesh{other.mesh}.size(Axis::Data) > 1 ? plain.zero_stage : 0;
  int departures = 0;
  for (const bool departs :
       {other.zero_stage != plain_stage && other.zero_stage != plain.zero_stage,
        other.optimizer != plain.optimizer, other.parameters != plain.parameters,
        activations_of(other) != activations_of(plain),
        other.mesh.context_ranks != plain.mesh.context_ranks,
        other.mesh.expert_ranks != plain.mesh.expert_ranks,
        same_mesh && other.sequence_parallel != plain.sequence_parallel})
    departures += departs ? 1 : 0;
  return std::pow(kDeparture, departures) * (same_mesh ? 1 : kTensorDeparture);
}

/// A distribution, with what follows from it.
struct Strategy {
  JobSettings settings;
  double handicap = 1;
  bool tiles = false;  ///< Its capacities are below the longest row.
  int64_t fewest = 0;  ///< Recomputed layers.
  int64_t most = 0;
  double least_seconds = 0;  ///< With all the memory that it could use.

  /// The largest first.
  [[nodiscard]] std::vector<int64_t> capacities() const {
    if (settings.micro_batch_tokens) return {*settings.micro_batch_tokens};
    if (tiles) {
      const int64_t share =
          ceil_div(settings.longest_row, settings.distribution.mesh.context_ranks);
      if (share <= saturating() / 4) return {share};
      return {std::min(share, saturating()), saturating() / 4};
    }
    // Where each micro-batch moves the weights or the gradients, fewer of them are faster still.
    const Layout layout = layout_of(settings.distribution);
    const int64_t reach = layout.weights.resident() && layout.gradients.resident() ? 1 : 8;
    std::vector<int64_t> ladder;
    int64_t tokens = std::min(reach * saturating(), settings.step_tokens);
    for (; tokens > settings.longest_row; tokens /= 2) ladder.push_back(tokens);
    ladder.push_back(settings.longest_row);
    return ladder;
  }

  [[nodiscard]] int64_t saturating() const { return saturating_tokens(settings.target.device); }

  [[nodiscard]] double handicap_at(int64_t capacity) const {
    const bool beyond =
        !settings.micro_batch_tokens && capacity > std::max(saturating(), settings.longest_row);
    return handicap * (beyond ? kDeparture : 1);
  }
};

enum class Known : std::uint8_t { State, Draft, Plan };

struct Option {
  std::size_t strategy;
  Known known;
  Candidate candidate;
  int64_t shortage;
  double score;  ///< Its seconds, with its handicap.

  [[nodiscard]] auto rank() const { return std::tuple(shortage, score, strategy); }
};

class Search {
 public:
  explicit Search(const Problem& problem) : problem_(problem) {
    const JobSettings& settings = problem.settings;
    const int64_t layers = read_architecture(settings.model.config).layers;
    add_strategies(settings.distribution, layers);
    for (const Distribution& other : problem.others) add_strategies(other, layers);
  }

  Fit run() && {
    while (true) {
      Option& leader = *std::ranges::min_element(options_, {}, &Option::rank);
      if (problem_.first_fit && leader.shortage > 0) return {};
      if (leader.known == Known::State) {
        draft(leader.strategy);
      } else if (leader.known == Known::Plan || leader.shortage > 0) {
        return answer(leader);
      } else {
        compile(leader);
      }
    }
  }

 private:
  /// With whole rows, with tiles, or with each.
  void add_strategies(const Distribution& distribution, int64_t layers) {
    const JobSettings& plain = problem_.settings;
    if (plain.micro_batch_tokens) {
      add_strategy(distribution, layers, *plain.micro_batch_tokens < plain.longest_row);
      return;
    }
    const bool divides = distribution.mesh.context_ranks > 1 && plain.longest_row > 1;
    if (!divides) add_strategy(distribution, layers, /*tiles=*/false);
    const bool may_recompute =
        plain.model.frozen || plain.recomputed_layers.value_or(layers) == layers;
    if (divides || (may_recompute && plain.longest_row > saturating_tokens(plain.target.device)))
      add_strategy(distribution, layers, /*tiles=*/true);
  }

  void add_strategy(const Distribution& distribution, int64_t layers, bool tiles) {
    const JobSettings& plain = problem_.settings;
    Strategy strategy{plain, handicap_of(distribution, plain.distribution), tiles};
    strategy.settings.distribution = distribution;
    strategy.settings.step_tokens =
        plain.step_tokens * distribution.mesh.tensor_ranks / plain.distribution.mesh.tensor_ranks;
    strategy.most = plain.recomputed_layers.value_or(plain.model.frozen ? 0 : layers);
    strategy.fewest = plain.recomputed_layers.value_or(
        distribution.offload_activations && !tiles ? strategy.most : 0);
    const Needs state = least_needs(draft_state(strategy.settings, tiles), 1);
    options_.push_back({strategies_.size(), Known::State, {}, problem_.budget.shortage(state), 0});
    strategies_.push_back(std::move(strategy));
  }

  [[nodiscard]] Option option(std::size_t index, Known known, Choices choices,
                              const Estimate& estimate, const Needs& needs) const {
    const Strategy& strategy = strategies_[index];
    const int64_t shortage = problem_.budget.shortage(needs);
    const double seconds = estimate.seconds() * strategy.handicap_at(choices.micro_batch_tokens);
    const double score = problem_.first_fit ? -static_cast<double>(known) : seconds;
    return {index,
            known,
            {strategy.settings.distribution, choices, estimate, needs, shortage == 0},
            shortage,
            score};
  }

  [[nodiscard]] Option option_of(std::size_t index, Known known, const Job& job,
                                 int64_t capacity) const {
    return option(index, known, {capacity, job.choices.recomputed_layers},
                  estimate_step(job, capacity, problem_.workload, problem_.hardware),
                  known == Known::Plan ? needs_of(job) : least_needs(job, capacity));
  }

  /// Between the fewest and the most recomputed layers, time and memory are taken to be linear.
  [[nodiscard]] Option first_fitting(const Option& fewest, const Option& most) const {
    const Candidate& from = fewest.candidate;
    const Candidate& to = most.candidate;
    const int64_t steps = to.choices.recomputed_layers - from.choices.recomputed_layers;
    for (int64_t step = 1; step < steps; ++step) {
      const auto between = [&](int64_t Needs::* part) {
        return from.needs.*part + (to.needs.*part - from.needs.*part) * step / steps;
      };
      const Needs needs{between(&Needs::device), between(&Needs::node), between(&Needs::disk),
                        between(&Needs::host), to.needs.communicators};
      if (problem_.budget.shortage(needs) > 0) continue;
      const double share = static_cast<double>(step) / static_cast<double>(steps);
      Estimate estimate;
      estimate.add(from.estimate, 1 - share);
      estimate.add(to.estimate, share);
      return option(most.strategy, Known::Draft,
                    {to.choices.micro_batch_tokens, from.choices.recomputed_layers + step},
                    estimate, needs);
    }
    return most.shortage < fewest.shortage ? most : fewest;
  }

  void draft(std::size_t index) {
    std::erase_if(options_, [&](const Option& option) { return option.strategy == index; });
    Strategy& strategy = strategies_[index];
    const std::vector<int64_t> capacities = strategy.capacities();
    Job fast;
    std::optional<Job> small;
    for (const int64_t capacity : capacities) {
      // A draft with whole rows serves for larger capacities too.
      const int64_t drafted = strategy.tiles ? capacity : capacities.back();
      if (fast.choices.micro_batch_tokens != drafted) {
        fast = draft_job(strategy.settings, {drafted, strategy.fewest});
        small.reset();
      }
      Option found = option_of(index, Known::Draft, fast, capacity);
      if (capacity == capacities.front())
        strategy.least_seconds = found.candidate.estimate.seconds();
      if (found.shortage > 0 && strategy.most > strategy.fewest) {
        if (!small) small = draft_job(strategy.settings, {drafted, strategy.most});
        found = first_fitting(found, option_of(index, Known::Draft, *small, capacity));
      }
      options_.push_back(found);
      // Smaller tiles only gain where they even out the work of a context group.
      if (strategy.tiles && strategy.settings.distribution.mesh.context_ranks == 1 &&
          found.shortage == 0 && found.candidate.choices.recomputed_layers == strategy.fewest)
        break;
    }
    for (Option& other : options_) {
      const Strategy& theirs = strategies_[other.strategy];
      if (other.known == Known::State && theirs.tiles == strategy.tiles &&
          at_least_as_fast(strategy.settings.distribution, theirs.settings.distribution))
        other.score = std::max(other.score, strategy.least_seconds * theirs.handicap);
    }
  }

  /// Finds the fewest recomputed layers whose real plan fits, starting at the option's own guess.
  void compile(Option& option) {
    const Strategy& strategy = strategies_[option.strategy];
    const auto [capacity, guess] = option.candidate.choices;
    int64_t too_few = strategy.fewest - 1;
    int64_t enough = strategy.most + 1;
    std::optional<Job> kept;
    for (int64_t layers = guess, stride = 1; enough - too_few > 1; stride *= 2) {
      Job job = compile_job(strategy.settings, {capacity, layers});
      const bool fits = problem_.budget.shortage(needs_of(job)) == 0;
      (fits ? enough : too_few) = layers;
      if (fits || enough > strategy.most) kept = std::move(job);
      layers += fits ? -stride : stride;
      if (layers > strategy.most && enough > strategy.most) layers = strategy.most;
      if (layers <= too_few || layers >= enough) layers = (too_few + enough) / 2;
    }
    if (!kept) return;
    option = option_of(option.strategy, Known::Plan, *kept, capacity);
    if (!best_ || option.rank() < best_->first.rank()) best_.emplace(option, std::move(*kept));
  }

  Fit answer(Option winner) {
    if (winner.known != Known::Plan || !best_) {
      best_.reset();
      Job job = compile_job(strategies_[winner.strategy].settings, winner.candidate.choices);
      winner = option_of(winner.strategy, Known::Plan, job, job.choices.micro_batch_tokens);
      best_.emplace(winner, std::move(job));
    }
    Fit fit{std::move(best_->second), {best_->first.candidate}};
    // Why not the plain layout is the first thing that a reader asks.
    const auto unseen = [](const Option& option) {
      return option.strategy == 0 && option.known == Known::State;
    };
    if (!problem_.first_fit && std::ranges::any_of(options_, unseen)) draft(0);
    std::ranges::stable_sort(options_, {}, &Option::rank);
    std::vector<bool> listed(strategies_.size());
    listed[winner.strategy] = true;
    for (const Option& option : options_) {
      if (option.known == Known::State || listed[option.strategy]) continue;
      listed[option.strategy] = true;
      fit.candidates.push_back(option.candidate);
    }
    return fit;
  }

  const Problem& problem_;
  std::vector<Strategy> strategies_;
  std::vector<Option> options_;
  std::optional<std::pair<Option, Job>> best_;  ///< Of the options that were compiled.
};

}  // namespace

Fit auto_fit(const Problem& problem) { return Search(problem).run(); }

}  // namespace trimtab
