#pragma once

#include <string>
#include <vector>

#include "ops/definition.h"
#include "program/overlap.h"

namespace trimtab {

/// Collects buffers and ops, and turns them into a Program.
class Builder {
 public:
  explicit Builder(const Target& target, const DeviceMesh& mesh = {}, bool simulates_gpu = false);

  /// The buffers so far; the ops come with `finish`.
  [[nodiscard]] const Program& program() const { return program_; }

  View add_buffer(Buffer buffer);
  /// A buffer that lives within the current segment.
  View activation(std::string name, DType dtype, Extent rows, int64_t cols);
  View activation_like(std::string name, const View& like);

  /// Starts a segment, and returns its index in the program.
  std::size_t begin_segment(Phase phase, std::string name);
  void emit(Op op);
  template <class Kind>
  void emit(const OperandsOf<Kind>& operands, AttrsOf<Kind> attrs = {},
            const Placement& placement = {}) {
    emit(make_op<Kind>(operands, std::move(attrs), placement));
  }
  /// Emits a collective on the stream of its axis, unless no other rank lies along that.
  void communicate(Op op);
  template <class Kind>
  void communicate(const OperandsOf<Kind>& operands) {
    communicate(make_op<Kind>(operands));
  }
  void all_reduce(const View& sum, Axis axis);
  /// Emits an op of another stream, to start as early as the stretch before this one.
  void prefetch(Op op);
  /// Emits an op before the last that reads `buffer`. It must depend on none from there on.
  void emit_before_reader(BufferId buffer, Op op);
  /// Emits an op at the end of the current phase's first segment.
  void emit_at_start(Op op);
  /// Ends a stretch of work, such as a layer's forward. Other streams run at most a stretch ahead
  /// of compute or behind it, which bounds the buffers that they hold.
  void end_stretch() { ++stretch_; }

  /// Drops the ops whose results nothing uses, fuses a residual with the norm after it, gives ops
  /// their scratch, awaits those of other streams, and releases each segment's buffers after their
  /// last use.
  ///
  /// So a layer emits its whole backward, and may emit a forward twice: what is not needed below
  /// the lowest trainable weight, or for a recomputation, goes away here.
  Program finish() &&;

 private:
  Program program_;
  std::vector<std::vector<Draft>> drafts_;  ///< By segment.
  int stretch_ = 0;
};

}  // namespace trimtab
