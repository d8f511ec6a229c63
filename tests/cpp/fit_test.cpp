#include <doctest/doctest.h>

#include <cmath>
#include <limits>
#include <random>
#include <set>

#include "fit/planning.h"
#include "fit/search.h"
#include "support.h"

namespace trimtab::test {
namespace {

/// Two GPUs, with every stage, offload to the host and tensor size open.
Problem open_problem() {
  Problem problem{.settings = small_job(), .workload = {8, 200}};
  problem.settings.target = {Device::Cuda, Kernels::Aten};
  problem.settings.distribution = {.mesh = {2, 2}, .zero_stage = 1};
  for (const int tensor : {1, 2}) {
    for (const int stage : {0, 1, 2, 3}) {
      for (const Offload optimizer : {Offload::None, Offload::Host}) {
        for (const Offload parameters : {Offload::None, Offload::Host}) {
          problem.others.push_back({.mesh = {2, 2, tensor},
                                    .zero_stage = stage,
                                    .optimizer = optimizer,
                                    .parameters = parameters,
                                    .sequence_parallel = tensor > 1});
        }
      }
    }
  }
  return problem;
}

TEST_CASE("fitting lowers the capacity first, then recomputes as few layers as it can") {
  JobSettings settings = small_job();
  const auto bytes = [&](Choices choices) {
    return compile_job(settings, choices).plan.device_bytes();
  };
  const auto chosen = [&](std::optional<int64_t> budget) {
    Problem problem{.settings = settings, .workload = {4, 200}};
    if (budget) problem.budget.set({Limit::Of::Device, "device", *budget});
    const Choices choices = auto_fit(problem).job.choices;
    return std::pair<int, int>(choices.micro_batch_tokens, choices.recomputed_layers);
  };
  CHECK(chosen({}) == std::pair(800, 0));
  CHECK(chosen(bytes({800, 0}) - 1) == std::pair(400, 0));
  CHECK(chosen(bytes({200, 0}) - 1) == std::pair(200, 1));
  CHECK(chosen(bytes({200, 2})) == std::pair(200, 2));
  CHECK(chosen(1) == std::pair(200, 4));

  settings.micro_batch_tokens = 300;
  settings.recomputed_layers = 1;
  CHECK(chosen(1) == std::pair(300, 1));
  settings.micro_batch_tokens = 199;
  CHECK(chosen({}) == std::pair(199, 1));  // the longest rows go in tiles
}

TEST_CASE("the search finds a fit whenever compiling everything does, and one nearly as fast") {
  Problem problem = open_problem();
  std::vector<Job> all;
  for (const Distribution& distribution : problem.others) {
    JobSettings settings = problem.settings;
    settings.distribution = distribution;
    for (const int64_t capacity : {800, 400, 200}) {
      for (int64_t layers = 0; layers <= 4; ++layers) {
        const Job& job = all.emplace_back(compile_job(settings, {capacity, layers}));
        const Needs least = least_needs(draft_job(settings, {200, layers}), capacity);
        CHECK(least.device <= needs_of(job).device);
        CHECK(least.node <= needs_of(job).node);
      }
    }
  }

  std::mt19937 random(1);
  const auto around = [&](double rate) {
    return rate * std::pow(10, std::uniform_real_distribution(-1.0, 1.0)(random));
  };
  for (int trial = 0; trial < 18; ++trial) {
    INFO("trial ", trial);
    const Needs some = needs_of(all[random() % all.size()]);
    problem.budget = {{{Limit::Of::Device, "device", some.device - trial % 2}}};
    if (trial % 3 == 0) problem.budget.set({Limit::Of::Node, "node", some.node});
    problem.hardware = {
        .flops = around(1e11), .copy_bytes = around(1e9), .peer_bytes = around(1e9)};
    double fastest = std::numeric_limits<double>::infinity();
    for (const Job& job : all) {
      if (problem.budget.shortage(needs_of(job)) > 0) continue;
      const int64_t capacity = job.choices.micro_batch_tokens;
      fastest = std::min(
          fastest, estimate_step(job, capacity, problem.workload, problem.hardware).seconds());
    }
    for (const bool first_fit : {false, true}) {
      problem.first_fit = first_fit;
      const Fit fit = auto_fit(problem);
      const bool fits = !fit.candidates.empty() && problem.budget.shortage(needs_of(fit.job)) == 0;
      REQUIRE(fits == std::isfinite(fastest));
      if (!first_fit) CHECK(fit.candidates.front().estimate.seconds() <= 1.15 * fastest);
    }
  }
}

TEST_CASE("the estimate counts a step's arithmetic, and a recomputed layer's again") {
  const Hardware only_arithmetic{.flops = 1,
                                 .matmul_bytes = 1e30,
                                 .memory_bytes = 1e30,
                                 .launch_seconds = 0,
                                 .host_bytes = 1e30};
  const auto flops = [&](int64_t capacity, int64_t recomputed) {
    const Job job = compile_job(small_job(), {200, recomputed});
    return estimate_step(job, capacity, {4, 200, 0.5}, only_arithmetic).seconds();
  };
  const double attention_weights = 96 * (96 + 32 + 32 + 96);
  const double mlp_matrix = 96 * 200;
  const double product_of_scores = 2 * 96 * (4 * 200 * 201 / 2.0) / 0.7;
  const double layer = 6 * 800 * (attention_weights + 3 * mlp_matrix) + 7 * product_of_scores;
  const double unsupervised = 6 * 400 * (96 * 96 + 3 * mlp_matrix);  // of the last layer
  const double head = 6 * 400 * 1000 * 96;
  CHECK(flops(200, 0) == doctest::Approx(4 * layer + head - unsupervised));
  CHECK(flops(800, 0) == doctest::Approx(flops(200, 0)));
  const double again = 2 * 800 * (attention_weights + 2 * mlp_matrix) + 2 * product_of_scores;
  CHECK(flops(200, 3) - flops(200, 0) == doctest::Approx(3 * again));
}

TEST_CASE("a GPU hides traffic behind compute until the link is too slow, and a CPU never does") {
  JobSettings settings = small_job();
  settings.distribution = {.mesh = {2, 2}, .zero_stage = 3};
  const auto waited = [&](Target target, double peer_bytes) {
    settings.target = target;
    const Hardware hardware{.peer_bytes = peer_bytes, .hop_seconds = 0};
    return estimate_step(compile_job(settings, {800, 0}), 800, {8, 200}, hardware).traffic;
  };
  const Target gpu{Device::Cuda, Kernels::Aten};
  CHECK(waited(gpu, 1e10) < waited({}, 1e10) / 2);
  CHECK(waited(gpu, 1e4) == doctest::Approx(waited({}, 1e4)).epsilon(0.01));
  CHECK(waited({}, 1e4) == doctest::Approx(1e6 * waited({}, 1e10)));
}

TEST_CASE("a GPU's aten set is priced by its passes, and a matmul alike in both sets") {
  const auto seconds = [](Kernels kernels, const Hardware& hardware) {
    JobSettings settings = small_job();
    settings.target = {Device::Cuda, kernels};
    return estimate_step(compile_job(settings, {800, 0}), 800, {4, 200}, hardware).seconds();
  };
  const Hardware arithmetic{.matmul_bytes = 1e30, .memory_bytes = 1e30, .launch_seconds = 0};
  const Hardware memory{.flops = 1e30, .matmul_bytes = 1e30, .launch_seconds = 0};
  CHECK(seconds(Kernels::Aten, arithmetic) == doctest::Approx(seconds(Kernels::Cuda, arithmetic)));
  CHECK(seconds(Kernels::Aten, memory) > 3 * seconds(Kernels::Cuda, memory));
}

TEST_CASE("each communicator of a mesh counts against the device's budget") {
  for (const auto& [mesh, communicators] :
       {std::pair{Mesh{}, 0}, {{4, 4}, 1}, {{2, 2, 2}, 1}, {{4, 4, 2}, 3}, {{12, 6, 6}, 4}}) {
    JobSettings settings = small_job();
    settings.distribution.mesh = mesh;
    const Job job = compile_job(settings, {200, 0});
    std::set<std::pair<int, int>> groups;  // that a launch makes
    Team team;
    team.subgroup = [&](int size, int stride, bool /*apart*/) -> const Communicator* {
      if (size > 1) groups.emplace(size, stride);
      return nullptr;
    };
    communicators_of(team, job.program.mesh);
    CHECK(std::ssize(groups) == communicators);
    const Needs needs = needs_of(job);
    const Budget budget{{{Limit::Of::Device, "device", needs.device}},
                        {.gpu_bytes = 0, .communicator_bytes = 100}};
    CHECK(budget.shortage(needs) == 100 * communicators);
  }
}

}  // namespace
}  // namespace trimtab::test
