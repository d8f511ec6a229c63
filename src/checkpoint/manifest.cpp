#include "checkpoint/manifest.h"

#include <filesystem>
#include <nlohmann/json.hpp>

#include "checkpoint/json_limit.h"
#include "core/checksum.h"
#include "core/text.h"
#include "trimtab/error.h"

namespace trimtab {
namespace {

using nlohmann::json;

constexpr int64_t kLargestManifest = 64 * 1024 * 1024;
constexpr int64_t kLargestChunk = 16 * 1024 * 1024;
constexpr int64_t kLargestCount = std::uint64_t{1} << 48U;
constexpr std::size_t kMostFiles = 65536;

/// The first line holds the checksum of all that follows it.
std::string first_line(std::string_view rest) {
  return cat(R"({"checksum": ")", hex(checksum(rest.data(), std::ssize(rest))), "\",\n");
}

/// Reads the fields, and throws DamagedCheckpoint for any that is missing or out of range.
class Reader {
 public:
  explicit Reader(const std::string& path) : path_(path) {}

  [[noreturn]] void reject(std::string_view problem) const {
    throw DamagedCheckpoint(cat(path_, " ", problem));
  }

  [[nodiscard]] std::string text() const {
    if (std::error_code error; !std::filesystem::is_regular_file(path_, error))
      reject("is missing");
    return as_damage([&] {
      const File file = File::open(path_);
      if (file.size() > kLargestManifest) reject("is damaged: it is larger than 64 MiB");
      std::string text(static_cast<std::size_t>(file.size()), ' ');
      file.read(0, text.data(), std::ssize(text));
      return text;
    });
  }

  [[nodiscard]] const json& field(const json& object, const char* key,
                                  bool (json::*is)() const noexcept) const {
    const auto found = object.find(key);
    if (found == object.end() || !((*found).*is)())
      reject(cat("is damaged: it has no valid ", key));
    return *found;
  }

  [[nodiscard]] int64_t count(const json& value) const {
    if (!value.is_number_unsigned() || value.get<std::uint64_t>() > kLargestCount)
      reject("is damaged: a count is out of range");
    return value.get<int64_t>();
  }

  [[nodiscard]] int64_t count(const json& object, const char* key) const {
    return count(field(object, key, &json::is_number));
  }

  [[nodiscard]] Progress progress(const json& object) const {
    const auto real = [&](const char* key) {
      return field(object, key, &json::is_number).get<double>();
    };
    return {
        count(object, "step"),
        count(object, "updates"),
        {real("loss_scale"), count(object, "loss_scale_patience"), count(object, "clean_steps")},
        count(object, "unlogged_steps"),
        real("unlogged_loss"),
        field(object, "evaluation_pending", &json::is_boolean).get<bool>(),
        count(object, "best_step"),
        real("best_loss"),
        object.contains("sound_step") ? count(object, "sound_step") : 0,
        object.contains("usual_loss") ? real("usual_loss") : 0,
        object.contains("unlogged_metrics")
            ? means(field(object, "unlogged_metrics", &json::is_object))
            : Means{}};
  }

  [[nodiscard]] Means means(const json& object) const {
    Means found;
    for (const auto& [name, mean] : object.items())
      found[name] = {field(mean, "sum", &json::is_number), field(mean, "weight", &json::is_number)};
    return found;
  }

  [[nodiscard]] Shapes tensors(const json& object) const {
    Shapes shapes;
    for (const auto& [name, extents] : object.items()) {
      if (!extents.is_array()) reject("is damaged: a shape is not a list");
      int64_t size = 1;
      std::vector<int64_t>& shape = shapes[name];
      for (const json& extent : extents) {
        shape.push_back(count(extent));
        if (shape.back() == 0 || shape.back() > kLargestCount / size)
          reject("is damaged: a shape is out of range");
        size *= shape.back();
      }
    }
    return shapes;
  }

  [[nodiscard]] std::vector<ListedFile> files(const json& list) const {
    if (list.size() > kMostFiles) reject("is damaged: it lists too many files");
    std::vector<ListedFile> listed;
    for (const json& entry : list) {
      const auto name = field(entry, "name", &json::is_string).get<std::string>();
      if (name.empty() || name.starts_with('/') || name.find("..") != std::string::npos ||
          name.find('\0') != std::string::npos)
        reject("is damaged: it lists a file outside the checkpoint");
      listed.push_back({name, count(entry, "bytes"),
                        field(entry, "checksum", &json::is_string).get<std::string>()});
    }
    return listed;
  }

 private:
  const std::string& path_;
};

json to_json(const std::vector<ListedFile>& files) {
  json list = json::array();
  for (const ListedFile& file : files)
    list.push_back({{"name", file.name}, {"bytes", file.bytes}, {"checksum", file.checksum}});
  return list;
}

json to_json(const Means& means) {
  json object = json::object();
  for (const auto& [name, mean] : means)
    object[name] = {{"sum", mean.sum}, {"weight", mean.weight}};
  return object;
}

}  // namespace

Manifest read_manifest(const std::string& path) {
  const Reader reader(path);
  const std::string text = reader.text();
  if (has_too_many_values(text)) reader.reject("is damaged: it holds too many values");
  const json document = json::parse(text, nullptr, /*allow_exceptions=*/false);
  if (!document.is_object()) reader.reject("is truncated or damaged: it is not a JSON object");

  const std::string_view rest = std::string_view(text).substr(text.find('\n') + 1);
  const std::string first = first_line(rest);
  const bool sound = text.starts_with(first);
  // A later version may seal itself otherwise. Sealed this way, its number is believed only if
  // sound.
  const int64_t version = reader.count(document, "version");
  if (version > kCheckpointVersion && (sound || text.size() - rest.size() != first.size())) {
    throw InputError(cat(path, " is of version ", version, ", but this release reads up to ",
                         kCheckpointVersion, "; upgrade trimtab"));
  }
  if (!sound) reader.reject("was altered: it fails its checksum");

  Manifest manifest{reader.count(document, "chunk_bytes"),
                    reader.progress(reader.field(document, "progress", &json::is_object)),
                    reader.tensors(reader.field(document, "tensors", &json::is_object)),
                    reader.files(reader.field(document, "shards", &json::is_array)),
                    reader.files(reader.field(document, "documents", &json::is_array))};
  if (manifest.chunk_bytes == 0 || manifest.chunk_bytes % 4 != 0 ||
      manifest.chunk_bytes > kLargestChunk)
    reader.reject("is damaged: its chunk_bytes is out of range");
  return manifest;
}

void write_manifest(const std::string& path, const Manifest& manifest, const std::string& run) {
  const Progress& progress = manifest.progress;
  const json document = {{"version", kCheckpointVersion},
                         {"chunk_bytes", manifest.chunk_bytes},
                         {"progress",
                          {{"step", progress.step},
                           {"updates", progress.updates},
                           {"loss_scale", progress.scaler.scale},
                           {"loss_scale_patience", progress.scaler.patience},
                           {"clean_steps", progress.scaler.clean_steps},
                           {"unlogged_steps", progress.unlogged_steps},
                           {"unlogged_loss", progress.unlogged_loss},
                           {"evaluation_pending", progress.evaluation_pending},
                           {"best_step", progress.best_step},
                           {"best_loss", progress.best_loss},
                           {"sound_step", progress.sound_step},
                           {"usual_loss", progress.usual_loss},
                           {"unlogged_metrics", to_json(progress.unlogged_metrics)}}},
                         {"run", json::parse(run)},
                         {"tensors", manifest.tensors},
                         {"shards", to_json(manifest.shards)},
                         {"documents", to_json(manifest.documents)}};
  const std::string rest = document.dump(1).substr(2) + "\n";
  const std::string text = first_line(rest) + rest;
  const File file = File::create(path);
  file.write(0, text.data(), std::ssize(text));
  file.sync();
}

}  // namespace trimtab
