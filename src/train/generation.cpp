#include "train/generation.h"

#include <algorithm>

#include "core/text.h"
#include "trimtab/error.h"

namespace trimtab {
namespace {

struct Sequence {
  int64_t row = 0;
  Tokens tokens = {};  ///< None in a slot that is free.
  int64_t cached = 0;
  int64_t most = 0;

  [[nodiscard]] int64_t unread() const { return std::ssize(tokens) - cached; }
};

void check_prompts(const std::vector<Tokens>& prompts, const Job& job) {
  const int64_t words = job.model.architecture.vocabulary;
  for (std::size_t row = 0; row < prompts.size(); ++row) {
    const Tokens& prompt = prompts[row];
    const std::string which = prompts.size() == 1 ? "the prompt" : cat("prompt ", row + 1);
    if (prompt.empty() || std::ssize(prompt) > job.settings.cache.length) {
      throw InputError(cat(which, " has ", prompt.size(), " tokens, but there is room for 1 to ",
                           job.settings.cache.length));
    }
    if (const auto [least, most] = std::ranges::minmax(prompt); least < 0 || most >= words) {
      throw InputError(cat(which, " has the id ", least < 0 ? least : most, ", but the model has ",
                           words, " words; use the model's own tokenizer"));
    }
  }
}

/// Each sequence gets a token, and the oldest get what is left.
std::vector<Continuation> next_parts(const std::vector<Sequence>& slots, int64_t capacity) {
  std::vector<Continuation> parts;
  for (const Sequence& sequence : slots) {
    if (sequence.unread() > 0)
      parts.push_back({&sequence - slots.data(), sequence.tokens, sequence.cached, 1});
  }
  std::ranges::sort(parts, {},
                    [&](const Continuation& part) { return slots[index_of(part.slot)].row; });
  int64_t left = capacity - std::ssize(parts);
  for (Continuation& part : parts) {
    part.count += std::min(left, slots[index_of(part.slot)].unread() - 1);
    left -= part.count - 1;
  }
  return parts;
}

}  // namespace

void generate(Session& session, const Generation& generation, const std::vector<int64_t>& stop_ids,
              const OnToken& on_token) {
  const Job& job = session.job();
  const auto& [prompts, sampling, first_row] = generation;
  const CacheSize cache = job.settings.cache;
  if (cache.slots == 0) throw InputError("the job was planned with no room to generate");
  if (job.model.architecture.scores)
    throw InputError("a reward model gives scores, and no replies");
  check_prompts(prompts, job);
  const int64_t causal_up_to = job.model.architecture.causal_up_to();
  const RandomKey key(session.settings().seed, RandomUse::Sampling);

  session.begin_generation();
  std::vector<Sequence> slots(index_of(cache.slots));
  for (int64_t next_row = 0;;) {
    for (Sequence& slot : slots) {
      if (!slot.tokens.empty() || next_row == std::ssize(prompts)) continue;
      const Tokens& prompt = prompts[index_of(next_row)];
      // The last token is never taken in.
      slot = {next_row++, prompt, 0,
              std::min(std::ssize(prompt) + sampling.max_new_tokens, cache.length + 1)};
    }
    const std::vector<Continuation> parts = next_parts(slots, job.generated_tokens());
    if (parts.empty()) break;
    std::vector<Sequence*> ready;
    for (const Continuation& part : parts) {
      Sequence& sequence = slots[index_of(part.slot)];
      sequence.cached += part.count;
      if (sequence.unread() == 0) ready.push_back(&sequence);
    }
    const Tokens words = session.extend(parts, [&](std::size_t i, std::span<float> logits) {
      return choose_word(logits, sampling,
                         key.with(first_row + ready[i]->row).with(ready[i]->cached));
    });
    for (std::size_t i = 0; i < ready.size(); ++i) {
      if (words[i] == kNoWord)
        throw Error(
            "a logit is not finite; check the model's weights for NaN and infinity, and prefer "
            "bf16 to fp16");
      Sequence& sequence = *ready[i];
      sequence.tokens.push_back(words[i]);
      // From that length on, the earlier tokens too have other values.
      if (sequence.cached == causal_up_to) sequence.cached = 0;
      Stop stop = std::ssize(sequence.tokens) == sequence.most ? Stop::Length : Stop::NotYet;
      if (std::ranges::count(stop_ids, words[i]) > 0) stop = Stop::Eos;
      on_token(sequence.row, words[i], stop);
      if (stop != Stop::NotYet) sequence = {};
    }
  }
  session.end_generation();
}

}  // namespace trimtab
