#pragma once

#include <map>

#include "compile/parameter_store.h"
#include "model/pass.h"

namespace trimtab {

/// Makes weights present as the layers of one segment name them, and sends their gradients home.
///
/// Resident state is used where it lies. Other weights are prefetched and gathered into a buffer
/// of the segment; other gradients collect in one, and leave it while the next layer computes.
/// Packed weights are dequantised each time that they are named, so only one matmul's exist at
/// once.
class WeightSchedule : public Weights {
 public:
  WeightSchedule(Builder& builder, const Model& model, const ParameterStore& store, DType dtype)
      : builder_(builder), model_(model), store_(store), dtype_(dtype) {}

  View value(const Fused& parameters) override;
  View gradient(const Fused& parameters) override;

  /// Lets go of all that the layer made present.
  void end_layer();

 private:
  /// A group's buffers of the segment.
  struct Present {
    View weights;
    View gradient;
  };

  Present& present(ParameterId parameter);
  View whole_buffer(const Stored& stored);
  View dequantize(const Fused& parameters, const View& words);
  View gather(const Stored& weights);
  void let_go(std::size_t group);
  void send_home(const View& whole, const Stored& gradient);

  Builder& builder_;
  const Model& model_;
  const ParameterStore& store_;
  DType dtype_;                             ///< That packed weights are computed in.
  std::map<std::size_t, Present> present_;  ///< By group.
  std::optional<std::size_t> slice_;        ///< The group of the slice that is present.
};

}  // namespace trimtab
