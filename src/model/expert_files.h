#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

namespace trimtab {

/// How files spell the tensors of experts and routers. By default, as Transformers' modules do,
/// with one tensor for a projection of all experts.
struct ExpertFiles {
  std::vector<std::pair<std::string, std::string>> renamed;  ///< Parts of names, and the files'.
  /// If each expert has tensors of its own: the modules for its gate, up and down.
  std::vector<std::string> projections;

  /// The stored tensors that one consists of: equal parts of it, in order.
  [[nodiscard]] std::vector<std::string> parts_of(std::string tensor,
                                                  const std::vector<std::int64_t>& shape) const;
  /// PEFT joins the last two dimensions of the experts' B.
  static std::vector<std::int64_t> stored_shape(const std::string& tensor,
                                                const std::vector<std::int64_t>& shape);
  /// That of each among so many parts.
  static std::vector<std::int64_t> shape_of_part(const std::vector<std::int64_t>& shape,
                                                 std::size_t parts);
};

}  // namespace trimtab
