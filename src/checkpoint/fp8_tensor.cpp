#include "checkpoint/fp8_tensor.h"

#include <c10/util/Float8_e4m3fn.h>

#include <numeric>

#include "core/text.h"
#include "model/expert_files.h"
#include "trimtab/error.h"

namespace trimtab {
namespace {

constexpr const char* kScales = "_scale_inv";

}  // namespace

void Fp8Tensor::set_levels() {
  for (std::size_t code = 0; code < byte_levels_.size(); ++code) {
    byte_levels_[code] =
        c10::Float8_e4m3fn(static_cast<std::uint8_t>(code), c10::Float8_e4m3fn::from_bits());
  }
}

Fp8Tensor::Fp8Tensor(Values values, float usual) : values_(std::move(values)), usual_(usual) {
  set_levels();
}

std::vector<std::string> Fp8Tensor::companions(const TensorFiles& files, const std::string& name) {
  if (!files.contains(name + kScales)) return {};
  const bool is_weight = name.ends_with(".weight");
  return {name + kScales,
          (is_weight ? name.substr(0, name.rfind('.') + 1) : name + "_") + "activation_scale"};
}

Fp8Tensor::Fp8Tensor(const TensorFiles& files, const std::vector<std::string>& parts,
                     const std::vector<int64_t>& shape, Block block) {
  set_levels();
  const std::vector<int64_t> of_part = ExpertFiles::shape_of_part(shape, parts.size());
  rows_ = of_part.size() > 1 ? of_part.rbegin()[1] : 1;
  cols_ = of_part.back();
  block_ = block[0] > 0 ? block : Block{rows_, cols_};
  run_ = std::gcd(cols_, block_[1]);
  const int64_t matrices = of_part.size() > 2 ? of_part.front() : 1;
  const int64_t blocks = matrices * ceil_div(rows_, block_[0]) * ceil_div(cols_, block_[1]);
  for (const std::string& name : parts) {
    const RawTensor codes = files.raw(name, "F8_E4M3", of_part);
    const StoredTensor scales = files.get(name + kScales, files.shape_of(name + kScales));
    if (scales.size != blocks) {
      throw InputError(cat(codes.file->path(), ": ", name, kScales, " has ", scales.size,
                           " scales, but the config's weight_block_size implies ", blocks));
    }
    parts_.push_back({codes, scales});
  }
}

void Fp8Tensor::codes(int64_t first, int64_t count, std::uint8_t* out) const {
  if (values_) {
    std::vector<float> values(index_of(count));
    values_(first, count, values.data());
    std::ranges::transform(values, out, [&](float x) { return c10::Float8_e4m3fn(x / usual_).x; });
    return;
  }
  Range{first, count}.for_rows(parts_.front().codes.bytes,
                               [&](int64_t part, int64_t from, int64_t done, int64_t taken) {
                                 parts_[index_of(part)].codes.read(from, taken, out + done);
                               });
}

float Fp8Tensor::outer_scale(int64_t element) const {
  if (values_) return usual_;
  const int64_t matrix = element / (rows_ * cols_);
  const int64_t across = ceil_div(cols_, block_[1]);
  if (scales_.first != matrix) {
    const int64_t in_part = parts_.front().codes.bytes / (rows_ * cols_);
    const int64_t blocks = ceil_div(rows_, block_[0]) * across;
    scales_ = {matrix,
               parts_[index_of(matrix / in_part)].scales.floats(matrix % in_part * blocks, blocks)};
  }
  const int64_t row = element / cols_ % rows_;
  return scales_.second[index_of(row / block_[0] * across + element % cols_ / block_[1])];
}

}  // namespace trimtab
