#pragma once

#include <ATen/core/Generator.h>

#include <map>

#include "kernels/check/trial.h"

namespace trimtab {

struct CaseSizes {
  int64_t tokens;
  int64_t width;
  int64_t head_dim;
  int64_t words;
};

struct PackedRows {
  Operand positions;
  Operand ends;

  static PackedRows of(const std::vector<int64_t>& lengths);
};

/// Gives an op's cases their random operands, runs them on a set, and keeps each op's worst result.
class Checker {
 public:
  Checker(const Bench& bench, DType activations);

  Operand fixed(int64_t rows, int64_t cols, DType type = DType::F32);
  Operand tokens(int64_t cols, DType type);
  Operand tokens(int64_t cols) { return tokens(cols, dtype); }
  Operand per_token(int64_t cols = 1) { return tokens(cols, DType::F32); }
  Operand indices(int64_t below, int64_t cols = 1);
  /// Rows of 1, 3 and 4 tokens, and one of the rest.
  [[nodiscard]] PackedRows packed_rows() const {
    return PackedRows::of({1, 3, 4, sizes.tokens - 8});
  }
  /// One row, with an element for each channel of each token.
  Operand flat(DType type = DType::F32) { return fixed(1, sizes.tokens * sizes.width, type); }

  /// Returns the exact results, rounded to their dtypes.
  template <class Kind>
  ResultsOf<Kind> run(const OperandsOf<Kind, Operand>& operands, AttrsOf<Kind> attrs = {}) {
    return from_list<ResultsOf<Kind>>(run(example_of<Kind>(operands, std::move(attrs))));
  }

  /// Throws InvalidProgram if no case has run the op.
  [[nodiscard]] const KernelCheck& worst(std::string_view op) const;

  CaseSizes sizes{};
  DType dtype;  ///< Of activations.
  at::Generator random;

 private:
  std::vector<at::Tensor> run(const Example& example);

  const Bench& bench_;
  std::map<std::string_view, KernelCheck> worst_;
};

}  // namespace trimtab
