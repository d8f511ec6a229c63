#include "model/mixers/branches.h"

#include "model/decoder.h"
#include "model/module_builder.h"
#include "model/supervised.h"
#include "ops/kinds/residual.h"

namespace trimtab {
namespace {

class Branches final : public Mixer {
 public:
  Branches(const LayerSpec& specs, ModuleBuilder& modules, const std::string& prefix) {
    for (const SublayerSpec& spec : specs) branches_.push_back(modules.sublayer(spec, prefix));
  }

  Mixed forward(Pass& pass, const View& x, const Onto& onto) const override {
    View sum;
    std::vector<LayerActivations::OfSublayer> saved;
    saved.reserve(branches_.size());
    for (const Sublayer& branch : branches_)
      saved.push_back(sublayer_forward(pass, branch, x, sum));
    sum = with_rows_of(pass, sum, onto.stream);
    if (onto.addend()) pass.builder.emit<ops::Residual>({.x = sum, .addend = onto.addend()});
    return {sum, [this, &pass, x, saved](const View& doutput, const Mixed::Input& /*input*/) {
              const View dy = with_rows_of(pass, doutput, x);
              View dx;
              for (std::size_t i = saved.size(); i-- > 0;)
                dx = sublayer_backward(pass, branches_[i], saved[i], dy, dx);
              return dx;
            }};
  }

  [[nodiscard]] bool takes_stream() const override { return true; }

 private:
  std::vector<Sublayer> branches_;
};

}  // namespace

std::unique_ptr<Mixer> BranchesSpec::build(ModuleBuilder& modules,
                                           const std::string& prefix) const {
  return std::make_unique<Branches>(branches, modules, prefix);
}

bool BranchesSpec::divides_among(int64_t tensor_ranks) const {
  return std::ranges::all_of(branches, [&](const SublayerSpec& branch) {
    return branch.mixer->divides_among(tensor_ranks);
  });
}

MixerCost BranchesSpec::cost(int64_t hidden) const {
  MixerCost cost;
  for (const SublayerSpec& branch : branches) cost += branch.mixer->cost(hidden);
  return cost;
}

std::string BranchesSpec::summary() const {
  std::string text;
  for (const SublayerSpec& branch : branches)
    text += (text.empty() ? "" : " beside ") + branch.mixer->summary();
  return text;
}

}  // namespace trimtab
