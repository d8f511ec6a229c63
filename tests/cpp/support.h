#pragma once

#include <functional>
#include <string>
#include <vector>

#include "compile/job.h"
#include "data/row_file.h"

namespace trimtab::test {

/// A four-layer Qwen2 with grouped heads. With `lora_modules`, LoRA with dropout on those.
JobSettings small_job(const std::vector<std::string>& lora_modules = {});

/// Rows of these lengths, with random ids below 1000, and loss on the second half of each.
RowFile random_rows(const std::vector<int>& lengths);

/// Finds the ops of one kind, as a predicate.
template <class Kind>
bool is(const Op& op) {
  return op.is<Kind>();
}

/// To read or spoil one operand of an op.
View& operand(Op& op, std::string_view name);

/// Checks that `action` throws an error of the engine's whose message has `words` in it.
void check_rejected(const std::function<void()>& action, const std::string& words);

}  // namespace trimtab::test
