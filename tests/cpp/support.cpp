#include "support.h"

#include <doctest/doctest.h>
#include <sys/mman.h>
#include <unistd.h>

#include <random>

#include "core/text.h"
#include "trimtab/error.h"

namespace trimtab::test {

JobSettings small_job(const std::vector<std::string>& lora_modules) {
  JobSettings settings;
  settings.model.config = R"({"model_type": "qwen2", "vocab_size": 1000, "hidden_size": 96,
    "intermediate_size": 200, "num_hidden_layers": 4, "num_attention_heads": 6,
    "num_key_value_heads": 2})";
  for (const std::string& module : lora_modules) settings.model.lora.push_back({module, 4, 2});
  settings.model.lora_dropout = 0.1F;
  settings.target.threads = 2;
  settings.longest_row = 200;
  settings.step_tokens = 800;
  return settings;
}

RowFile random_rows(const std::vector<int>& lengths) {
  std::mt19937 random(1);
  std::vector<std::int32_t> words;
  for (const int length : lengths) {
    words.push_back(length);
    const std::size_t first = words.size();
    for (int i = 0; i < length; ++i) words.push_back(static_cast<std::int32_t>(random() % 1000));
    for (int i = 0; i < length; ++i) words.push_back(i < length / 2 ? kNoLabel : words[first + i]);
  }
  const int descriptor = memfd_create("rows", 0);
  REQUIRE(write(descriptor, words.data(), words.size() * 4) == std::ssize(words) * 4);
  RowFile rows(cat("/proc/self/fd/", descriptor), 1000);
  close(descriptor);
  return rows;
}

View& operand(Op& op, std::string_view name) {
  const std::vector<FieldSpec>& specs = op.spec->operands;
  return op.operands.at(index_of(std::ranges::find(specs, name, &FieldSpec::name) - specs.begin()));
}

void check_rejected(const std::function<void()>& action, const std::string& words) {
  std::string message = "nothing was thrown";
  try {
    action();
  } catch (const Error& error) {
    message = error.what();
  }
  INFO("expected: ", words, "; got: ", message);
  CHECK(message.find(words) != std::string::npos);
}

}  // namespace trimtab::test
