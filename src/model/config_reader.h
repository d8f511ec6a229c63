#pragma once

#include <cstdint>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace trimtab {

/// The largest sizes that a config may give, as docs/models.md states them. They keep every product
/// inside 64 bits, every index inside 32, and a job's program short enough to plan.
namespace limit {

inline constexpr std::int64_t kLayers = 1024;
inline constexpr std::int64_t kHeads = 1024;
inline constexpr std::int64_t kHeadDim = 4096;
inline constexpr std::int64_t kHidden = 65536;
inline constexpr std::int64_t kIntermediate = 1048576;
/// Of a convolution.
inline constexpr std::int64_t kTaps = 64;
/// Of the vocabulary, and of learned positions.
inline constexpr std::int64_t kTableRows = 4194304;
inline constexpr std::int64_t kTableWeights = 1ULL << 34U;
/// Of all layers together.
inline constexpr std::int64_t kLayerWeights = 1ULL << 40U;
/// In a window, or in the context that RoPE is scaled for.
inline constexpr std::int64_t kTokens = INT32_MAX;

}  // namespace limit

/// Typed access to an object of config.json. A null counts as absent, and a value of the wrong
/// type is an InputError that names the key.
class ConfigReader {
 public:
  explicit ConfigReader(const std::string& text);

  [[nodiscard]] bool has(const std::string& key) const;
  [[nodiscard]] bool empty() const;
  /// True if the key is written out, even as null.
  [[nodiscard]] bool mentions(const std::string& key) const;
  /// A whole number from 1 to `most`; required unless there is a fallback.
  [[nodiscard]] std::int64_t size(const std::string& key, std::int64_t most,
                                  std::optional<std::int64_t> fallback = {}) const;
  [[nodiscard]] std::int64_t integer(const std::string& key, std::int64_t fallback) const;
  /// A number of at least 0 that fp32 can hold; required unless there is a fallback.
  [[nodiscard]] double number(const std::string& key, std::optional<double> fallback = {}) const;
  /// The same of at least 1e-6, which a factor or a base has to be.
  [[nodiscard]] double positive(const std::string& key, std::optional<double> fallback = {}) const;
  [[nodiscard]] bool flag(const std::string& key, bool fallback) const;
  [[nodiscard]] std::string text(const std::string& key, const std::string& fallback) const;
  [[nodiscard]] std::vector<std::string> texts(const std::string& key) const;
  /// Each is at least 0.
  [[nodiscard]] std::vector<double> numbers(const std::string& key) const;
  [[nodiscard]] std::vector<std::string> keys() const;
  /// With the values of `defaults` for the keys that it does not mention.
  [[nodiscard]] ConfigReader over(const ConfigReader& defaults) const;
  [[nodiscard]] ConfigReader over(const char* defaults) const {
    return over(ConfigReader(defaults));
  }
  /// A nested object; an empty one if absent.
  [[nodiscard]] ConfigReader object(const std::string& key) const;

  /// Throws an InputError with the key, its value and `problem`.
  [[noreturn]] void reject(const std::string& key, std::string_view problem) const;

 private:
  ConfigReader(std::shared_ptr<const nlohmann::json> values, std::string prefix);

  std::shared_ptr<const nlohmann::json> values_;
  std::string prefix_;
};

}  // namespace trimtab
