// Teaches a model to count in token ids, and saves the result.
// Usage: counting MODEL_FOLDER OUTPUT_FOLDER [lora]

#include <trimtab/trainer.h>

#include <cstdio>
#include <numeric>

namespace {

std::vector<trimtab::TokenRow> counting_rows(std::int32_t first, std::size_t count) {
  std::vector<trimtab::TokenRow> rows(count);
  for (trimtab::TokenRow& row : rows) {
    row.ids.resize(24);
    std::iota(row.ids.begin(), row.ids.end(), first);
    first += 2;
  }
  return rows;
}

void fine_tune(const char* model, const char* output, bool lora) {
  trimtab::TrainerSettings settings;
  settings.model_folder = model;
  if (lora) settings.lora.emplace();
  settings.target.threads = 2;
  settings.run.batch_size = 4;
  settings.run.epochs = 3;
  settings.run.learning_rate = 2e-3;

  trimtab::Trainer trainer(settings, counting_rows(10, 16), counting_rows(11, 4));
  std::printf("planned %.1f MiB\n", static_cast<double>(trainer.device_bytes()) / (1 << 20));
  std::printf("before %.6f\n", trainer.evaluate());
  trainer.train([](const trimtab::TrainedStep& step) {
    std::printf("step %d loss %.4f\n", static_cast<int>(step.step), step.loss);
    return true;
  });
  std::printf("after %.6f\n", trainer.evaluate());
  trainer.save_model(output);
}

}  // namespace

int main(int count, char** words) {
  if (count < 3 || count > 4 || (count == 4 && std::string(words[3]) != "lora")) {
    std::fputs("usage: counting MODEL_FOLDER OUTPUT_FOLDER [lora]\n", stderr);
    return 2;
  }
  try {
    fine_tune(words[1], words[2], count == 4);
  } catch (const trimtab::Error& error) {
    std::fprintf(stderr, "error: %s\n", error.what());
    return 1;
  }
}
