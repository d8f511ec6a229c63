#include "pretrained/saver.h"

namespace trimtab {
namespace {

Json listed(const Json& ids) {
  if (ids.is_null()) return Json::array();
  return ids.is_array() ? ids : Json::array({ids});
}

bool has(const Json& list, const Json& value) {
  return std::ranges::any_of(list, [&](const Json& one) { return one == value; });
}

/// A config.json or generation config that stops at these as well as at its old ones.
Json with_tokens(Json document, const Json& stop_ids, const Json& pad_id) {
  const Json old = listed(field(document, "eos_token_id"));
  if (!std::ranges::all_of(stop_ids, [&](const Json& id) { return has(old, id); })) {
    Json ids = stop_ids;
    for (const Json& id : old) {
      if (!has(stop_ids, id)) ids.push_back(id);
    }
    document["eos_token_id"] = ids.size() > 1 ? ids : ids.front();
  }
  if (!pad_id.is_null()) document["pad_token_id"] = pad_id;
  return document;
}

Json generation_of(const Pretrained& model) {
  const std::optional<AdapterFiles>& adapter = model.adapter_files();
  Json generation =
      adapter && !adapter->generation.is_null() ? adapter->generation : model.files().generation;
  if (is_set(generation)) return generation;
  // Without one, Transformers takes the tokens of config.json.
  for (const char* key : {"bos_token_id", "eos_token_id", "pad_token_id"}) {
    if (const Json& id = field(model.files().config, key); !id.is_null()) generation[key] = id;
  }
  return generation;
}

Json adapter_config(const Pretrained& model, const Adapter& adapter) {
  const std::optional<Origin>& origin = model.origin();
  Json config = adapter.config;
  const bool has_parameters = is_set(field(config, "target_parameters"));
  if (!has_parameters) config.erase("target_parameters");
  if (model.model().architecture.multimodal || has_parameters) {
    // Shorter names would also mean the towers' modules, or experts. And PEFT refuses these in the
    // class that has the text model alone, where it would pass over the adapter's weights.
    config["target_modules"] = Json::array();
    for (const LoraTarget& target : adapter.targets) {
      if (!contains(model.model().linear_parameters, target.module))
        config["target_modules"].push_back(target.module);
    }
  }
  return merged(config, {{"base_model_name_or_path",
                          origin ? or_null(origin->name) : Json(model.files().name)},
                         {"revision", or_null(origin ? origin->commit : model.files().commit)},
                         {"inference_mode", true}});
}

void untie(Json& config) {
  config["tie_word_embeddings"] = false;
  if (config.contains("tie_embedding")) config["tie_embedding"] = false;
  if (field(config, "text_config").is_object())
    config["text_config"]["tie_word_embeddings"] = false;
}

std::string classifier_of(const std::string& name) {
  return name.substr(0, std::min(name.rfind("For"), name.rfind("LMHead"))) + kClassifierSuffix;
}

Json model_config(const Pretrained& model, DType dtype, std::optional<bool> use_cache) {
  Json config = with_dtype(model.files().config, dtype);
  config.erase("quantization_config");  // a merge writes what was quantised in full
  Json& text = model.model().architecture.multimodal ? config["text_config"] : config;
  if (model.resized()) text["vocab_size"] = model.vocabulary();
  if (use_cache) text["use_cache"] = *use_cache;
  if (model.settings().untie_head) untie(config);
  if (const Architecture& a = model.model().architecture; a.scores) {
    config["architectures"] = Json::array({classifier_of(a.transformers_class)});
    config["id2label"] = {{"0", "LABEL_0"}};
    config["label2id"] = {{"LABEL_0", 0}};
  }
  return config;
}

}  // namespace

ModelFormat model_format(bool adapter, DType dtype, int64_t shard_bytes, std::uint64_t seed,
                         std::optional<DType> base_dtype) {
  return {adapter ? "adapter_model" : "model", dtype, adapter ? INT64_MAX / 2 : shard_bytes, seed,
          base_dtype};
}

Json with_dtype(Json config, DType dtype) {
  for (const char* key : {"dtype", "torch_dtype"}) {
    if (field(config, "text_config").contains(key)) config["text_config"][key] = torch_name(dtype);
  }
  if (config.contains("dtype")) config["dtype"] = torch_name(dtype);
  if (config.contains("torch_dtype") || !config.contains("dtype"))
    config["torch_dtype"] = torch_name(dtype);
  return config;
}

std::vector<int64_t> stop_ids_of(const Pretrained& model, std::vector<int64_t> more) {
  const Json generation = generation_of(model);
  const Json& own =
      generation.contains("eos_token_id") ? generation : text_config(model.files().config);
  for (const Json& id : listed(field(own, "eos_token_id"))) {
    if (id.is_number_integer()) more.push_back(id.get<int64_t>());
  }
  return more;
}

Saver::Saver(const Pretrained& model, const SaveSettings& settings, bool merging)
    : adapter_(model.adapter() && !merging) {
  const DType dtype = settings.dtype.value_or(adapter_ ? DType::F32 : model.dtype());
  std::optional<DType> base_dtype;
  if (adapter_ && !settings.dtype && model.frozen_dtype() != dtype)
    base_dtype = model.frozen_dtype();
  format_ = model_format(adapter_, dtype, settings.shard_bytes, settings.seed, base_dtype);
  if (!adapter_) {
    format_.unchanged = model.unchanged();
    format_.experts = model.expert_files();
  }
  for (const auto& [name, path] : settings.tokenizer) tokenizer_.emplace(name, File::open(path));

  Json stop_ids = settings.stop_ids;
  Json pad_id = or_null(settings.pad_id);
  if (const std::optional<AdapterFiles>& files = model.adapter_files(); merging && files) {
    stop_ids = listed(field(files->generation, "eos_token_id"));  // as its run has found them
    pad_id = field(files->generation, "pad_token_id");
  }
  generation_ = with_tokens(generation_of(model), stop_ids, pad_id);
  if (const std::optional<Adapter>& adapter = model.adapter(); adapter && !merging) {
    config_ = adapter_config(model, *adapter);
    provenance_.settings = model.base_settings();
  } else {
    config_ = with_tokens(model_config(model, dtype, settings.use_cache), stop_ids, pad_id);
    // Transformers scores the last token that is not the text model's padding.
    if (model.settings().scores && config_.contains("text_config") && !pad_id.is_null())
      config_["text_config"]["pad_token_id"] = pad_id;
  }
  provenance_.settings = merged(provenance_.settings, settings.of_rows);
}

int64_t Saver::bytes_for(int64_t parameters) const {
  int64_t bytes = parameters * size_of(format_.dtype) + bytes_of(format_.unchanged);
  for (const auto& [name, file] : tokenizer_) bytes += file.size();
  return bytes;
}

void Saver::untie_head() { untie(config_); }

void Saver::write_documents(const Path& folder, std::optional<int64_t> step) const {
  for (const auto& [name, file] : tokenizer_) write_copy(folder / name, file);
  write_file(folder / (adapter_ ? file_name::kAdapterConfig : file_name::kConfig),
             to_document(config_));
  if (is_set(generation_))
    write_file(folder / file_name::kGenerationConfig, to_document(generation_));
  Provenance{step, provenance_.settings, provenance_.bases}.write(folder);
}

}  // namespace trimtab
