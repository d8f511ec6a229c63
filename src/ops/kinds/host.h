#pragma once

#include <string>

#include "ops/definition.h"

namespace trimtab {

/// The arrays of a micro-batch; see data/micro_batch.h.
enum class Input : std::uint8_t {
  Ids,
  Positions,
  RowEnds,
  Keys,
  Lengths,
  Slots,
  SupervisedIndex,
  SupervisedKeys,
  Labels,
  Places,
  SequenceEnds,
  Sources,
  SequencePositions,
  Shares,
  KeyEnds,
  WindowEnds,
  ExtendedPositions,
  Weights,  ///< Of each supervised token in the backward. It follows from the TokenValues.
};
inline constexpr std::size_t kInputs = static_cast<std::size_t>(Input::Weights);

/// What an input has an entry for.
constexpr Symbol symbol_of(Input input) {
  using enum Input;
  if (input == RowEnds || input == SequenceEnds || input == KeyEnds || input == WindowEnds)
    return Symbol::Rows;
  if (input == ExtendedPositions) return Symbol::Extended;
  if (input == Sources || input == SequencePositions) return Symbol::SequenceTokens;
  return input < SupervisedIndex || input == Places || input == Shares ? Symbol::Tokens
                                                                       : Symbol::Supervised;
}

constexpr DType dtype_of(Input input) {
  return input == Input::Weights || input == Input::Shares ? DType::F32 : DType::I32;
}
constexpr int64_t width_of(Input input) {
  return input == Input::Keys || input == Input::SupervisedKeys ? 2 : 1;
}

/// The numbers that the training loop reads back.
enum class Result : std::uint8_t {
  LossSum,
  HitSum,  ///< The supervised tokens whose label has the highest logit.
  GradientSquares,
  BalanceSum,
  ExpertLoads,
  TokenValues,  ///< What the head gives for each supervised token of the micro-batch.
  TokenHits,
  Logits,  ///< Of each supervised token, with the words of each rank of the tensor group in turn.
};
inline constexpr std::size_t kSums = static_cast<std::size_t>(Result::ExpertLoads);

/// What a load or store moves of its parameters is this, or a slot of the optimizer's by its name.
inline constexpr std::string_view kWeightsSlot = "weights";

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
  std::string slot{kWeightsSlot};
  int64_t part_size = 0;
  int64_t first = 0;
};

namespace ops {

/// Copies in one array of the micro-batch.
struct Feed : Definition {
  static constexpr std::string_view kName = "feed";
  static constexpr Runner kRunner = Runner::Host;
  using Attrs = FeedAttrs;
  template <class T>
  struct Operands {
    T out = operand<T>("out", Write);
  };

  static void check(const auto& op) {
    const Input input = op.attrs.input;
    expect("out", op.out, dtype_of(input), {op.out.rows.capacity, symbol_of(input)},
           width_of(input));
    expect_contiguous("out", op.out);
  }
};

/// Gives a result to the training loop.
struct Fetch : Definition {
  static constexpr std::string_view kName = "fetch";
  static constexpr Runner kRunner = Runner::Host;
  using Attrs = FetchAttrs;
  template <class T>
  struct Operands {
    T value = operand<T>("value", Read);
  };

  static void check(const auto& op) {
    const Result result = op.attrs.result;
    if (result > Result::ExpertLoads) {
      expect("value", op.value, DType::F32, {op.value.rows.capacity, Symbol::Supervised},
             result == Result::Logits ? op.value.cols : 1);
    } else if (result == Result::ExpertLoads) {
      expect("value", op.value, DType::F32, kOneRow, op.value.cols);
    } else {
      expect("value", op.value, DType::F64, kOneRow, 1);
    }
    expect_contiguous("value", op.value);
  }
};

/// Streams parameters from their source, or to a file, through a staging buffer.
struct Transfer : Definition {
  static constexpr Runner kRunner = Runner::Host;
  using Attrs = TransferAttrs;
  template <class T>
  struct Parts {
    T staging = part<T>("staging");
  };

  static void expect_parameters(std::string_view name, const View& flat) {
    if (flat.dtype != DType::I32) expect_real(name, flat, kOneRow, flat.cols);
  }
  static Parts<int64_t> staging_for(const View& flat) {
    return {std::min(flat.span(), tile::kStaging)};
  }
};

struct Load : Transfer {
  static constexpr std::string_view kName = "load";
  template <class T>
  struct Operands {
    T out = operand<T>("out", Write);
  };

  static void check(const auto& op) { expect_parameters("out", op.out); }
  static Parts<int64_t> scratch(const auto& op, const Target& /*target*/) {
    return staging_for(op.out);
  }
};

struct Store : Transfer {
  static constexpr std::string_view kName = "store";
  template <class T>
  struct Operands {
    T in = operand<T>("in", Read);
  };

  static void check(const auto& op) { expect_parameters("in", op.in); }
  static Parts<int64_t> scratch(const auto& op, const Target& /*target*/) {
    return staging_for(op.in);
  }
};

}  // namespace ops
}  // namespace trimtab
