#pragma once

// What shape rules are made of. Each check throws InvalidProgram with what it expected and what
// came, and passes an operand that is left out.

#include <initializer_list>
#include <string>
#include <string_view>

#include "ops/view.h"

namespace trimtab {

/// As in "BF16[tokens<=512, 576]".
std::string shape_text(DType dtype, Extent rows, int64_t cols);

namespace ops {

inline constexpr Extent kOneRow{1};

/// A number that a rule is about.
struct Given {
  Given(std::string_view label, auto number) : name(label), value(static_cast<double>(number)) {}

  std::string_view name;
  double value;
};

void require(bool holds, std::string_view rule, std::initializer_list<Given> given = {});

void expect(std::string_view name, const View& view, DType dtype, Extent rows, int64_t cols);
void expect_like(std::string_view name, const View& view, const View& model);
/// For an operand that may have any of the weight and activation dtypes.
void expect_real(std::string_view name, const View& view, Extent rows, int64_t cols);
void expect_real(std::string_view name, const View& view);
void expect_contiguous(std::string_view name, const View& view);
void expect_probability(float probability);

}  // namespace ops
}  // namespace trimtab
