#include "model/rope.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace trimtab {
namespace {

/// Slows the frequencies whose wavelength exceeds the original context, with a smooth transition.
void scale_llama3(const ConfigReader& config, const ConfigReader& rope,
                  std::vector<float>& frequencies) {
  const double factor = rope.number("factor");
  const double low = rope.number("low_freq_factor");
  const double high = rope.number("high_freq_factor");
  const auto context = static_cast<double>(rope.has("original_max_position_embeddings")
                                               ? rope.size("original_max_position_embeddings")
                                               : config.size("max_position_embeddings"));
  if (factor <= 0) rope.reject("factor", "expected a positive number");
  if (high <= low) rope.reject("high_freq_factor", "it must exceed low_freq_factor");
  for (float& frequency : frequencies) {
    const double turns = context * frequency / (2 * std::numbers::pi);
    const double kept = std::clamp((turns - low) / (high - low), 0.0, 1.0);
    frequency = static_cast<float>(frequency * (kept + (1 - kept) / factor));
  }
}

}  // namespace

std::vector<float> rope_frequencies(const ConfigReader& config, std::int64_t head_dim) {
  // Transformers 4 has rope_scaling and a top-level rope_theta; 5 merges them into rope_parameters.
  const ConfigReader rope =
      config.object(config.has("rope_scaling") ? "rope_scaling" : "rope_parameters");
  for (const ConfigReader* place : {&config, &rope}) {
    if (place->number("partial_rotary_factor", 1) != 1) {
      place->reject("partial_rotary_factor", "partial rotation is not supported");
    }
  }
  const ConfigReader& theta_place = rope.has("rope_theta") ? rope : config;
  const auto theta = static_cast<float>(theta_place.number("rope_theta", 10000));
  if (theta <= 0) theta_place.reject("rope_theta", "expected a positive number");

  // In fp32, as Transformers does: far positions magnify the last bit of a frequency.
  std::vector<float> frequencies;
  for (std::int64_t i = 0; i < head_dim; i += 2) {
    frequencies.push_back(1 /
                          std::pow(theta, static_cast<float>(i) / static_cast<float>(head_dim)));
  }
  const std::string key = rope.has("rope_type") ? "rope_type" : "type";
  const std::string type = rope.text(key, "default");
  if (type == "llama3") {
    scale_llama3(config, rope, frequencies);
  } else if (type != "default") {
    rope.reject(key, R"(only "default" and "llama3" RoPE are supported)");
  }
  return frequencies;
}

}  // namespace trimtab
