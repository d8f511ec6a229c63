#pragma once

#include "compile/parameter_store.h"
#include "ops/kinds/host.h"

namespace trimtab {

/// Emits what works on the stored state itself, outside the layers, wherever that state lies.
class StateOps {
 public:
  StateOps(Builder& builder, const ParameterStore& store, const Optimizer& optimizer);

  /// A rank reads from the files only the parts that it holds.
  void load();
  /// Each rank writes its own part of what trains.
  void save_weights();
  void save_slots();

  void clear_gradients();
  /// Sums along the data axis the resident gradients, of `first_block` and above, not summed yet.
  void reduce_resident_gradients(int first_block);
  /// Then sums the terms that a tensor group has of the gradients of what it holds several times.
  void reduce_partial_gradients();
  /// Adds the squares of the rank's own part of every gradient, so that each element counts once.
  void sum_squares(const View& total);
  /// Runs the optimizer where its state lies, and brings the new weights to all who hold them.
  void update();

 private:
  void save(const ParameterGroup& group, const Stored& stored, std::string_view slot);
  /// Those that hold the same parameters.
  [[nodiscard]] int ranks_of(const ParameterGroup& group) const;
  void clear(const Stored& stored);
  void update(const ParameterGroup& group);
  void step(const ParameterGroup& group, const View& weights);
  /// Keeps the ranks' writes to shared weights apart from their reads.
  void barrier_if_shared(bool only_trainable);
  /// Loads or stores the rank's own among `parts`. What the host cannot reach goes in pieces.
  void transfer(bool loading, const ParameterGroup& group, const Stored& stored, int parts,
                std::string_view slot);

  Builder& builder_;
  const ParameterStore& store_;
  const Optimizer& optimizer_;
  std::vector<Slot> slots_;
  std::vector<const ParameterGroup*> trainable_;
  std::vector<const ParameterGroup*> unreduced_;  ///< By block.
};

}  // namespace trimtab
