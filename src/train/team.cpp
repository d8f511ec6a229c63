#include "train/team.h"

#include "core/text.h"
#include "trimtab/error.h"

namespace trimtab {
namespace {

template <class Kind>
struct Unanimous : Kind, OfAllRanks {
  explicit Unanimous(const std::string& message) : Kind(message) {}
};

}  // namespace

void unanimously(const std::function<void()>& body) {
  try {
    body();
  } catch (const DamagedCheckpoint& error) {
    throw Unanimous<DamagedCheckpoint>(error.what());
  } catch (const InputError& error) {
    throw Unanimous<InputError>(error.what());
  } catch (const OutOfMemory& error) {
    throw Unanimous<OutOfMemory>(error.what());
  }
}

std::vector<Json> Team::on_node(const Json& own) const {
  const std::vector<Json> values = gather(own);
  const auto first = values.begin() + (rank - local_rank);
  return {first, first + local_ranks};
}

Json Team::from_leader(const std::function<Json()>& compute) const {
  return gather(leads() ? compute() : Json()).front();
}

bool Team::all(bool holds) const {
  return std::ranges::all_of(gather(holds), [](const Json& value) { return value.get<bool>(); });
}

int64_t Team::most(int64_t own) const {
  for (const Json& value : gather(own)) own = std::max(own, value.get<int64_t>());
  return own;
}

void Team::require_same(const Facts& facts, const std::string& advice) const {
  Json own;
  if (const auto found = difference(from_leader([&] { return facts; }), facts)) {
    own = cat("the ranks differ: ", found->name, " is ", found->ours, " on rank 0, but ",
              found->theirs, " on rank ", rank, "; ", advice);
  }
  for (const Json& problem : gather(own)) {
    if (problem.is_string()) throw Unanimous<InputError>(problem.get<std::string>());
  }
}

void Team::sharing_damage(const std::function<void()>& body) const {
  std::string own;
  try {
    body();
  } catch (const DamagedCheckpoint& error) {
    own = error.what();
  }
  for (const Json& damage : gather(own)) {
    if (is_set(damage)) throw Unanimous<DamagedCheckpoint>(damage.get<std::string>());
  }
}

}  // namespace trimtab
