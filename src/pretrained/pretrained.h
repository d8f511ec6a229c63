#pragma once

#include <memory>

#include "checkpoint/weight_source.h"
#include "pretrained/adapter.h"

namespace trimtab {

/// The tokens that a job adds to the tokenizer.
struct AddedTokens {
  std::vector<int64_t> ids;  ///< One that the tokenizer had keeps its id.
  int64_t size = 0;          ///< The tokenizer's highest id with them, plus one.
  int64_t without_ids = 0;   ///< Their number instead, for a model that has no tokenizer.
};

/// What a job does to a model.
struct Method {
  bool frozen = false;  ///< Nothing trains.
  bool use_peft = false;
  LoraRequest lora;
  /// Where these three are left out, an adapter's own hold.
  std::optional<bool> load_in_4bit;
  std::optional<bool> nested_quant;
  std::optional<bool> fp4;
  std::string dtype = "float32";  ///< With bfloat16 or float16, frozen weights are rounded to it.
  AddedTokens tokens;
  std::optional<float> balance;  ///< As in ModelSettings, as are the next two.
  bool dropout = true;
  float noise = 0;
  /// Whether the job needs a score head, or one for words. Left out, the files decide.
  std::optional<bool> scores;
};

/// A model with its adapter, added tokens and quantisation, and where its weights come from.
class Pretrained {
 public:
  /// Reads the headers of weights that are here; of tensors, only a doubly stored head.
  Pretrained(ModelFiles files, std::optional<AdapterFiles> adapter, Method method,
             std::optional<Origin> origin = {}, Console console = to_standard_error);

  /// The same with LoRA or quantisation turned on, for planning only.
  [[nodiscard]] Pretrained with(bool use_peft, bool load_in_4bit) const;

  [[nodiscard]] const ModelFiles& files() const { return files_; }
  [[nodiscard]] const std::optional<AdapterFiles>& adapter_files() const { return adapter_files_; }
  [[nodiscard]] const std::optional<Origin>& origin() const { return origin_; }
  [[nodiscard]] const std::optional<Adapter>& adapter() const { return adapter_; }
  [[nodiscard]] const ModelSettings& settings() const { return settings_; }
  /// As its config describes it, and as the job has it.
  [[nodiscard]] const Model& stored() const { return stored_; }
  [[nodiscard]] const Model& model() const { return model_; }

  [[nodiscard]] int64_t vocabulary() const { return model_.architecture.vocabulary; }
  [[nodiscard]] bool resized() const { return vocabulary() != stored_.architecture.vocabulary; }
  [[nodiscard]] bool tied() const;
  [[nodiscard]] int64_t parameters(bool only_trainable = false) const;
  /// Files that are here know it better than the config does.
  [[nodiscard]] DType dtype() const;
  /// That to which the job rounds frozen weights.
  [[nodiscard]] DType frozen_dtype() const;
  /// The settings that give the frozen weights as this job has them.
  [[nodiscard]] Json base_settings() const;

  [[nodiscard]] bool has_weights() const { return weights_ != nullptr; }
  /// The tensors that a saved model takes over as they are. Those files have to be open.
  [[nodiscard]] std::vector<UnchangedTensor> unchanged() const;
  /// How those files spell experts.
  [[nodiscard]] ExpertFiles expert_files() const;
  /// Opens the weights' files, and checks their headers against the config.
  const WeightSource& weights(bool fetch = true);

  /// The model that a script's copy came from, if loading it has changed its numbers. An adapter of
  /// either belongs to both. A copy that differs for no such reason is another model.
  [[nodiscard]] std::optional<Pretrained> changed_original() const;
  /// A loaded model's adapter will be put on the model that it was loaded from.
  void require_fits_origin() const;

 private:
  void resolve();
  [[nodiscard]] bool scores() const;
  void resolve_added_tokens();
  [[nodiscard]] Quantisation quantisation() const;
  [[nodiscard]] int64_t vocabulary_with(const Adapter& adapter) const;

  ModelFiles files_;
  std::optional<AdapterFiles> adapter_files_;
  Method method_;
  std::optional<Origin> origin_;
  Console console_;
  ModelSettings settings_;
  Model stored_;
  Model model_;
  std::optional<Adapter> adapter_;
  std::shared_ptr<const WeightSource> weights_;
};

}  // namespace trimtab
