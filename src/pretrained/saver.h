#pragma once

#include <map>

#include "checkpoint/model_writer.h"
#include "pretrained/pretrained.h"

namespace trimtab {

struct SaveSettings {
  /// By default the source's for a model, and fp32 for an adapter.
  std::optional<DType> dtype;
  int64_t shard_bytes = 2'000'000'000;
  std::uint64_t seed = 42;
  std::optional<bool> use_cache;
  std::map<std::string, std::string> tokenizer;  ///< The paths of its files, by their names.
  std::vector<int64_t> stop_ids;                 ///< At which the rows' replies end.
  std::optional<int64_t> pad_id;
  Json of_rows;  ///< The settings that the tokenizer needs to write the rows as training did.
};

/// PEFT reads an adapter from one file only.
ModelFormat model_format(bool adapter, DType dtype, int64_t shard_bytes, std::uint64_t seed,
                         std::optional<DType> base_dtype);

Json with_dtype(Json config, DType dtype);

/// Those at which a reply ends: the model's or its adapter's own, and these.
std::vector<int64_t> stop_ids_of(const Pretrained& model, std::vector<int64_t> more);

/// What goes into a folder that Transformers or PEFT loads, besides the weights.
class Saver {
 public:
  /// Opens all that a save needs now: the source may be gone by then. With `merging`, an adapter
  /// is folded into its base.
  Saver(const Pretrained& model, const SaveSettings& settings, bool merging = false);

  [[nodiscard]] bool saves_adapter() const { return adapter_; }
  [[nodiscard]] const ModelFormat& format() const { return format_; }
  [[nodiscard]] int64_t bytes_for(int64_t parameters) const;

  /// Names a model that the adapter belongs to.
  void add_base(const Facts& identity) { provenance_.bases.push_back(identity); }
  void untie_head();

  /// Returns once they are on disk.
  void write_documents(const Path& folder, std::optional<int64_t> step) const;

 private:
  bool adapter_;
  ModelFormat format_;
  Json config_;  ///< Of the model, or of the adapter.
  Json generation_;
  Provenance provenance_;
  std::map<std::string, File> tokenizer_;
};

}  // namespace trimtab
