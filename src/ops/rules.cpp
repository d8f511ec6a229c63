#include "ops/rules.h"

#include <iomanip>

#include "core/text.h"
#include "trimtab/error.h"

namespace trimtab {

std::string shape_text(DType dtype, Extent rows, int64_t cols) {
  constexpr std::string_view kSymbols[] = {
      "",        "tokens<=", "supervised<=",  "rows<=",   "share<=", "sequence_tokens<=",
      "stored ", "keys<=",   "window_keys<=", "window<=", "halo<=",  "extended<="};
  return cat(name_of(dtype), "[", kSymbols[static_cast<std::size_t>(rows.symbol)], rows.capacity,
             ", ", cols, "]");
}

namespace ops {

void require(bool holds, std::string_view rule, std::initializer_list<Given> given) {
  if (holds) return;
  std::string message(rule);
  for (const char* separator = "; got "; const auto& [name, value] : given) {
    message += cat(separator, name, " = ", std::setprecision(15), value);
    separator = ", ";
  }
  throw InvalidProgram(message);
}

void expect(std::string_view name, const View& view, DType dtype, Extent rows, int64_t cols) {
  if (!view || (view.dtype == dtype && view.rows == rows && view.cols == cols)) return;
  throw InvalidProgram(cat(name, ": expected ", shape_text(dtype, rows, cols), ", got ",
                           shape_text(view.dtype, view.rows, view.cols)));
}

void expect_like(std::string_view name, const View& view, const View& model) {
  expect(name, view, model.dtype, model.rows, model.cols);
}

void expect_real(std::string_view name, const View& view, Extent rows, int64_t cols) {
  expect(name, view, is_real(view.dtype) ? view.dtype : DType::F32, rows, cols);
}

void expect_real(std::string_view name, const View& view) {
  expect_real(name, view, view.rows, view.cols);
}

void expect_contiguous(std::string_view name, const View& view) {
  if (view.stride == view.cols) return;
  throw InvalidProgram(cat(name, ": expected contiguous rows, got ", view.cols,
                           " columns with a stride of ", view.stride));
}

void expect_probability(float probability) {
  require(probability >= 0 && probability < 1, "the probability must be in [0, 1)",
          {{"probability", probability}});
}

}  // namespace ops
}  // namespace trimtab
