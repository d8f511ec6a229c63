#include "model/objective.h"

#include "model/preference.h"

namespace trimtab {

std::unique_ptr<Objective> objective_of(const ObjectiveSettings& settings) {
  if (settings.kind == ObjectiveKind::Dpo) return dpo(settings);
  if (settings.kind == ObjectiveKind::Kto) return kto(settings);
  return settings.kind == ObjectiveKind::Reward ? reward(settings) : token_cross_entropy();
}

}  // namespace trimtab
