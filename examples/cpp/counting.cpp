// Teaches a model to count in token ids, and saves the result. Started again after an interruption,
// it goes on from its last checkpoint.
// Usage: counting MODEL_FOLDER OUTPUT_FOLDER [full|lora|qlora] [OFFLOAD_FOLDER]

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

void fine_tune(const char* model, const char* output, const std::string& method,
               const char* offload_folder) {
  trimtab::TrainerSettings settings;
  settings.model_folder = model;
  if (method != "full") settings.lora.emplace();
  if (method == "qlora") settings.quantisation = trimtab::Quantisation::Nf4;
  if (offload_folder != nullptr) {
    settings.offload_folder = offload_folder;
    settings.offload_parameters = settings.offload_optimizer = trimtab::Offload::Disk;
  }
  settings.target.threads = 2;
  settings.run.batch_size = 4;
  settings.run.epochs = 3;
  settings.run.learning_rate = 2e-3;
  settings.output_dir = output;
  settings.resume = true;
  settings.run.log.steps = 1;
  settings.run.save.each_epoch = true;
  settings.save_total_limit = 1;

  trimtab::Trainer trainer(settings, counting_rows(10, 16), counting_rows(11, 4));
  std::printf("planned %.1f MiB\n", static_cast<double>(trainer.device_bytes()) / (1 << 20));
  std::printf("before %.6f\n", trainer.evaluate());
  trainer.train([](const trimtab::TrainedStep& step) {
    std::printf("step %d loss %.4f\n", static_cast<int>(step.step), step.loss);
    return std::fflush(stdout) == 0;
  });
  std::printf("after %.6f\n", trainer.evaluate());
}

}  // namespace

int main(int count, char** words) {
  const std::string method = count > 3 ? words[3] : "full";
  if (count < 3 || count > 5 || (method != "full" && method != "lora" && method != "qlora")) {
    std::fputs("usage: counting MODEL_FOLDER OUTPUT_FOLDER [full|lora|qlora] [OFFLOAD_FOLDER]\n",
               stderr);
    return 2;
  }
  try {
    fine_tune(words[1], words[2], method, count == 5 ? words[4] : nullptr);
  } catch (const trimtab::Error& error) {
    std::fprintf(stderr, "error: %s\n", error.what());
    return 1;
  }
}
