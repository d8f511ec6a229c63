#pragma once

// Which experts each token goes to, and the loss that keeps their loads even. Every rank of a
// tensor group routes all tokens alike, and takes its term of the gradient back.

#include "model/linear.h"
#include "model/module_builder.h"
#include "ops/kinds/routing.h"

namespace trimtab {

struct RouterSpec {
  std::string module;
  RouteAttrs route;
  bool bias = false;
  bool corrected = false;  ///< A stored bias, which does not train, counts in the choice.
  /// As Gemma's: it norms its input, has a linear module within, and a factor for each expert.
  bool scaled = false;
};

class Router {
 public:
  struct Routed {
    View weights;  ///< [tokens, experts]
    /// From the rank's term of their gradient, which it spoils, to its term of that of x.
    std::function<View(const View& dweights, const View& x)> backward;
  };

  Router(const RouterSpec& spec, ModuleBuilder& modules, const std::string& prefix);

  Routed forward(Pass& pass, const View& x) const;

 private:
  void count(Pass& pass, const View& chosen, const View& scores) const;
  /// Times the factor of each expert.
  [[nodiscard]] View scaled(Pass& pass, const View& weights) const;

  RouteAttrs route_;
  int64_t layer_;  ///< Among those with experts.
  Linear logits_;
  Fused correction_;
  std::optional<Norm> norm_;
  float logit_scale_ = 1;
  Fused factors_;
};

/// Lets the routers of the next forward add to `loads`, and to the sums of the balancing loss.
void begin_routing(Pass& pass, const View& loads);
/// Ends that forward: adds each row's balancing loss to `total`, and leaves its gradient for them.
void end_routing(Pass& pass, const View& total);

}  // namespace trimtab
