#pragma once

// What a file in ops/kinds is written with.

#include "ops/cost.h"
#include "ops/op.h"
#include "ops/rules.h"
#include "ops/workspace.h"

namespace trimtab {
namespace ops {

struct NoAttrs {};

/// A kind of op derives from this, gives its `kName`, and hides what it has of its own.
///
/// `op` is an OpOf the kind. The rules are templates so that a backward can share its forward's,
/// and so that kernels, which include them, do not compile them.
///
/// A kind that can work on a rank's cut (see Op::cut) also has `take_cut(operands, attrs, cut)`,
/// which makes the attributes count from the first of all, and takes the padding off its tables.
struct Definition {
  static constexpr Runner kRunner = Runner::Kernel;
  using Attrs = NoAttrs;
  template <class T>
  using Operands = NoFields<T>;
  template <class T>
  using Parts = NoFields<T>;  ///< Of its scratch.

  /// Throws InvalidProgram unless shapes, dtypes and attributes agree.
  static void check(const auto& /*op*/) {}

  /// The floats in each part, or 0 where the target has no use for it.
  static Parts<int64_t> scratch(const auto& /*op*/, const Target& /*target*/) { return {}; }
  /// The most that ATen allocates during the op, beyond what every op is allowed.
  static int64_t library_bytes(const auto& /*op*/, const Target& /*target*/) { return 0; }

  static double flops(const auto& /*op*/, const Batch& /*batch*/) { return 0; }
  /// Shrinks the operands of which it reads or writes only some rows.
  static void keep_touched(auto& /*op*/) {}
  static AtenPasses aten_passes(const auto& /*op*/) { return {}; }

  /// Of a collective, or of a cut.
  static Axis axis(const auto& /*op*/) { return Axis::Data; }
};

template <class Kind>
concept TakesCut = requires(OperandsOf<Kind> operands, AttrsOf<Kind> attrs) {
  Kind::take_cut(operands, attrs, Cut{});
};

}  // namespace ops

template <class Kind>
const OpSpec& spec_of() {
  static const OpSpec spec{
      .name = Kind::kName,
      .runner = Kind::kRunner,
      .operands = to_list(OperandsOf<Kind, FieldSpec>{}),
      .scratch = to_list(PartsOf<Kind, FieldSpec>{}),
      .takes_cut = ops::TakesCut<Kind>,
      .check = [](const Op& op) { Kind::check(op.as<Kind>()); },
      .scratch_floats =
          [](const Op& op, const Target& target) {
            const PartsOf<Kind, int64_t> floats = Kind::scratch(op.as<Kind>(), target);
            return to_list(floats);
          },
      .library_bytes =
          [](const Op& op, const Target& target) {
            return Kind::library_bytes(op.as<Kind>(), target);
          },
      .flops = [](const Op& op, const Batch& batch) { return Kind::flops(op.as<Kind>(), batch); },
      .touched =
          [](const Op& op) {
            auto operands = from_list<OperandsOf<Kind>>(op.operands);
            Kind::keep_touched(operands);
            return to_list(operands);
          },
      .aten_passes = [](const Op& op) { return Kind::aten_passes(op.as<Kind>()); },
      .axis = [](const Op& op) { return Kind::axis(op.as<Kind>()); }};
  return spec;
}

/// Where an op runs. The fields are those of Op.
struct Placement {
  Stream stream = Stream::Compute;
  int64_t cut = 0;
  int copies = 1;
};

template <class Kind>
Op make_op(const OperandsOf<Kind>& operands, AttrsOf<Kind> attrs = {},
           const Placement& placement = {}) {
  return {.spec = &spec_of<Kind>(),
          .operands = to_list(operands),
          .attrs = std::move(attrs),
          .stream = placement.stream,
          .cut = placement.cut,
          .copies = placement.copies};
}

}  // namespace trimtab
