#pragma once

#include <functional>

#include "train/sampling.h"
#include "train/session.h"

namespace trimtab {

using Tokens = std::vector<std::int32_t>;

enum class Stop : std::uint8_t { NotYet, Eos, Length };

struct Generation {
  std::vector<Tokens> prompts;
  Sampling sampling;
  /// A sampled word follows from the seed, its position and its row's number, which count from
  /// this.
  int64_t first_row = 0;
};

/// Hears each new token of a row, with whether it is the last. A stop id is one too.
using OnToken = std::function<void(int64_t row, std::int32_t token, Stop stop)>;

/// Replies to as many prompts at once as the cache has slots. The next takes a slot as soon as that
/// is free, and is read in beside the others' newest tokens.
void generate(Session& session, const Generation& generation, const std::vector<int64_t>& stop_ids,
              const OnToken& on_token);

}  // namespace trimtab
