#include "api/model_folder.h"

#include <filesystem>
#include <nlohmann/json.hpp>
#include <set>

#include "core/file.h"
#include "core/text.h"

namespace trimtab {
namespace {

std::string read_text(const std::string& path) {
  const File file = File::open(path);
  std::string text(static_cast<std::size_t>(file.size()), '\0');
  file.read(0, text.data(), file.size());
  return text.starts_with("\xEF\xBB\xBF") ? text.substr(3) : text;
}

void write_json(const std::string& path, const nlohmann::json& document) {
  const std::string text = document.dump(2) + "\n";
  const File file = File::create(path);
  file.write(0, text.data(), std::ssize(text));
  file.sync();
}

}  // namespace

std::string read_config(const std::string& folder) { return read_text(folder + "/config.json"); }

std::vector<std::string> weight_files(const std::string& folder) {
  const std::string single = folder + "/model.safetensors";
  const std::string index = single + ".index.json";
  if (std::filesystem::exists(single) || !std::filesystem::exists(index)) return {single};
  std::set<std::string> paths;
  try {
    const nlohmann::json document = nlohmann::json::parse(read_text(index));
    for (const nlohmann::json& entry : document.at("weight_map")) {
      const auto name = entry.get<std::string>();
      if (name.find('/') != std::string::npos)
        throw InputError(cat(index, " names ", name, ", which is outside its folder"));
      paths.insert(cat(folder, "/", name));
    }
  } catch (const nlohmann::json::exception& error) {
    throw InputError(cat(index, " is damaged (", error.what(), "); download or copy it again"));
  }
  if (paths.empty()) throw InputError(cat(index, " names no file; download or copy it again"));
  return {paths.begin(), paths.end()};
}

void write_config(const std::string& folder, const ModelSettings& settings, DType dtype) {
  nlohmann::json config = nlohmann::json::parse(settings.config);
  constexpr std::array kNames{"float32", "bfloat16", "float16"};
  config["torch_dtype"] = config["dtype"] = kNames.at(static_cast<std::size_t>(dtype));
  if (settings.untie_head) config["tie_word_embeddings"] = false;
  write_json(folder + "/config.json", config);
}

void write_adapter_config(const std::string& folder, const TrainerSettings& settings,
                          const ModelSettings& model) {
  std::vector<std::string> modules;
  modules.reserve(model.lora.size());
  for (const LoraTarget& target : model.lora) modules.push_back(target.module);
  const LoraSettings lora = settings.lora.value_or(LoraSettings{});
  write_json(folder + "/adapter_config.json",
             {{"peft_type", "LORA"},
              {"task_type", "CAUSAL_LM"},
              {"base_model_name_or_path", std::filesystem::absolute(settings.model_folder)},
              {"inference_mode", true},
              {"fan_in_fan_out", build_model(model).architecture.transposed},
              {"r", lora.rank},
              {"lora_alpha", lora.alpha},
              {"lora_dropout", lora.dropout},
              {"target_modules", modules}});
}

}  // namespace trimtab
