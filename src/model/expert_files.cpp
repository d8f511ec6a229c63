#include "model/expert_files.h"

#include "core/text.h"

namespace trimtab {

std::vector<std::string> ExpertFiles::parts_of(std::string tensor,
                                               const std::vector<std::int64_t>& shape) const {
  for (const auto& [own, stored] : renamed) {
    if (const std::size_t at = tensor.find(own); at != std::string::npos)
      tensor.replace(at, own.size(), stored);
  }
  const bool widens = tensor.ends_with(".experts.gate_up_proj");
  if (projections.empty() || !(widens || tensor.ends_with(".experts.down_proj"))) return {tensor};
  const std::string module = tensor.substr(0, tensor.rfind('.') + 1);
  std::vector<std::string> parts;
  for (std::int64_t expert = 0; expert < shape.front(); ++expert) {
    for (std::size_t i = widens ? 0 : 2; i < (widens ? 2U : 3U); ++i)
      parts.push_back(cat(module, expert, ".", projections.at(i), ".weight"));
  }
  return parts;
}

std::vector<std::int64_t> ExpertFiles::stored_shape(const std::string& tensor,
                                                    const std::vector<std::int64_t>& shape) {
  if (shape.size() != 3 || !tensor.ends_with(".lora_B.weight")) return shape;
  return {shape[0], shape[1] * shape[2]};
}

std::vector<std::int64_t> ExpertFiles::shape_of_part(const std::vector<std::int64_t>& shape,
                                                     std::size_t parts) {
  if (parts == 1) return shape;
  return {shape[0] * shape[1] / static_cast<std::int64_t>(parts), shape[2]};
}

}  // namespace trimtab
