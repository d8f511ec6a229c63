#include "fit/request.h"

#include <cmath>
#include <map>
#include <ranges>

namespace trimtab {

NLOHMANN_JSON_SERIALIZE_ENUM(Offload,  // NOLINT: the library's own macro
                             {{Offload::None, "none"},
                              {Offload::Host, "cpu"},
                              {Offload::Disk, "nvme"}})

namespace {

constexpr const char* kRecomputed = "gradient_checkpointing";
constexpr const char* kActivations = "activation_offloading";
constexpr const char* kSlices = "vocabulary_slices";

void for_each_setting(auto& layout, const auto& visit) {
  visit("tensor_parallel_size", layout.tensor_ranks);
  visit("expert_parallel_size", layout.expert_ranks);
  visit("context_parallel_size", layout.context_ranks);
  visit("sequence_parallel", layout.sequence_parallel);
  visit("zero_stage", layout.zero_stage);
  visit("offload_optimizer", layout.optimizer);
  visit("offload_param", layout.parameters);
  visit(kActivations, layout.activations);
  visit("micro_batch_tokens", layout.micro_batch_tokens);
  visit(kRecomputed, layout.recomputed_layers);
  visit(kSlices, layout.vocabulary_slices);
}

std::vector<std::string> names_where(const LayoutSettings& layout, bool given) {
  std::vector<std::string> names;
  for_each_setting(layout, [&](std::string_view name, const auto& value) {
    if (value.has_value() == given && name != kSlices) names.emplace_back(name);
  });
  return names;
}

}  // namespace

LayoutSettings LayoutSettings::of(const Json& settings) {
  LayoutSettings layout;
  for_each_setting(layout, [&]<class T>(std::string_view name, std::optional<T>& value) {
    Json given = field(settings, name);
    if (name == kRecomputed && given.is_boolean()) given = given == true ? kAllLayers : 0;
    if (name == kActivations && given.is_boolean()) given = given == true ? "cpu" : "none";
    if (!given.is_null() && given != "auto") value = given.get<T>();
  });
  return layout;
}

Json LayoutSettings::to_json() const {
  Json settings = Json::object();
  for_each_setting(*this, [&](const char* name, const auto& value) {
    if (value) settings[name] = *value;
  });
  if (recomputed_layers && *recomputed_layers <= 0)
    settings[kRecomputed] = recomputed_layers == kAllLayers;
  if (activations && activations != Offload::Disk)
    settings[kActivations] = activations == Offload::Host;
  return settings;
}

std::vector<std::string> LayoutSettings::open() const { return names_where(*this, false); }
std::vector<std::string> LayoutSettings::fixed() const { return names_where(*this, true); }

Lengths Lengths::of(const RowFile& rows, const RowFile* others) {
  double tokens = 0;
  double supervised = 0;
  // Their rows and tokens, eight to a doubling.
  std::map<int64_t, std::pair<double, double>> classes;
  for (int64_t row = 0; row < rows.size(); ++row) {
    auto& [count, sum] = classes[std::llround(std::ceil(8 * std::log2(rows.length(row))))];
    ++count;
    sum += static_cast<double>(rows.length(row));
    tokens += static_cast<double>(rows.length(row));
    supervised += static_cast<double>(rows.supervised(row));
  }
  const RowFile& more = others == nullptr ? rows : *others;
  Lengths lengths{std::max(rows.longest(), more.longest()),
                  tokens / static_cast<double>(rows.size()), supervised / tokens};
  for (const auto& [count, sum] : std::views::values(classes))
    lengths.classes.push_back({count / static_cast<double>(rows.size()), sum / count});
  if (rows.sequences() > 1)
    lengths.longest_of_pair = std::max(rows.longest_sequence(), more.longest_sequence());
  return lengths;
}

Lengths Lengths::up_to(int64_t max_length, const ObjectiveSettings& objective) {
  if (!objective.of_pairs()) return {max_length, static_cast<double>(max_length)};
  return {2 * max_length, static_cast<double>(2 * max_length), 1, max_length};
}

Lengths Lengths::cut_to(int64_t max_length) const {
  Lengths cut = *this;
  cut.longest = std::min(longest, (longest_of_pair ? 2 : 1) * max_length);
  cut.mean = std::min(mean, static_cast<double>(cut.longest));
  for (LengthClass& one : cut.classes)
    one.mean = std::min(one.mean, static_cast<double>(cut.longest));
  if (longest_of_pair) cut.longest_of_pair = std::min(*longest_of_pair, max_length);
  return cut;
}

Json JobRequest::site_settings() const {
  return {{"nnodes", nodes},
          {"nproc_per_node", ranks_per_node},
          {"bf16", compute_dtype == DType::BF16},
          {"fp16", compute_dtype == DType::F16},
          {"device_memory", or_null(device_memory)},
          {"host_memory", or_null(host_memory)}};
}

}  // namespace trimtab
