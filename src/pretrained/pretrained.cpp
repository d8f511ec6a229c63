#include "pretrained/pretrained.h"

#include <set>

#include "core/text.h"

namespace trimtab {
namespace {

constexpr const char* kMergeFirst = "; merge it with `trimtab export --merge`, and start a new one";

/// Of the whole table that an adapter holds; 0 if it has none.
int64_t stored_rows(const std::string& file, const Model& model) {
  try {
    const TensorFiles tensors({file});
    for (const std::string& module : word_tables(model)) {
      for (const char* wrapper : {"", ".base_layer", ".token_adapter.base_layer"}) {
        const auto shape = tensors.shape_of(cat("base_model.model.", module, wrapper, ".weight"));
        if (!shape.empty()) return shape.front() <= kMostWords ? shape.front() : 0;
      }
    }
  } catch (const InputError&) {
    return 0;  // damage is reported when the weights are read
  }
  return 0;
}

int64_t words_for(const std::vector<int64_t>& ids) {
  return ids.empty() ? 0 : std::ranges::max(ids) + 1;
}

LoraBias bias_named(const Json& name) {
  if (name == "all") return LoraBias::All;
  return name == "lora_only" ? LoraBias::OfAdapted : LoraBias::None;
}

}  // namespace

Pretrained::Pretrained(ModelFiles files, std::optional<AdapterFiles> adapter, Method method,
                       std::optional<Origin> origin, Console console)
    : files_(std::move(files)),
      adapter_files_(std::move(adapter)),
      method_(std::move(method)),
      origin_(std::move(origin)),
      console_(std::move(console)),
      settings_{.config = files_.config.dump(), .frozen = method_.frozen} {
  in_context(Path(files_.folder) / file_name::kConfig, [&] { stored_ = build_model(settings_); });
  settings_.scores = scores();
  if (settings_.scores) stored_ = build_model(settings_);
  resolve_added_tokens();
  resolve();
  if (const Quantisation kind = stored_.quantisation;
      kind != Quantisation::None && method_.load_in_4bit == true) {
    const char* reason = " has no effect, as the model's files are quantised already";
    if (method_.nested_quant == !is_nested(kind))
      console_(Severity::Note, cat("use_bnb_nested_quant", reason));
    if (method_.fp4 == !is_fp4(kind)) console_(Severity::Note, cat("bnb_4bit_quant_type", reason));
  }
  try {
    weights(/*fetch=*/false);
  } catch (const InputError&) {
    return;  // the config has to do for now: the error comes when the weights are needed
  }
}

bool Pretrained::scores() const {
  const bool of_adapter = adapter_files_ && field(adapter_files_->config, "task_type") == "SEQ_CLS";
  const bool in_files = of_adapter || stored_.architecture.scores;
  if (in_files && method_.scores == false) {
    throw InputError(cat(of_adapter ? adapter_files_->name : files_.name,
                         " is a reward model, which predicts no words; give --objective reward, "
                         "or name a language model"));
  }
  if (method_.scores != true) return in_files;
  if (adapter_files_ && !of_adapter && !(in_files && method_.frozen)) {
    throw InputError(cat("the adapter ", adapter_files_->name, " has no score head", kMergeFirst));
  }
  return true;
}

void Pretrained::resolve_added_tokens() {
  AddedTokens& tokens = method_.tokens;
  const int64_t rows = stored_.architecture.vocabulary;
  if (tokens.without_ids > 0) {
    tokens.size = rows + tokens.without_ids;
    console_(Severity::Note,
             cat("the model has no tokenizer files, so additional_special_tokens count as new "
                 "words, with the ids from ",
                 rows, ", and their text is not saved"));
  }
  // Every new row trains, since whoever loads an adapter starts those rows at random.
  std::set<int64_t> ids(tokens.ids.begin(), tokens.ids.end());
  for (int64_t id = rows; id < tokens.size; ++id) ids.insert(id);
  tokens = {{ids.begin(), ids.end()}, tokens.size > rows ? tokens.size : 0};
}

/// Decides what trains, on how many words and on which weights.
void Pretrained::resolve() {
  settings_.vocabulary = method_.tokens.size;
  if (method_.use_peft) {
    const auto tokens = settings_.frozen ? std::vector<int64_t>{} : method_.tokens.ids;
    const Adapter& adapter = adapter_.emplace(
        adapter_files_ ? Adapter::open(method_.lora, *adapter_files_, stored_, tokens, tied())
                       : Adapter::create(method_.lora, stored_, tokens, tied(), console_));
    settings_.lora = adapter.targets;
    settings_.lora_dropout = field(adapter.config, "lora_dropout").get<float>();
    settings_.dora = is_set(field(adapter.config, "use_dora"));
    settings_.lora_bias = bias_named(field(adapter.config, "bias"));
    settings_.saved_modules = adapter.saved_modules;
    settings_.trained_tokens = adapter.tokens;
    settings_.token_modules = adapter.token_modules;
    settings_.vocabulary = vocabulary_with(adapter);
    const int64_t rows = stored_.architecture.vocabulary;
    if (adapter_files_ && !settings_.frozen &&
        !adapter.covers_resize(stored_, rows, settings_.vocabulary, tied())) {
      throw InputError(cat("the adapter in ", adapter_files_->folder,
                           " resizes the vocabulary from ", rows, " to ", settings_.vocabulary,
                           " with rows that it does not train", kMergeFirst));
    }
  }
  settings_.quantisation = quantisation();
  settings_.balance = settings_.scores ? method_.balance.value_or(0) : method_.balance;
  settings_.dropout = method_.dropout;
  settings_.noise = method_.noise;
  model_ = build_model(settings_);
}

/// An adapter that holds a whole table decides the size, which may be below the model's.
int64_t Pretrained::vocabulary_with(const Adapter& adapter) const {
  const AddedTokens& tokens = method_.tokens;
  const int64_t rows = adapter_files_ ? stored_rows(adapter_files_->weights, stored_) : 0;
  if (!adapter_files_ || rows == 0)
    return std::max({stored_.architecture.vocabulary, tokens.size, words_for(adapter.tokens)});
  if (words_for(tokens.ids) > rows) {
    throw InputError(cat("additional_special_tokens need ", words_for(tokens.ids),
                         " words, but the adapter in ", adapter_files_->folder, " holds ", rows,
                         kMergeFirst));
  }
  return rows;
}

Quantisation Pretrained::quantisation() const {
  // An adapter has learned on its base's quantisation, and partly to make up for it.
  const auto as_trained = [&](const char* name, const Json& value = true) {
    return adapter_files_ && field(adapter_files_->settings, name) == value;
  };
  const bool in_files = stored_.quantisation != Quantisation::None;
  if (!in_files && !method_.load_in_4bit.value_or(as_trained("load_in_4bit")))
    return Quantisation::None;
  if (!method_.use_peft && !method_.frozen) {
    throw InputError(cat(in_files ? files_.name + " is quantised" : "load_in_4bit is true",
                         ", and 4-bit weights cannot be trained; add --use_peft, or ",
                         in_files ? "use the original weights" : "drop load_in_4bit"));
  }
  if (in_files) return stored_.quantisation;
  return quantisation_of(method_.fp4.value_or(as_trained("bnb_4bit_quant_type", "fp4")),
                         method_.nested_quant.value_or(as_trained("use_bnb_nested_quant")));
}

Pretrained Pretrained::with(bool use_peft, bool load_in_4bit) const {
  Pretrained other = *this;
  other.method_.use_peft = method_.use_peft || use_peft;
  if (load_in_4bit) other.method_.load_in_4bit = true;
  other.console_ = [](Severity, const std::string&) {};
  other.resolve();
  return other;
}

bool Pretrained::tied() const { return stored_.architecture.tied_head && !settings_.untie_head; }

int64_t Pretrained::parameters(bool only_trainable) const {
  int64_t count = 0;
  for (const Parameter* tensor : model_.tensors()) {
    if (tensor->trainable || !only_trainable) count += tensor->elements();
  }
  return count;
}

DType Pretrained::dtype() const {
  return weights_ ? weights_->base().matrix_dtype() : model_.architecture.dtype;
}

DType Pretrained::frozen_dtype() const {
  return method_.dtype == "bfloat16" || method_.dtype == "float16" ? dtype_named(method_.dtype)
                                                                   : dtype();
}

Json Pretrained::base_settings() const {
  Json settings{{"dtype", method_.dtype},
                {"load_in_4bit", settings_.quantisation != Quantisation::None},
                {"use_bnb_nested_quant", is_nested(settings_.quantisation)}};
  if (is_fp4(settings_.quantisation)) settings["bnb_4bit_quant_type"] = "fp4";
  return settings;
}

const WeightSource& Pretrained::weights(bool fetch) {
  if (weights_) return *weights_;
  const std::vector<std::string> files = files_.weights(fetch);
  std::vector<std::string> of_adapter;
  if (adapter_files_) {
    const Path folder = adapter_files_->folder;
    of_adapter = {is_checkpoint(folder) ? (folder / kManifestName).string()
                                        : adapter_files_->weights};
  }
  auto weights = std::make_shared<const WeightSource>(settings_, files, of_adapter);
  if (weights->base().unties_head() && !settings_.scores) {
    console_(Severity::Note,
             "the config ties the head to the embedding, but they differ: both are kept");
    settings_.untie_head = true;
    resolve();
    weights = std::make_shared<const WeightSource>(settings_, files, of_adapter);
  }
  if (const std::vector<std::string>& unused = weights->base().unused(); !unused.empty()) {
    console_(Severity::Note, cat("the config has no place for ", unused.size(),
                                 " stored tensors, such as ", unused.front()));
  }
  weights_ = std::move(weights);
  return *weights_;
}

std::vector<UnchangedTensor> Pretrained::unchanged() const {
  if (!weights_) throw Error("the weights' files are not open yet");
  const std::vector<UnchangedTensor>& tensors = weights_->base().unchanged();
  for (const UnchangedTensor& tensor : tensors) {
    if (tensor.name.find(".quant_state.") == std::string::npos) continue;
    throw InputError(cat(files_.name, " has ", tensor.name,
                         ", so a part of it that does not train ",
                         "is quantised, and cannot be saved in full; use the original weights"));
  }
  return tensors;
}

ExpertFiles Pretrained::expert_files() const {
  if (!weights_) throw Error("the weights' files are not open yet");
  return weights_->base().expert_files();
}

std::optional<Pretrained> Pretrained::changed_original() const {
  if (!origin_ || !origin_->name) return {};
  try {
    Pretrained original(origin_->open(), {}, {.frozen = true}, {}, console_);
    original.weights();
    const bool narrowed = dtype() != original.dtype() && dtype() != DType::F32;
    const bool other_size =
        stored_.architecture.vocabulary != original.stored_.architecture.vocabulary;
    const bool other_head = stored_.architecture.scores != original.stored_.architecture.scores;
    if (narrowed || other_size || other_head || stored_.quantisation != Quantisation::None)
      return original;
  } catch (const InputError&) {
    return {};
  }
  return {};
}

void Pretrained::require_fits_origin() const {
  if (!adapter_ || !origin_ || !origin_->name) return;
  Json size;
  try {
    size = field(text_config(origin_->open().config), "vocab_size");
  } catch (const InputError&) {
    return;
  }
  if (!size.is_number_integer() || size >= stored_.architecture.vocabulary) return;
  if (adapter_->covers_resize(stored_, size.get<int64_t>(), vocabulary(), tied())) return;
  throw InputError(cat("the model was resized from ", size, " to ", vocabulary(),
                       " words, whose new rows its adapter would neither train nor save; drop "
                       "resize_token_embeddings and give additional_special_tokens, or name the "
                       "embedding and the head in modules_to_save"));
}

}  // namespace trimtab
