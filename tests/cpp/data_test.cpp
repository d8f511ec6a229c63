#include <doctest/doctest.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

#include "data/balancer.h"
#include "data/micro_batch.h"
#include "data/sampler.h"
#include "support.h"

namespace trimtab::test {
namespace {

RowList counting(std::size_t size) {
  RowList rows(size);
  std::iota(rows.begin(), rows.end(), 0);
  return rows;
}

TEST_CASE("property: balancing gives every row to one rank, and evens out the cost") {
  for (unsigned seed = 0; seed < 200; ++seed) {
    CAPTURE(seed);
    std::mt19937 random(seed);
    std::vector<int> lengths(random() % 30);
    for (int& length : lengths) length = 1 + static_cast<int>(random() % (2U << random() % 8));
    const RowFile file = random_rows(lengths);
    const RowList rows = counting(lengths.size());
    const LoadBalancer balancer{1 + static_cast<int>(random() % 5), 256, {3, 0.01, 2}};
    double costliest = 0;
    for (const int64_t row : rows) costliest = std::max(costliest, balancer.cost.of(file, row));

    for (const bool rounds : {false, true}) {
      RowList seen;
      std::vector<double> costs;
      for (int rank = 0; rank < balancer.ranks; ++rank) {
        const auto batches = rounds ? balancer.assign_in_rounds(file, rows, rank)
                                    : balancer.assign(file, rows, rank);
        if (rounds) REQUIRE(batches.size() == balancer.assign_in_rounds(file, rows, 0).size());
        costs.push_back(0);
        for (const RowList& batch : batches) {
          int64_t tokens = 0;
          for (const int64_t row : batch) {
            tokens += file.length(row);
            costs.back() += balancer.cost.of(file, row);
            seen.push_back(row);
          }
          REQUIRE(tokens <= balancer.capacity);
        }
      }
      std::ranges::sort(seen);
      REQUIRE(seen == rows);
      if (!rounds) REQUIRE(std::ranges::max(costs) - std::ranges::min(costs) <= costliest + 1e-9);
    }
  }
}

TEST_CASE("micro-batches that run at the same time are alike") {
  const RowFile file = random_rows({100, 10, 95, 60, 55});
  const LoadBalancer balancer{2, 100, {}};
  CHECK(balancer.assign_in_rounds(file, counting(5), 0) == std::vector<RowList>{{0}, {4, 1}});
  CHECK(balancer.assign_in_rounds(file, counting(5), 1) == std::vector<RowList>{{2}, {3}});
}

TEST_CASE("property: packing keeps every item once, and no two bins could be one") {
  for (unsigned seed = 0; seed < 200; ++seed) {
    CAPTURE(seed);
    std::mt19937 random(seed);
    std::vector<int64_t> lengths(random() % 50);
    for (int64_t& length : lengths) length = 1 + static_cast<int64_t>(random() % 100);
    RowList seen;
    std::vector<int64_t> loads;
    for (const RowList& bin : pack(lengths, 100)) {
      int64_t& load = loads.emplace_back(0);
      for (const int64_t item : bin) load += lengths[item];
      REQUIRE(load <= 100);
      seen.insert(seen.end(), bin.begin(), bin.end());
    }
    std::ranges::sort(seen);
    std::ranges::sort(loads);
    REQUIRE(seen == counting(lengths.size()));
    REQUIRE((loads.size() < 2 || loads[0] + loads[1] > 100));
  }
}

TEST_CASE("each epoch has every row once, in an order of its own") {
  const RowFile rows = random_rows({5, 9, 2, 7, 7, 3, 8, 4, 6, 2, 9, 3, 5});
  for (const int64_t bin_tokens : {0, 12}) {
    Sampler sampler(rows, {.bin_tokens = bin_tokens, .batch_size = 4});
    CHECK(sampler.steps_per_epoch() == (bin_tokens == 0 ? 4 : 2));
    std::vector<RowList> epochs(2);
    for (int64_t step = 0; step < 2 * sampler.steps_per_epoch(); ++step) {
      for (const int64_t row : sampler.rows_of(step))
        epochs[step / sampler.steps_per_epoch()].push_back(row);
    }
    CHECK(epochs[0] != epochs[1]);
    CHECK(sampler.rows_of(0).front() == epochs[0].front());
    for (const RowList& epoch : epochs) CHECK(std::ranges::is_permutation(epoch, counting(13)));
  }
  CHECK(Sampler(rows, {.shuffle = false, .batch_size = 4}).rows_of(5) == RowList{4, 5, 6, 7});
}

TEST_CASE("a micro-batch restarts positions, and predicts nothing across rows") {
  using Words = std::vector<std::int32_t>;
  const RowFile rows = random_rows({4, 2});
  const RandomKey key(1, RandomUse::Dropout);
  MicroBatch both(8);
  both.fill(rows, RowList{0, 1}, key);
  const Words& ids = both[Input::Ids];
  CHECK(both[Input::Positions] == Words{0, 1, 2, 3, 0, 1});
  CHECK(both[Input::RowEnds] == Words{4, 6});
  CHECK(both[Input::SupervisedIndex] == Words{1, 2, 4});
  CHECK(both[Input::Labels] == Words{ids[2], ids[3], ids[5]});

  MicroBatch alone(8);
  alone.fill(rows, RowList{1}, key);
  CHECK(alone[Input::Keys] == Words(both[Input::Keys].begin() + 8, both[Input::Keys].end()));
}

TEST_CASE("dropout masks have the right rate, and no correlation between neighbours") {
  constexpr std::uint32_t kTokens = 1000;
  constexpr std::uint32_t kChannels = 1000;
  const auto dropped = [](std::uint32_t token, std::uint32_t channel) {
    const std::uint64_t key = RandomKey(7, RandomUse::Dropout).with(token).bits();
    return dropout::draw(key, key >> 32U, channel) < dropout::threshold(0.25F) ? 1.0 : 0.0;
  };
  double rate = 0;
  double next_token = 0;
  double next_channel = 0;
  for (std::uint32_t token = 0; token < kTokens; ++token) {
    for (std::uint32_t channel = 0; channel < kChannels; ++channel) {
      rate += dropped(token, channel);
      next_token += dropped(token, channel) * dropped(token + 1, channel);
      next_channel += dropped(token, channel) * dropped(token, channel + 1);
    }
  }
  // About five standard deviations.
  CHECK(std::abs(rate / (kTokens * kChannels) - 0.25) < 0.0022);
  CHECK(std::abs(next_token / (kTokens * kChannels) - 0.0625) < 0.0015);
  CHECK(std::abs(next_channel / (kTokens * kChannels) - 0.0625) < 0.0015);
}

}  // namespace
}  // namespace trimtab::test
