#pragma once

#include <map>
#include <vector>

#include "compile/parameter_store.h"
#include "model/pass.h"

namespace trimtab {

/// Makes weights present as the layers of one segment name them, and sends their gradients home.
///
/// Resident state is used where it lies. Other weights are prefetched and gathered into a buffer
/// of the segment; other gradients collect in one, and leave it while the next layer computes.
/// The cpu set multiplies packed weights as they are. For other sets they are dequantised each time
/// that they are named, so only one matmul's exist at once, or two if the schedule `decodes_ahead`:
/// on the copy stream, beside the matmul before.
class WeightSchedule : public Weights {
 public:
  WeightSchedule(Builder& builder, const Model& model, const ParameterStore& store, DType dtype,
                 bool decodes_ahead)
      : builder_(builder),
        model_(model),
        store_(store),
        dtype_(dtype),
        decodes_ahead_(decodes_ahead) {}

  View value(const Fused& parameters) override;
  std::vector<PackedMatrix> packed(const Fused& parameters) override;
  View stored(ParameterId parameter) override;
  View gradient(const Fused& parameters) override;

  /// Lets go of all that the layer made present. A decoder layer's gradient may reach its home
  /// only with the next call, so that of the embedding has to follow the lowest layer's.
  void end_layer();

 private:
  /// A group's buffers of the segment.
  struct Present {
    View weights;
    View gradient;
  };

  /// A rank's part of a gradient that has been sent to the host, and is still to be added there.
  struct Arrival {
    View part;
    const Stored* gradient;
  };

  Present& present(ParameterId parameter);
  /// The flat buffer of their group, made present.
  View weights_of(const Fused& parameters);
  View whole_buffer(const Stored& stored);
  View dequantize(const Fused& parameters, const View& words);
  View gather(const Stored& weights);
  void let_go(std::size_t group);
  void send_home(const View& whole, const ParameterGroup& group);
  void add_on_host(const View& part, const Stored& gradient, Stream stream);

  Builder& builder_;
  const Model& model_;
  const ParameterStore& store_;
  DType dtype_;  ///< That packed weights are computed in.
  bool decodes_ahead_;
  View decoded_;                            ///< The last that was, in this layer.
  std::map<std::size_t, Present> present_;  ///< By group.
  std::optional<std::size_t> slice_;        ///< The group of the slice that is present.
  std::vector<Arrival> arrivals_;
};

}  // namespace trimtab
