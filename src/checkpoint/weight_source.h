#pragma once

#include <string>
#include <vector>

#include "checkpoint/base_weights.h"
#include "kernels/call.h"

namespace trimtab {

/// Where each parameter's first value comes from: an adapter's files, a model's, or its
/// initialiser. It is for one thread.
class WeightSource {
 public:
  /// Checks every tensor's name, shape and dtype against the model. With no `model_files` the
  /// weights are random, and with no `adapter_files` the adapter is new.
  WeightSource(const ModelSettings& settings, const std::vector<std::string>& model_files,
               const std::vector<std::string>& adapter_files);

  [[nodiscard]] const BaseWeights& base() const { return base_; }

  /// Puts elements of the parameter's tensor into `staging`. What the files hold quantised is
  /// dequantised, and nothing else is changed. `dtype` is that to which the job rounds frozen
  /// matrices.
  [[nodiscard]] Matrix read(const Parameter& parameter, const Range& range, const Scratch& staging,
                            std::uint64_t seed, DType dtype = DType::F32) const;

  /// The same for words of a rank's box of a packed parameter. Values are rounded to
  /// `dtype` before they are quantised.
  [[nodiscard]] Matrix read_packed(const Parameter& parameter, int box, const Range& words,
                                   const Scratch& staging, std::uint64_t seed, DType dtype) const;
  /// Whole rows of a packed parameter's tensor, with the values that a run computes with.
  void read_dequantised(const Parameter& parameter, const Range& range, DType dtype,
                        float* out) const;

 private:
  [[nodiscard]] const PackedTensor& packed(const Parameter& parameter, int box, std::uint64_t seed,
                                           DType dtype) const;
  void resolve_adapter(const Model& model);
  /// An adapter's copy of a frozen embedding or head may not differ from the model's own.
  void require_bases_table(const Parameter& table) const;
  /// Elements of the base tensor that the parameter starts from, in fp32.
  void read_base(const Parameter& parameter, int64_t first, int64_t count, float* out,
                 std::uint64_t seed) const;
  /// The same for one with a row for each word. An added word starts as the mean of the others.
  void read_words(const Parameter& parameter, int64_t first, int64_t count, float* out,
                  std::uint64_t seed) const;
  void compose(const Parameter& parameter, int64_t first, int64_t count, float* out,
               std::uint64_t seed) const;
  [[nodiscard]] const std::vector<float>& mean_word(const Parameter& parameter,
                                                    std::uint64_t seed) const;

  /// Of the lengths of each output's weights in a matrix that DoRA adapts, as the job has it.
  [[nodiscard]] const std::vector<float>& squares(const std::string& base_name, std::uint64_t seed,
                                                  DType dtype) const;

  BaseWeights base_;
  TensorFiles adapter_files_;
  std::map<std::string, StoredTensor> in_adapter_;  ///< By parameter name.
  std::vector<std::string> word_tables_;            ///< By base name.
  Quantisation quantisation_ = Quantisation::None;
  int64_t stored_words_ = 0;
  std::vector<int64_t> trained_tokens_;
  bool transposed_ = false;
  std::map<std::string, Parameter> with_dora_;  ///< By base name, as are the next two.
  mutable std::map<std::string, std::vector<float>> squares_;
  mutable std::map<std::string, std::vector<float>> mean_words_;
  /// The last that was dequantised and the last that was packed, by base name and which experts.
  mutable std::pair<std::string, std::unique_ptr<PackedTensor>> quantised_;
  mutable std::pair<std::string, std::unique_ptr<PackedTensor>> packed_;
};

}  // namespace trimtab
