#pragma once

// A mixer is what a sublayer applies to the normed residual stream: attention, or an MLP.

#include <functional>
#include <memory>
#include <string>

#include "ops/view.h"

namespace trimtab {

class ModuleBuilder;
struct Pass;

/// What a mixer's forward gives.
struct Mixed {
  /// Emits the mixer's input again, which is cheaper than keeping it.
  using Input = std::function<View()>;
  /// Emits the backward from the gradient of `y`, and returns that of the input without the
  /// residual's. It calls `input` as late as it can, and is good for as long as the pass.
  using Backward = std::function<View(const View& dy, const Input& input)>;

  View y;
  Backward backward;
};

/// A mixer of one layer, with its parameters.
class Mixer {
 public:
  virtual ~Mixer() = default;
  /// Emits y = residual + f(x). x has all tokens; the other two are values of the residual stream.
  /// In the last layer those may have only the supervised tokens, and then so has x unless the
  /// mixer `looks_back`.
  virtual Mixed forward(Pass& pass, const View& x, const View& residual) const = 0;
  /// Whether a token's output depends on earlier tokens.
  [[nodiscard]] virtual bool looks_back() const { return true; }
};

/// Of the whole mixer, however it is cut. The work is the multiplications of a forward.
struct MixerCost {
  int64_t weights = 0;  ///< The elements of its matrices.
  int64_t per_token = 0;
  int64_t per_pair = 0;  ///< Of tokens in a row.

  MixerCost& operator+=(const MixerCost& other) {
    weights += other.weights;
    per_token += other.per_token;
    per_pair += other.per_pair;
    return *this;
  }
};

/// A mixer as a family describes it: its sizes, and the names of its modules within a layer.
class MixerSpec {
 public:
  virtual ~MixerSpec() = default;

  /// Adds its parameters, with `prefix` before their names, and cuts them over the tensor group.
  virtual std::unique_ptr<Mixer> build(ModuleBuilder& modules, const std::string& prefix) const = 0;
  [[nodiscard]] virtual bool divides_among(int64_t tensor_ranks) const = 0;
  /// The neighbours in a tensor group that hold the same key and value head.
  [[nodiscard]] virtual int kv_copies(int /*tensor_ranks*/) const { return 1; }

  [[nodiscard]] virtual MixerCost cost(int64_t hidden) const = 0;
  /// For messages, as in "an MLP of 14336".
  [[nodiscard]] virtual std::string summary() const = 0;
};

}  // namespace trimtab
