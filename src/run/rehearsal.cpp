#include "run/rehearsal.h"

#include <random>

#include "data/row_writer.h"
#include "run/offload_files.h"
#include "train/loop.h"

namespace trimtab {
namespace {

constexpr const char* kConfig = R"({"model_type": "qwen2", "vocab_size": 1000, "hidden_size": 128,
  "intermediate_size": 320, "num_hidden_layers": 3, "num_attention_heads": 4,
  "num_key_value_heads": 2, "initializer_range": 0.08})";
constexpr std::array<std::size_t, 8> kLengths{150, 97, 31, 2, 64, 120, 9, 77};

File random_rows() {
  File file = File::in_memory();
  std::mt19937 random(0);
  for (const std::size_t length : kLengths) {
    std::vector<std::int32_t> ids(length);
    for (std::int32_t& id : ids) id = static_cast<std::int32_t>(random() % 100);
    append_row(file, ids, ids);
  }
  return file;
}

}  // namespace

std::vector<double> rehearse(const Target& target, DType dtype,
                             const std::optional<std::string>& disk_folder) {
  const RowFile rows(random_rows().path(), 1000);
  JobSettings settings{.model = {kConfig},
                       .target = target,
                       .compute_dtype = dtype,
                       .longest_row = rows.longest(),
                       .step_tokens = rows.longest()};
  if (disk_folder) {
    settings.distribution = {.zero_stage = 2,
                             .optimizer = Offload::Host,
                             .parameters = Offload::Disk,
                             .offload_activations = true,
                             .vocabulary_slices = 2};
  }
  const Job job = compile_job(settings, {rows.longest(), disk_folder ? 3 : 0});
  const RunSettings run{.batch_size = 4};
  const OffloadFiles files(job, {}, disk_folder.value_or(""));
  Session session(job, WeightSource(settings.model, {}, {}), run, {.files = files.paths()}, nullptr,
                  {.poison = true});
  Sampler sampler(rows, run);
  std::vector<double> losses;
  for (int64_t step = 1; step <= 4; ++step)
    losses.push_back(session.train_step(rows, sampler.rows_of(step - 1), step, 1e-3).loss);
  const auto go_on = [](int64_t) { return true; };
  losses.push_back(evaluate(session, rows, go_on).value_or(Means{})[kLoss].value());
  return losses;
}

}  // namespace trimtab
