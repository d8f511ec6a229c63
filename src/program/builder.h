#pragma once

#include <string>
#include <vector>

#include "program/program.h"

namespace trimtab {

/// Collects buffers and ops, and turns them into a Program.
class Builder {
 public:
  explicit Builder(const Target& target);

  View add_buffer(Buffer buffer);
  /// A buffer that lives within the current segment.
  View activation(std::string name, DType dtype, Extent rows, int64_t cols);
  View activation_like(std::string name, const View& like);

  /// Starts a segment, and returns its index in the program.
  std::size_t begin_segment(Phase phase, std::string name);
  void emit(Op op);
  void emit(OpKind kind, std::vector<View> operands, Attrs attrs = {});

  /// Drops the ops whose results nothing uses, gives the others their scratch, and releases each
  /// segment's buffers after their last use.
  ///
  /// So a layer emits its whole backward, and may emit a forward twice: what is not needed below
  /// the lowest trainable weight, or for a recomputation, goes away here.
  Program finish() &&;

 private:
  Program program_;
};

}  // namespace trimtab
