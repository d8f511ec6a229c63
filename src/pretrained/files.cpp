#include "pretrained/files.h"

#include <set>

#include "checkpoint/manifest.h"
#include "core/text.h"

namespace trimtab {
namespace {

std::vector<std::string> weight_files(const Path& folder) {
  const std::string index = folder / file_name::kIndex;
  if (is_present(folder / file_name::kWeights) || !is_present(index))
    return {folder / file_name::kWeights};
  const Json document = read_json(index);
  std::set<std::string> paths;
  for (const Json& name : field(document, "weight_map")) {
    if (!name.is_string() || name.get<std::string>().find('/') != std::string::npos)
      throw InputError(cat(index, " names ", to_line(name), ", which is not a file beside it"));
    paths.insert(folder / name.get<std::string>());
  }
  if (paths.empty()) throw InputError(cat(index, " names no file; download or copy it again"));
  return {paths.begin(), paths.end()};
}

}  // namespace

ModelFiles ModelFiles::of_folder(const Path& folder) {
  const Path absolute = std::filesystem::absolute(folder);
  const Path generation = folder / file_name::kGenerationConfig;
  return {.name = absolute,
          .folder = absolute,
          .config = read_json(folder / file_name::kConfig),
          .generation = is_present(generation) ? read_json(generation) : Json(),
          .weights = [absolute](bool /*fetch*/) { return weight_files(absolute); }};
}

void Provenance::write(const Path& folder) const {
  write_file(folder / file_name::kProvenance,
             to_document({{"step", or_null(step)}, {"settings", settings}, {"bases", bases}}));
}

bool is_checkpoint(const Path& folder) {
  if (!glob(folder, "state-*-of-*.safetensors").empty()) return true;
  const auto has = [&](const char* name) { return is_present(folder / name); };
  return has(kManifestName) && std::ranges::none_of(file_name::kEntries, has) &&
         std::ranges::none_of(file_name::kPickledEntries, has);
}

}  // namespace trimtab
