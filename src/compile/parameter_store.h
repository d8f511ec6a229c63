#pragma once

#include <vector>

#include "compile/job_settings.h"
#include "compile/optimizer.h"
#include "model/model.h"
#include "parallel/layout.h"
#include "program/builder.h"

namespace trimtab {

/// What a rank holds of one kind of a group's state.
struct Stored {
  View buffer;
  Home home;
  Axis axis = Axis::Data;             ///< Of the ranks that hold the same parameters.
  std::optional<ByteCode> code = {};  ///< Then the buffer holds words.

  explicit operator bool() const { return static_cast<bool>(buffer); }

  /// The rank's own among `parts`. What is held in parts has only those.
  [[nodiscard]] View share(int parts) const {
    return parts == home.parts ? buffer : buffer.share(parts, axis);
  }
  /// Those that a view of the buffer stands for.
  [[nodiscard]] int64_t elements(const View& flat) const {
    return code ? flat.cols / ops::ByteState::kWords * ops::ByteState::kBlock : flat.cols;
  }
  /// What holds some of those.
  [[nodiscard]] View piece(const View& flat, int64_t first, int64_t count) const {
    using ops::ByteState;
    return code ? flat.piece(ByteState::words_for(first), 1, ByteState::words_for(count))
                : flat.piece(first, 1, count);
  }
};

/// Parameters that are stored and updated alike, end to end in flat buffers: a block's own
/// matrices, its adapters, or all the model's vectors.
struct ParameterGroup {
  int block = 0;
  bool trainable = false;
  bool adapters = false;
  bool matrices = false;  ///< Vectors are small, so they stay whole on the device, in fp32.
  int copies = 1;         ///< This and the next two are as in Parameter.
  bool partial = false;
  bool decays = false;
  bool packed = false;  ///< Then its elements are words.
  bool of_experts = false;
  std::vector<ParameterId> members;
  int64_t size = 0;  ///< Padded, so that every rank's part is as large.
  Stored weights;    ///< What layers compute with.
  Stored master;     ///< The weights in fp32, where they train and are narrower.
  Stored gradient;
  Home optimizer;             ///< Of the master and the slots; the update runs there.
  std::vector<Stored> slots;  ///< In the optimizer's order.
};

/// Gives each parameter, its gradient and its optimizer state the place that the layout names.
/// Groups are flat so that one op can update, shard or move a block's worth at once.
class ParameterStore {
 public:
  ParameterStore(Builder& builder, const Model& model, const JobSettings& settings,
                 const std::vector<Slot>& slots);

  [[nodiscard]] const std::vector<ParameterGroup>& groups() const { return groups_; }
  [[nodiscard]] std::size_t group_of(ParameterId parameter) const;
  /// What the parameters take up of `flat`, a view of all of their group.
  [[nodiscard]] View within(const Fused& parameters, const View& flat) const;

  /// Among how many ranks the writing of this state is divided, so that each part has one writer.
  [[nodiscard]] int writers(const Stored& stored) const;
  /// The elements that pass through staging at once.
  [[nodiscard]] int64_t piece() const { return piece_; }

 private:
  struct Place {
    std::size_t group;
    int64_t offset;
  };

  const Model& model_;
  DeviceMesh mesh_;
  std::vector<ParameterGroup> groups_;
  std::vector<Place> places_;
  int64_t piece_ = 0;
};

}  // namespace trimtab
