#include "trimtab/trainer.h"

#include <doctest/doctest.h>
#include <unistd.h>

#include "core/folder.h"
#include "core/text.h"
#include "support.h"

namespace trimtab::test {
namespace {

/// A job on random weights, in a folder that goes with it.
struct SmallJob {
  SmallJob() {
    write_file(folder / "model/config.json", small_job().model.config);
    settings.model_folder = folder / "model";
    settings.random_weights = true;
    settings.run.batch_size = 2;
    settings.run.max_steps = 4;
    settings.run.learning_rate = 1e-3;
  }
  ~SmallJob() {
    std::error_code ignored;
    std::filesystem::remove_all(folder, ignored);
  }

  [[nodiscard]] Trainer trainer() const { return {settings, rows, rows}; }

  Path folder = std::filesystem::temp_directory_path() / cat("trimtab-trainer-", getpid());
  TrainerSettings settings;
  std::vector<TokenRow> rows{{std::vector(90, 7)}, {{3, 1, 4, 1, 5}}, {std::vector(200, 9)}};
};

TEST_CASE_FIXTURE(SmallJob, "a Trainer fits its budget, or says that it cannot") {
  const std::int64_t roomy = trainer().device_bytes();
  settings.device_bytes = roomy - 1;
  CHECK(trainer().device_bytes() < roomy);
  settings.device_bytes = 1000;
  CHECK_THROWS_AS(static_cast<void>(trainer()), OutOfMemory);
}

TEST_CASE_FIXTURE(SmallJob, "pauses and a resume change no bit of a Trainer's result") {
  settings.lora.emplace();
  settings.quantisation = Quantisation::Nf4;
  Trainer whole = trainer();
  whole.train();
  whole.save_model(folder / "whole");

  settings.output_dir = folder / "out";
  settings.resume = true;
  const auto pause = [](const TrainedStep& /*step*/) { return false; };
  trainer().train(pause);
  CHECK(is_present(folder / "out/checkpoint-1"));
  Trainer resumed = trainer();
  for (int step = 2; step <= 4; ++step) {
    CHECK(!is_present(folder / "out/adapter_model.safetensors"));
    resumed.train(pause);
  }
  CHECK(read_file(folder / "out/adapter_model.safetensors") ==
        read_file(folder / "whole/adapter_model.safetensors"));
  CHECK(resumed.evaluate() == whole.evaluate());
}

TEST_CASE_FIXTURE(SmallJob, "a Trainer refuses settings that it would ignore") {
  settings.run.save.steps = 1;
  check_rejected([&] { static_cast<void>(trainer()); }, "only with an output_dir");
}

}  // namespace
}  // namespace trimtab::test
