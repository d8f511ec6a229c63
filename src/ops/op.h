#pragma once

// An op of any kind, as a program holds it. The kinds are in ops/kinds.

#include <any>
#include <cstdint>
#include <string_view>
#include <vector>

#include "ops/named.h"
#include "ops/view.h"

namespace trimtab {

enum class Stream : std::uint8_t { Compute, Communication, Copy };

enum class Runner : std::uint8_t {
  Executor,  ///< Ordering and lifetimes.
  Arenas,    ///< Moves bytes from one arena to another.
  Ranks,     ///< A collective: all ranks run it together.
  Host,      ///< Moves data between the arenas and the world outside.
  Kernel,    ///< Arithmetic, implemented by every kernel set.
};

/// Part `index` of `total` things that are cut into `parts`, which differ by one at most.
struct Cut {
  int64_t first;
  int64_t count;

  static constexpr Cut of(int64_t total, int64_t parts, int64_t index) {
    return {total * index / parts, total * (index + 1) / parts - total * index / parts};
  }
};

struct Op;
struct Batch;
struct AtenPasses;

/// What is known of a kind of op. The functions are those of its ops::Definition.
struct OpSpec {
  std::string_view name;
  Runner runner;
  std::vector<FieldSpec> operands;
  std::vector<FieldSpec> scratch;
  bool takes_cut;
  void (*check)(const Op&);
  std::vector<int64_t> (*scratch_floats)(const Op&, const Target&);
  int64_t (*library_bytes)(const Op&, const Target&);
  double (*flops)(const Op&, const Batch&);
  std::vector<View> (*touched)(const Op&);
  AtenPasses (*aten_passes)(const Op&);
  Axis (*axis)(const Op&);
};

template <class Kind, class T = View>
using OperandsOf = Kind::template Operands<T>;
template <class Kind, class T>
using PartsOf = Kind::template Parts<T>;
template <class Kind>
using AttrsOf = Kind::Attrs;

/// An op of a known kind, with its operands as fields.
template <class Kind>
struct OpOf : OperandsOf<Kind> {
  const AttrsOf<Kind>& attrs;
  int64_t cut;
};

struct Op {
  const OpSpec* spec;
  std::vector<View> operands;  ///< In the order of the spec's, as is the scratch.
  std::any attrs = {};
  std::vector<View> scratch = {};
  /// An op on another stream than Compute starts after the compute ops before it, and after those
  /// of its own stream. It is in flight until the Await with the same ticket.
  Stream stream = Stream::Compute;
  int ticket = 0;
  /// If not 0, the op works on the rank's own among this many words or channels, cut over its
  /// tensor group. Its attributes count from the start of those, and its tables may end in a row of
  /// padding. An op of the expert axis has its own among this many experts.
  int64_t cut = 0;
  /// Of this many neighbours in a tensor group, which would all do the same, only the first runs
  /// it.
  int copies = 1;

  /// Whether it is of one of these kinds.
  template <class... Kinds>
  [[nodiscard]] bool is() const {
    return ((spec->name == Kinds::kName) || ...);
  }

  template <class Attrs>
  [[nodiscard]] const Attrs& attrs_as() const {
    return std::any_cast<const Attrs&>(attrs);
  }

  template <class Kind>
  [[nodiscard]] OpOf<Kind> as() const {
    require_kind(Kind::kName);
    return {from_list<OperandsOf<Kind>>(operands), attrs_as<AttrsOf<Kind>>(), cut};
  }

  /// Throws InvalidProgram if it is of another.
  void require_kind(std::string_view name) const;
};

/// Checks an op against the rules of its kind, and throws InvalidProgram naming the operand.
void check_signature(const Op& op);

/// Whom a collective is with.
inline Axis axis_of(const Op& op) { return op.spec->axis(op); }

/// Whether the order of two ops matters: one writes what the other touches.
bool conflict(const Op& a, const Op& b);

}  // namespace trimtab
