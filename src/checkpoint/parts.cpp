#include "checkpoint/parts.h"

#include <algorithm>

#include "core/text.h"
#include "trimtab/error.h"

namespace trimtab {
namespace {

/// Calls body(parameter, first, piece) for each piece of the operand that lies in one tensor and
/// fits the staging buffer; `first` counts in that tensor. Returns what is left, the padding.
template <class Body>
Matrix for_pieces(const Call& call, const Model& model, int rank, const Body& body) {
  const auto& [parameters, parts] = call.attrs<TransferAttrs>();
  const Matrix& part = call.matrices[0];
  const int64_t begin = rank % parts * part.cols;
  int64_t start = 0;  // of the parameter in its group
  int64_t done = 0;
  for (const ParameterId id : parameters) {
    const Parameter& parameter = model.parameter(id);
    while (done < part.cols && begin + done < start + parameter.size()) {
      const int64_t first = begin + done - start;
      const int64_t count =
          std::min({call.scratch[0].floats, parameter.size() - first, part.cols - done});
      body(parameter, parameter.first_row * parameter.cols() + first,
           part.block(0, 1, done, count));
      done += count;
    }
    start += parameter.size();
  }
  if (start > parts * part.cols) throw InvalidProgram("a group's parts do not hold its parameters");
  return part.block(0, 1, done, part.cols - done);
}

bool has_infinite_half(const Matrix& piece) {
  constexpr unsigned kExponent = 0x7C00;
  const std::uint16_t* bits = piece.row<std::uint16_t>(0);
  return std::any_of(bits, bits + piece.cols,
                     [](unsigned half) { return (half & kExponent) == kExponent; });
}

}  // namespace

void load_part(const Call& call, const Model& model, int rank, const WeightSource& weights,
               const KernelSet& kernels, std::uint64_t seed) {
  const Matrix padding = for_pieces(
      call, model, rank, [&](const Parameter& parameter, int64_t first, const Matrix& piece) {
        kernels.convert(weights.read(parameter, first, piece.cols, call.scratch[0], seed), piece);
      });
  kernels[OpKind::Zero]({Op{OpKind::Zero, {}}, {}, 1, {padding}});
}

void store_part(const Call& call, const Model& model, int rank, const SafetensorsWriter& writer,
                const KernelSet& kernels) {
  if (rank >= call.attrs<TransferAttrs>().parts) return;
  for_pieces(
      call, model, rank, [&](const Parameter& parameter, int64_t first, const Matrix& piece) {
        const Matrix staged = call.scratch[0].matrix(1, piece.cols, writer.dtype());
        kernels.convert(piece, staged);
        if (staged.dtype == DType::F16 && has_infinite_half(staged)) {
          throw Error(cat(parameter.name,
                          " has grown beyond the range of float16, so it cannot be saved as that; "
                          "lower learning_rate, or set save_dtype to float32"));
        }
        writer.write(parameter.name, first, staged.cols, staged.data);
      });
}

}  // namespace trimtab
