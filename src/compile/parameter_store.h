#pragma once

#include <vector>

#include "model/pass.h"

namespace trimtab {

/// The parameters of one block that are stored and updated alike, end to end in flat buffers.
struct ParameterGroup {
  bool trainable = false;
  bool matrices = false;  ///< Matrices decay and are computed with in a narrow dtype; vectors not.
  std::vector<ParameterId> members;
  View master;  ///< What is loaded and saved; fp32 if it trains.
  View copy;    ///< The master in the compute dtype, where a trainable one differs from it.
  View gradient;
  View mean;
  View variance;
};

/// Decides where each parameter, its gradient and its optimizer state live: here, whole and on the
/// device. Groups are flat so that one op can update, shard or move a block's worth at once.
class ParameterStore : public Weights {
 public:
  ParameterStore(Builder& builder, const Model& model, const JobSettings& settings);

  View value(const Fused& parameters) override;
  View gradient(const Fused& parameters) override;
  [[nodiscard]] View master(ParameterId parameter) const;
  [[nodiscard]] const std::vector<ParameterGroup>& groups() const { return groups_; }

 private:
  struct Place {
    std::size_t group;
    int64_t offset;
  };

  [[nodiscard]] const Place& place(ParameterId parameter) const;
  /// The part of one of their group's buffers that the parameters take up.
  [[nodiscard]] View within(const Fused& parameters, View ParameterGroup::* buffer) const;

  const Model& model_;
  std::vector<ParameterGroup> groups_;
  std::vector<Place> places_;
};

}  // namespace trimtab
