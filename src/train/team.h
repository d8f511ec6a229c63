#pragma once

#include <functional>

#include "core/json.h"
#include "runtime/communicator.h"

namespace trimtab {

/// A second base of the errors that all ranks run into alike, which are not told as one rank's.
struct OfAllRanks {};

/// Gives what `body` throws that base.
void unanimously(const std::function<void()>& body);

/// The processes of a job, as one of them sees them; by default, a single one. All make the same
/// calls in the same order.
struct Team {
  int rank = 0;
  int ranks = 1;
  int local_rank = 0;
  int local_ranks = 1;
  /// Every rank's value. It waits for all of them.
  std::function<std::vector<Json>(const Json&)> gather = [](const Json& own) {
    return std::vector<Json>(1, own);
  };
  /// Of the `size` ranks, `stride` apart, that this one is among; none if it is alone. The first
  /// call connects them. One that is `apart` is not shared with another axis of the same ranks.
  std::function<const Communicator*(int size, int stride, bool apart)> subgroup =
      [](int, int, bool) { return nullptr; };

  /// Whether this rank speaks for all, and keeps the output folder.
  [[nodiscard]] bool leads() const { return rank == 0; }
  [[nodiscard]] std::vector<Json> on_node(const Json& own) const;
  /// What rank 0 alone computes.
  [[nodiscard]] Json from_leader(const std::function<Json()>& compute) const;
  [[nodiscard]] bool all(bool holds) const;
  [[nodiscard]] bool any(bool holds) const { return !all(!holds); }
  [[nodiscard]] int64_t most(int64_t own) const;
  [[nodiscard]] int64_t least(int64_t own) const { return -most(-own); }
  void barrier() const { gather({}); }

  /// Throws an InputError that names the first fact in which a rank differs from rank 0.
  void require_same(const Facts& facts, const std::string& advice) const;
  /// If any rank finds a checkpoint damaged in `body`, all throw that.
  void sharing_damage(const std::function<void()>& body) const;
};

}  // namespace trimtab
