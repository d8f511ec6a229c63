#include "run/adapter_base.h"

#include <ranges>

#include "core/text.h"
#include "pretrained/identity.h"
#include "run/output_folder.h"
#include "run/saved_run.h"

namespace trimtab {
namespace {

/// The first release recorded an adapter's base only in the checkpoints of its run.
std::unique_ptr<SavedRun> checkpoint_of(const Path& folder) {
  if (is_checkpoint(folder)) return std::make_unique<SavedRun>(folder);
  const auto checkpoints = OutputFolder(folder).checkpoints();
  for (const auto& [step, path] : checkpoints | std::views::reverse) {
    auto found = try_saved_run(path);
    if (!found) continue;
    // Without a config it is of a script's copy, which loading may have changed.
    if (found->is_of_first_release() && has_config(found->part("model"))) return found;
    break;
  }
  return nullptr;
}

}  // namespace

void require_its_base(Pretrained& model, const Facts& identity, int threads) {
  const std::optional<AdapterFiles>& adapter = model.adapter_files();
  if (!adapter) return;
  Json bases = adapter->bases;
  bool sampled = false;
  std::string way_out = cat("remove its ", file_name::kProvenance);
  if (bases.empty()) {
    const auto checkpoint = checkpoint_of(adapter->folder);
    if (!checkpoint) return;
    bases = Json::array({checkpoint->part("model")});
    sampled = checkpoint->is_of_first_release();
    way_out = "copy it away from its checkpoints";
  }
  if (is_checkpoint(adapter->folder))
    way_out = sampled ? "export it" : cat("export it and remove its ", file_name::kProvenance);

  const auto is_a_base = [&](const Facts& facts) {
    return std::ranges::any_of(
        bases, [&](const Facts& base) { return !difference_from_base(facts, base); });
  };
  const Facts own = sampled ? sampled_identity_of(model) : identity;
  const std::optional<Difference> found = difference_from_base(own, bases.front());
  if (!found || is_a_base(own)) return;
  if (std::optional<Pretrained> original = model.changed_original()) {
    if (is_a_base(sampled ? sampled_identity_of(*original) : identity_of(*original, threads)))
      return;
  }
  throw InputError(cat(found->name, " is ", found->ours, ", but ", adapter->folder,
                       " was trained with ", found->theirs,
                       "; give its own base model as model_name_or_path, or to put it on another "
                       "on purpose, ",
                       way_out));
}

}  // namespace trimtab
