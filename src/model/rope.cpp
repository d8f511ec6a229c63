#include "model/rope.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "core/text.h"

namespace trimtab {
namespace {

double positive(const ConfigReader& place, const std::string& key,
                std::optional<double> fallback = {}) {
  const double value = place.number(key, fallback);
  // A smaller base or factor could make an angle overflow.
  if (value < 1e-6) place.reject(key, "expected a number of at least 1e-6");
  return value;
}

/// Slows each frequency by `factor`, but for the share of it that `kept` gives for its index.
template <class Kept>
void slow_down(Rope& rope, double factor, const Kept& kept) {
  for (std::size_t i = 0; i < rope.frequencies.size(); ++i) {
    const double share = std::clamp(kept(i), 0.0, 1.0);
    rope.frequencies[i] = static_cast<float>(rope.frequencies[i] * (share + (1 - share) / factor));
  }
}

double original_context(const ConfigReader& config, const ConfigReader& scaling) {
  const std::string key = "original_max_position_embeddings";
  if (config.has(key)) return static_cast<double>(config.size(key, limit::kTokens));
  return static_cast<double>(scaling.has(key)
                                 ? scaling.size(key, limit::kTokens)
                                 : config.size("max_position_embeddings", limit::kTokens));
}

/// Slows the frequencies whose wavelength exceeds the original context, with a smooth transition.
void scale_llama3(const ConfigReader& config, const ConfigReader& scaling, Rope& rope) {
  const double factor = positive(scaling, "factor");
  const double low = scaling.number("low_freq_factor");
  const double high = scaling.number("high_freq_factor");
  const double context = original_context(config, scaling);
  if (high <= low) scaling.reject("high_freq_factor", "it must exceed low_freq_factor");
  slow_down(rope, factor, [&](std::size_t i) {
    return (context * rope.frequencies[i] / (2 * std::numbers::pi) - low) / (high - low);
  });
}

/// The same with a transition that is linear in the channel, and with sharper attention.
void scale_yarn(const ConfigReader& config, const ConfigReader& scaling, double theta, Rope& rope) {
  const double context = original_context(config, scaling);
  const double factor =
      scaling.has("factor")
          ? positive(scaling, "factor")
          : static_cast<double>(config.size("max_position_embeddings", limit::kTokens)) / context;
  const auto pairs = static_cast<double>(rope.frequencies.size());
  const auto pair_that_turns = [&](const char* key, double fallback) {
    const double turns = scaling.number(key, 0) > 0 ? scaling.number(key) : fallback;
    return pairs * std::log(context / (turns * 2 * std::numbers::pi)) / std::log(theta);
  };
  double low = pair_that_turns("beta_fast", 32);
  double high = pair_that_turns("beta_slow", 1);
  if (scaling.flag("truncate", true))
    std::tie(low, high) = std::pair(std::floor(low), std::ceil(high));
  low = std::max(low, 0.0);
  high = std::min(high, 2 * pairs - 1);
  const double width = high == low ? 0.001 : high - low;
  slow_down(rope, factor,
            [&](std::size_t i) { return 1 - (static_cast<double>(i) - low) / width; });

  const auto sharpening = [&](double weight) {
    return 1 + 0.1 * weight * std::log(std::max(factor, 1.0));
  };
  const double own = scaling.number("mscale", 0);
  const double of_all = scaling.number("mscale_all_dim", 0);
  rope.scale = static_cast<float>(
      scaling.number("attention_factor",
                     own > 0 && of_all > 0 ? sharpening(own) / sharpening(of_all) : sharpening(1)));
}

}  // namespace

Rope read_rope(const ConfigReader& config, int64_t head_dim, const RopeDefaults& defaults) {
  // Transformers 4 has rope_scaling and top-level keys; 5 merges them into rope_parameters.
  const ConfigReader scaling =
      config.object(config.object("rope_scaling").empty() ? "rope_parameters" : "rope_scaling");
  for (const char* key : {"full_attention", "sliding_attention"}) {
    if (scaling.has(key)) scaling.reject(key, "all layers must have the same RoPE");
  }
  const auto place_of = [&](const char* key) { return scaling.has(key) ? scaling : config; };
  const double theta = positive(place_of("rope_theta"), "rope_theta", defaults.theta);
  const char* share_key = "partial_rotary_factor";
  const double share = place_of(share_key).number(share_key, defaults.share.value_or(1));
  if (share != 1 && !defaults.share)
    place_of(share_key).reject(share_key, "this family has no partial rotation");
  const auto turning = static_cast<int64_t>(static_cast<double>(head_dim) * std::min(share, 2.0));
  if (turning % 2 != 0 || turning == 0 || turning > head_dim) {
    place_of(share_key).reject(
        share == 1 ? "head_dim" : share_key,
        cat("RoPE needs an even number of a head's ", head_dim, " channels, not ", turning));
  }

  // In fp32, as Transformers does: far positions magnify the last bit of a frequency.
  Rope rope;
  for (int64_t i = 0; i < turning; i += 2) {
    rope.frequencies.push_back(1 / std::pow(static_cast<float>(theta),
                                            static_cast<float>(i) / static_cast<float>(turning)));
  }
  const std::string key = scaling.has("rope_type") ? "rope_type" : "type";
  const std::string type = scaling.text(key, "default");
  if (type == "linear") {
    slow_down(rope, positive(scaling, "factor"), [](std::size_t) { return 0.0; });
  } else if (type == "llama3") {
    scale_llama3(config, scaling, rope);
  } else if (type == "yarn") {
    if (theta <= 1) place_of("rope_theta").reject("rope_theta", "YaRN needs a number above 1");
    scale_yarn(config, scaling, theta, rope);
  } else if (type != "default") {
    scaling.reject(key, "only default, linear, llama3 and yarn RoPE are supported");
  }
  return rope;
}

}  // namespace trimtab
