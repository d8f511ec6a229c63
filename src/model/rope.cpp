#include "model/rope.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "core/text.h"

namespace trimtab {
namespace {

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

/// How many times the original context the model is meant for.
double extension(const ConfigReader& config, const ConfigReader& scaling) {
  if (scaling.has("factor")) return scaling.positive("factor");
  return static_cast<double>(config.size("max_position_embeddings", limit::kTokens)) /
         original_context(config, scaling);
}

/// Slows the frequencies whose wavelength exceeds the original context, with a smooth transition.
void scale_llama3(const ConfigReader& config, const ConfigReader& scaling, Rope& rope) {
  const double factor = scaling.positive("factor");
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
  const double factor = extension(config, scaling);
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

/// In fp32, as Transformers does: far positions magnify the last bit of a frequency.
float wavelength(double theta, std::size_t pair, int64_t channels) {
  return std::pow(static_cast<float>(theta),
                  static_cast<float>(2 * pair) / static_cast<float>(channels));
}

/// Slows each frequency by a factor of its own, which is another in a row beyond the context.
void scale_longrope(const ConfigReader& config, const ConfigReader& scaling, double theta,
                    Rope& rope) {
  const std::size_t pairs = rope.frequencies.size();
  const auto slowed = [&](const char* key) {
    const std::vector<double> factors = scaling.numbers(key);
    if (factors.size() != pairs || std::ranges::min(factors) < 1e-6)
      scaling.reject(key, cat("LongRoPE needs ", pairs, " numbers of at least 1e-6"));
    std::vector<float> frequencies(pairs);
    for (std::size_t i = 0; i < pairs; ++i) {
      frequencies[i] = 1 / (static_cast<float>(factors[i]) *
                            wavelength(theta, i, 2 * static_cast<int64_t>(pairs)));
    }
    return frequencies;
  };
  rope.frequencies = slowed("short_factor");
  rope.long_frequencies = slowed("long_factor");
  const double context = original_context(config, scaling);
  const double factor = std::max(extension(config, scaling), 1.0);
  rope.context = static_cast<int64_t>(context);
  rope.scale = static_cast<float>(scaling.number(
      "attention_factor", std::sqrt(1 + std::log(factor) / std::log(std::max(context, 2.0)))));
}

Rope rope_of(const ConfigReader& config, const ConfigReader& scaling, int64_t head_dim,
             const RopeDefaults& defaults) {
  const std::string key = scaling.has("rope_type") ? "rope_type" : "type";
  std::string type = scaling.text(key, "default");
  if (defaults.calls_longrope_yarn && (type == "su" || type == "yarn")) type = "longrope";
  const bool has_theta = scaling.has("rope_theta");
  const ConfigReader& theta_place = has_theta ? scaling : config;
  const char* theta_key = has_theta ? "rope_theta" : defaults.theta_key;
  const double theta = theta_place.positive(theta_key, defaults.theta);

  const char* share_key = "partial_rotary_factor";
  const ConfigReader& share_place = scaling.has(share_key) ? scaling : config;
  const double share = share_place.number(share_key, defaults.share.value_or(1));
  // The proportional kind pairs all of a head's channels, and leaves the slowest pairs still.
  const bool proportional = type == "proportional";
  if (share != 1 && !defaults.share && !proportional)
    share_place.reject(share_key, "this family has no partial rotation");
  const auto turning = static_cast<int64_t>(static_cast<double>(head_dim) * std::min(share, 2.0));
  const int64_t paired = proportional ? head_dim : turning;
  if (paired % 2 != 0 || turning == 0 || turning > head_dim) {
    share_place.reject(
        share == 1 ? "head_dim" : share_key,
        cat("RoPE needs an even number of a head's ", head_dim, " channels, not ", turning));
  }
  Rope rope{std::vector<float>(index_of(paired / 2))};
  for (std::size_t i = 0; i < index_of(turning / 2); ++i)
    rope.frequencies[i] = 1 / wavelength(theta, i, paired);

  if (type == "linear" || (proportional && scaling.has("factor"))) {
    slow_down(rope, scaling.positive("factor"), [](std::size_t) { return 0.0; });
  } else if (type == "llama3") {
    scale_llama3(config, scaling, rope);
  } else if (type == "yarn") {
    if (theta <= 1) theta_place.reject(theta_key, "YaRN needs a number above 1");
    scale_yarn(config, scaling, theta, rope);
  } else if (type == "longrope") {
    scale_longrope(config, scaling, theta, rope);
  } else if (type != "default" && !proportional) {
    scaling.reject(
        key, "only default, linear, llama3, yarn, longrope and proportional RoPE are supported");
  }
  return rope;
}

}  // namespace

ConfigReader rope_parameters(const ConfigReader& config) {
  // Transformers 4 has rope_scaling and top-level keys; 5 merges them into rope_parameters.
  return config.object(config.object("rope_scaling").empty() ? "rope_parameters" : "rope_scaling");
}

Rope read_rope(const ConfigReader& config, int64_t head_dim, const RopeDefaults& defaults) {
  const ConfigReader scaling = rope_parameters(config);
  for (const char* key : {"full_attention", "sliding_attention"}) {
    if (scaling.has(key)) scaling.reject(key, "all layers must have the same RoPE");
  }
  return rope_of(config, scaling, head_dim, defaults);
}

Rope read_rope_by_type(const ConfigReader& config, bool sliding, int64_t head_dim,
                       const RopeDefaults& defaults) {
  const ConfigReader by_type = config.object("rope_parameters");
  for (const std::string& key : by_type.keys()) {
    if (key != "full_attention" && key != "sliding_attention")
      by_type.reject(key, "this family has it under full_attention and sliding_attention");
  }
  const ConfigReader own = by_type.object(sliding ? "sliding_attention" : "full_attention");
  const ConfigReader older = config.object("rope_scaling");
  return rope_of(config, sliding || older.empty() ? own : older.over(own), head_dim, defaults);
}

}  // namespace trimtab
