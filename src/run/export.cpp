#include "run/export.h"

#include <numeric>

#include "checkpoint/export.h"
#include "pretrained/identity.h"
#include "run/adapter_base.h"
#include "run/output_folder.h"
#include "run/run.h"

namespace trimtab {
namespace {

std::optional<DType> dtype_in(const Json& name) {
  return name.is_string() ? std::optional(dtype_named(name)) : std::nullopt;
}

/// The first release wrote no such file.
Provenance provenance_of(const SavedRun& saved) {
  Provenance provenance{saved.progress().step};
  for (const char* name : {"dtype", "load_in_4bit", "use_bnb_nested_quant"}) {
    const Json& value = field(saved.part("settings"), name);
    if (is_set(value)) provenance.settings[name] = value;
  }
  return provenance;
}

}  // namespace

void export_saved_run(const Path& checkpoint, const Path& folder, const SaveSettings& settings,
                      const Json& base) {
  const SavedRun saved(checkpoint);
  saved.state().verify_documents();
  const Manifest& manifest = saved.state().manifest();
  const Json& of_run = saved.part("settings");
  const bool adapter = field(saved.part("adapter"), "use_peft") == true;
  const DType dtype =
      settings.dtype.value_or(dtype_in(field(of_run, "save_dtype")).value_or(DType::F32));
  ModelFormat format =
      model_format(adapter, dtype, settings.shard_bytes, field(of_run, "seed"),
                   settings.dtype ? std::nullopt : dtype_in(saved.part("base_dtype")));
  if (const Json& experts = saved.part("expert_files"); experts.is_object()) {
    field(experts, "renamed").get_to(format.experts.renamed);
    field(experts, "projections").get_to(format.experts.projections);
  }
  std::optional<SafetensorsReader> unchanged;
  if (std::ranges::count(manifest.documents, kUnchangedName, &ListedFile::name) > 0) {
    for (const auto& [name, entry] : unchanged.emplace(checkpoint / kUnchangedName).tensors())
      format.unchanged.push_back({name, entry, &unchanged->file()});
  }
  int64_t bytes = bytes_of(format.unchanged);
  for (const auto& [name, shape] : manifest.tensors)
    bytes += std::accumulate(shape.begin(), shape.end(), size_of(dtype), std::multiplies{});

  save_result(folder, bytes, [&](const Path& to) {
    for (const ListedFile& document : manifest.documents) {
      if (document.name != file_name::kAdapterWeights && document.name != kUnchangedName &&
          !document.name.starts_with(kReferencePrefix))
        write_copy(to / document.name, File::open(checkpoint / document.name));
    }
    const char* name = adapter ? file_name::kAdapterConfig : file_name::kConfig;
    // In the order of its keys, which for an adapter's patterns is their precedence.
    const Json config = Json::parse(read_file(to / name));
    write_file(to / name, to_document(adapter ? merged(config, base) : with_dtype(config, dtype)));
    if (adapter && saved.is_of_first_release()) provenance_of(saved).write(to);
    export_checkpoint(saved.state(), to, format);
  });
}

void export_merge(Pretrained& model, const Path& folder, const SaveSettings& settings, int threads,
                  const Console& console) {
  const WeightSource& weights = model.weights();
  require_its_base(model, identity_of(model, threads), threads);
  Saver saver(model, settings, /*merging=*/true);
  save_result(folder, saver.bytes_for(model.parameters()), [&](const Path& to) {
    const bool own_head =
        export_merged(model.settings(), weights, model.frozen_dtype(), to, saver.format(), threads);
    if (own_head && model.tied()) {
      console(Severity::Note,
              "the adapter trains the head or the embedding by itself, so the merged model no "
              "longer ties them");
      saver.untie_head();
    }
    saver.write_documents(to, {});
  });
}

void copy_result(const Path& from, const Path& folder) {
  std::vector<Path> files;
  int64_t bytes = 0;
  for (const char* pattern : file_name::kSaved) {
    for (const Path& path : glob(from, pattern))
      bytes += File::open(files.emplace_back(path)).size();
  }
  save_result(folder, bytes, [&](const Path& to) {
    for (const Path& path : files) write_copy(to / path.lexically_relative(from), File::open(path));
  });
}

}  // namespace trimtab
