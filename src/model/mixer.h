#pragma once

// A mixer is what a sublayer applies to the normed residual stream: attention, an MLP and so on.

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

/// The residual stream that an output goes to. In the last layer it may have only the supervised
/// tokens, and then so has the output.
struct Onto {
  View stream;
  bool adds = true;  ///< Otherwise the sum is left to the caller.

  [[nodiscard]] View addend() const { return adds ? stream : View{}; }
};

/// A mixer of one layer, with its parameters.
class Mixer {
 public:
  virtual ~Mixer() = default;
  /// Emits y = f(x) + onto.addend(), as a value of the residual stream. x has all tokens, or unless
  /// the mixer `looks_back` as few as that stream.
  virtual Mixed forward(Pass& pass, const View& x, const Onto& onto) const = 0;
  /// Whether it needs all tokens, as where a token's output depends on earlier ones.
  [[nodiscard]] virtual bool looks_back() const { return true; }
  /// Whether x is to be a value of the residual stream instead, of which ranks may have shares.
  [[nodiscard]] virtual bool takes_stream() const { return false; }
};

/// Of the whole mixer, however it is cut. The work is the multiplications of a forward.
struct MixerCost {
  int64_t weights = 0;    ///< The elements of its matrices.
  int64_t per_token = 0;  ///< Less than its weights, where a token goes to some experts only.
  int64_t per_pair = 0;   ///< Of tokens in a row.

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

  /// Beyond this length, a sequence's later tokens change what it makes of the earlier ones.
  [[nodiscard]] virtual int64_t causal_up_to() const { return INT64_MAX; }

  [[nodiscard]] virtual MixerCost cost(int64_t hidden) const = 0;
  /// For messages, as in "an MLP of 14336".
  [[nodiscard]] virtual std::string summary() const = 0;
};

}  // namespace trimtab
