#pragma once

#include <algorithm>
#include <numeric>
#include <optional>
#include <string>
#include <vector>

#include "ops/op.h"
#include "ops/packed.h"

namespace trimtab {

using ParameterId = int;

/// Parameters that are used as one: matrices one below another, or vectors end to end.
using Fused = std::vector<ParameterId>;

/// How a parameter starts when no file provides it.
struct Initialiser {
  /// The last gives what Transformers does, for a single row that is all that its files lack.
  enum class Kind : std::uint8_t { Constant, Uniform, Normal, TorchNormal };
  Kind kind = Kind::Constant;
  float scale = 0;  ///< The constant, the bound, or the standard deviation.
};

/// The rows or the columns that a rank holds of a tensor.
struct Span {
  int64_t total = 1;    ///< That a tensor group holds between them.
  int parts = 1;        ///< That it cuts those into.
  int64_t first = 0;    ///< Where those start in the tensor.
  int64_t skipped = 0;  ///< Where a slice starts in the rank's part.
  /// The room on every rank. A part that is one short ends in zeros, which get no gradient.
  int64_t size = ceil_div(total, parts);

  /// Without that padding, and counted in the tensor.
  [[nodiscard]] Cut of(int part) const {
    const Cut cut = Cut::of(total, parts, part % parts);
    return {first + cut.first + skipped, std::min(size, cut.count - skipped)};
  }
  /// As Op::cut.
  [[nodiscard]] int64_t cut() const { return parts > 1 ? total : 0; }
};

/// What a parameter holds. An embedding or head with trained tokens is the sum of its other words
/// and the product of the places and the rows of those tokens.
enum class Content : std::uint8_t {
  Base,        ///< A tensor of the model, perhaps with words added.
  OtherWords,  ///< The same, with zeros for the trained tokens.
  TokenRows,   ///< [tokens, hidden]
  LoraFactor,
  Magnitude,  ///< DoRA's. It starts as the lengths of each output's weights in the base tensor.
  // The rest are in no adapter or checkpoint.
  TokenPlaces,  ///< [vocabulary, tokens]: 1 where a word is that token.
  Squares,      ///< Of those lengths.
  Buffer,       ///< A tensor of the model that never trains.
};

/// A rank's box of one logical tensor, as Transformers or PEFT stores it.
struct Parameter {
  std::string name;       ///< As it is saved.
  std::string base_name;  ///< Of the tensor that it starts from, in the files of a whole model.
  std::vector<int64_t> shape;
  Content content = Content::Base;
  /// What is made present together: each slice of the embedding, each layer, each of the head.
  int block = 0;
  bool adapter = false;  ///< It is saved in the adapter.
  bool trainable = false;
  bool decays = true;  ///< As in Transformers: all but the norms' weights and the biases.
  Initialiser initialiser;
  Span rows;  ///< What is no matrix counts as a vector, and has one.
  Span cols;
  int copies = 1;        ///< The neighbours in a tensor group that hold the same box.
  bool partial = false;  ///< Whether each of those gets only a term of its gradient.
  std::optional<PackedLayout> packed;
  /// The box is of whole experts, which are cut over the tensor and the expert axis together. Its
  /// rows are those of all dimensions but the last.
  bool of_experts = false;

  [[nodiscard]] bool is_matrix() const { return shape.size() == 2 || of_experts; }
  /// Of the whole tensor.
  [[nodiscard]] int64_t elements() const {
    return std::reduce(shape.begin(), shape.end(), int64_t{1}, std::multiplies{});
  }
  [[nodiscard]] bool is_slice() const { return rows.size < ceil_div(rows.total, rows.parts); }
  /// What it takes up where it is stored: elements, or the words that they are packed into.
  [[nodiscard]] int64_t size() const { return packed ? packed->words() : rows.size * cols.size; }
};

}  // namespace trimtab
