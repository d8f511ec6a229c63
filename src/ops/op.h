#pragma once

#include <cstdint>
#include <variant>
#include <vector>

#include "ops/nf4.h"
#include "ops/view.h"

namespace trimtab {

/// Operands and meaning of each kind are in table.cpp.
enum class OpKind : std::uint8_t {
  Release,
  Await,
  Copy,
  AllGather,
  ReduceScatter,
  GatherTokens,
  ScatterTokens,
  AllReduce,
  Barrier,
  Feed,
  Fetch,
  Load,
  Store,
  Zero,
  Convert,
  Dequantize,
  Add,
  GatherRows,
  ScatterAddRows,
  Matmul,
  ColumnSum,
  Dropout,
  SplitKeys,
  Residual,
  RmsNorm,
  ResidualNorm,
  RmsNormBackward,
  HeadNorm,
  HeadNormBackward,
  LayerNorm,
  LayerNormBackward,
  TransposeHeads,
  RopeTable,
  Rope,
  Attention,
  AttentionBackward,
  SwiGlu,
  SwiGluBackward,
  Gelu,
  GeluBackward,
  HeadLoss,
  HeadStatistics,
  HeadCombine,
  HeadBackward,
  Sum,
  AdamW,
};
inline constexpr std::size_t kOpKinds = static_cast<std::size_t>(OpKind::AdamW) + 1;

enum class Stream : std::uint8_t { Compute, Communication, Copy };

/// The arrays of a micro-batch; see data/micro_batch.h.
enum class Input : std::uint8_t {
  Ids,
  Positions,
  RowEnds,
  Keys,
  SupervisedIndex,
  SupervisedKeys,
  Labels,
};
inline constexpr std::size_t kInputs = static_cast<std::size_t>(Input::Labels) + 1;

/// The numbers that the training loop reads back.
enum class Result : std::uint8_t { LossSum, GradientSquares };

/// What a load or store moves of its parameters: their values, or one of AdamW's moments.
enum class Role : std::uint8_t { Weights, Mean, Variance };

struct ReduceAttrs {
  Axis axis;
};
struct FeedAttrs {
  Input input;
};
struct FetchAttrs {
  Result result;
};
/// These parameters lie end to end, padded, and are cut into `parts` of `part_size`. The operand is
/// the piece from element `first` of the rank's own part.
struct TransferAttrs {
  std::vector<int> parameters;
  int parts = 1;
  Role role = Role::Weights;
  int64_t part_size = 0;
  int64_t first = 0;
};
struct TableAttrs {
  int64_t first_index =
      0;  ///< Of the table's first row. Indices outside the table are passed over.
  int64_t skipped_index = -1;
};
struct MatmulAttrs {
  bool transpose_a = false;
  bool transpose_b = false;
  float alpha = 1;
};
struct DropoutAttrs {
  float probability = 0;
  std::uint32_t first_channel = 0;  ///< Each module has its own range, and so its own masks.
};
struct NormAttrs {
  float epsilon;
};
struct RopeTableAttrs {
  std::vector<float> frequencies;
  float scale = 1;
};
struct RopeAttrs {
  bool inverse = false;
  int64_t head_dim = 0;  ///< 0 for the table's width. Channels beyond that width stay as they are.
};
struct AttentionAttrs {
  int64_t head_dim;
  int64_t longest_row;
  int64_t window = 0;  ///< If positive, a query sees only this many keys, its own included.
  float dropout = 0;   ///< The probability that a weight is dropped, after the softmax.
};
struct TransposeHeadsAttrs {
  int64_t outer;
  int64_t head_dim;
};
struct GeluAttrs {
  bool by_tanh = false;
};
struct HeadAttrs {
  float lora_scale = 0;
  int64_t first_word = 0;  ///< Of the slice of the vocabulary that the weight covers.
};
struct SumAttrs {
  bool squares = false;
};

using Attrs =
    std::variant<std::monostate, ReduceAttrs, FeedAttrs, FetchAttrs, TransferAttrs, TableAttrs,
                 MatmulAttrs, DropoutAttrs, NormAttrs, RopeTableAttrs, RopeAttrs, AttentionAttrs,
                 HeadAttrs, SumAttrs, AdamSettings, Nf4Layout, TransposeHeadsAttrs, GeluAttrs>;

/// Part `index` of `total` things that are cut into `parts`, which differ by one at most.
struct Cut {
  int64_t first;
  int64_t count;

  static constexpr Cut of(int64_t total, int64_t parts, int64_t index) {
    return {total * index / parts, total * (index + 1) / parts - total * index / parts};
  }
};

struct Op {
  OpKind kind;
  std::vector<View> operands;
  Attrs attrs = {};
  std::vector<View> scratch = {};
  /// An op on another stream than Compute starts after the compute ops before it, and after those
  /// of its own stream. It is in flight until the Await with the same ticket.
  Stream stream = Stream::Compute;
  int ticket = 0;
  /// If not 0, the op works on the rank's own among this many words or channels, cut over its
  /// tensor group. Its attributes count from the start of those, and its tables may end in a row of
  /// padding.
  int64_t cut = 0;
  /// Of this many neighbours in a tensor group, which would all do the same, only the first runs
  /// it.
  int copies = 1;
};

}  // namespace trimtab
