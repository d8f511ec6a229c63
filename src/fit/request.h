#pragma once

// A job as its user describes it, before anything is chosen.

#include "core/json.h"
#include "data/row_file.h"
#include "model/settings.h"

namespace trimtab {

/// The settings that change only memory and speed. Those that are left out are chosen.
struct LayoutSettings {
  static constexpr int64_t kAllLayers = -1;

  std::optional<int> tensor_ranks;
  std::optional<int> expert_ranks;
  std::optional<bool> sequence_parallel;
  std::optional<int> zero_stage;
  std::optional<Offload> optimizer;
  std::optional<Offload> parameters;
  std::optional<Offload> activations;
  std::optional<std::int64_t> micro_batch_tokens;
  std::optional<std::int64_t> recomputed_layers;
  std::optional<std::int64_t> vocabulary_slices;
  std::optional<int> context_ranks;

  /// Both by the names that users know. Keys of other settings, nulls and "auto" are left out.
  static LayoutSettings of(const Json& settings);
  [[nodiscard]] Json to_json() const;

  /// The names of those that are left out, and that auto-fit weighs.
  [[nodiscard]] std::vector<std::string> open() const;
  [[nodiscard]] std::vector<std::string> fixed() const;
  [[nodiscard]] bool offloads_to_disk() const {
    return optimizer == Offload::Disk || parameters == Offload::Disk ||
           activations == Offload::Disk;
  }
};

/// A GPU by its maker's nominal figures; by default, an A100 of 80 GB.
struct GpuPreset {
  std::string name = "a100-80gb";
  double gibibytes = 79.1;
  double half_teraflops = 312;
  double single_teraflops = 19.5;
  // In GB/s; the links in one direction.
  double memory_speed = 2039;
  double host_link = 32;
  double peer_link = 300;
};

/// What the front knows of the machine.
struct Machine {
  std::optional<GpuPreset> preset;  ///< That the user named, or that the local GPU is.
  bool preset_is_named = false;
  bool gpus_have_bf16 = true;
  int gpus = 0;  ///< Of this node.
  std::string gpu_name;
  /// Before this job used it: of the rank's own, or before a launch the least of the job's.
  std::optional<std::int64_t> gpu_free_bytes;
  std::optional<double> network_speed;
  std::optional<double> disk_speed;
  bool measures_rates = true;        ///< Otherwise those of a usual CPU or GPU are assumed.
  std::optional<std::string> cache;  ///< A folder in which measurements are kept.
};

struct JobRequest {
  Target target;
  bool asks_for_aten = false;  ///< As against getting that set for want of another.
  bool simulates_gpu = false;  ///< As in JobSettings.
  DType compute_dtype = DType::F32;
  AdamSettings adam;
  ObjectiveSettings objective;
  CacheSize cache;
  int nodes = 1;
  int ranks_per_node = 1;
  LayoutSettings layout;
  std::int64_t rows_per_step = 1;  ///< Of all ranks. A tensor size that is chosen keeps them.
  std::int64_t eval_rows = 8;      ///< Of a tensor group, at once.
  std::int64_t bin_tokens = 0;     ///< If positive, a step counts bins of this many tokens.
  std::optional<std::int64_t> device_memory;
  std::optional<std::int64_t> host_memory;
  std::optional<std::int64_t> device_arena;  ///< As `device_memory`, without the runtime.
  std::optional<std::string> nvme_path;
  Machine machine;
  std::string advice_note;  ///< A last line under the remedies.

  [[nodiscard]] int ranks() const { return nodes * ranks_per_node; }
  /// The mesh, precision and budgets, by their settings' names. While these stay, so do a resumed
  /// run's choices.
  [[nodiscard]] Json site_settings() const;
};

/// Rows of about one length.
struct LengthClass {
  double share = 1;  ///< Of all rows.
  double mean = 1;
};

/// The longest row decides a job's memory, and the mean one its time.
struct Lengths {
  std::int64_t longest = 1;
  double mean = 1;
  double supervised_share = 1;
  std::optional<std::int64_t> longest_of_pair = {};  ///< As in JobSettings.
  std::vector<LengthClass> classes =
      {};  ///< Of the rows that the mean is of; none if they are alike.

  /// The mean and the share are those of the first.
  static Lengths of(const RowFile& rows, const RowFile* others);
  /// Of rows that are not known: the worst case.
  static Lengths up_to(std::int64_t max_length, const ObjectiveSettings& objective);
  [[nodiscard]] Lengths cut_to(std::int64_t max_length) const;
  [[nodiscard]] std::int64_t longest_sequence() const { return longest_of_pair.value_or(longest); }
};

}  // namespace trimtab
