#pragma once

// What each op means, as a plain formula in float64. Formulas share no code with any kernel set.

#include <ATen/ops/arange.h>

#include "kernels/check/exact.h"
#include "kernels/check/trial.h"

namespace trimtab {

/// What a formula reads an example's operands from, and writes their exact results to.
class Formula {
 public:
  Formula(const Example& example, DType narrow)
      : example_(example), narrow_(narrow), written_(example.operands.size()) {}

  template <class... Kinds>
  [[nodiscard]] bool is() const {
    return ((example_.spec->name == Kinds::kName) || ...);
  }
  template <class Attrs>
  [[nodiscard]] const Attrs& attrs() const {
    return std::any_cast<const Attrs&>(example_.attrs);
  }
  /// See Reference::narrow_dtype.
  [[nodiscard]] DType narrow() const { return narrow_; }

  /// Whether the op has such an operand, and it is given.
  [[nodiscard]] bool has(std::string_view name) const {
    return example_.index_of(name) < written_.size() && values(name).defined();
  }
  [[nodiscard]] const at::Tensor& values(std::string_view name) const {
    return example_[name].values;
  }
  [[nodiscard]] DType dtype(std::string_view name) const { return example_[name].dtype; }
  [[nodiscard]] Exact in(std::string_view name) const { return Exact::given(values(name)); }

  [[nodiscard]] Exact with_addend(const Exact& x) const {
    return has("addend") ? x + Exact::given(values("addend").reshape_as(x.value)) : x;
  }

  void write(std::string_view name, const Exact& result) {
    if (!has(name)) return;
    written_[example_.index_of(name)] =
        result.moved([&](const at::Tensor& t) { return t.reshape_as(values(name)); });
  }
  /// The operand's own values are a term, if the op updates it.
  void add_to(std::string_view name, const Terms& terms) {
    const bool updated =
        example_.spec->operands.at(example_.index_of(name)).access == Access::Update;
    write(name, (updated ? terms + Terms::of(in(name)) : terms).total());
  }

  /// One for each operand, and undefined for those that were not written.
  std::vector<Exact> written() && { return std::move(written_); }

 private:
  const Example& example_;
  DType narrow_;
  std::vector<Exact> written_;
};

inline at::Tensor index_range(int64_t begin, int64_t end) {
  return at::arange(begin, end, at::kLong);
}

}  // namespace trimtab
