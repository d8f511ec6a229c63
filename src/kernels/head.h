#pragma once

// The head's ops, around one set's `gemm`, in chunks sized for the device that it is
// `kPlannedFor`. For a chunk of logits, which they may overwrite, `Set` also provides
//  - `cross_entropy`, which writes the losses, the hits and the logits' gradient;
//  - for a slice of the vocabulary, `statistics`, and `loss_gradient` from the logsumexp;
//  - perhaps `gradient_over`, if it writes the gradient over the logits in another dtype.

#include "kernels/gemm.h"
#include "ops/kinds/head.h"

namespace trimtab::head {

/// The tokens whose logits exist at once.
struct Chunk {
  Matrix logits;
  Matrix dlogits;  ///< Over the logits, a narrow copy on a GPU, or left out if not needed.
  Matrix labels;
  Matrix per_token;  ///< The op's losses, statistics or logsumexp.
  int64_t first_word;
  float scale;  ///< Of the gradient.
  void* stream;
  float softcap;  ///< The set applies it to the logits, and its slope to their gradient.
  Scratch slopes;
  Matrix hits = {};
  Matrix weights = {};  ///< Each token's own factor on the scale.
};

/// One of the head's products, in its scratch.
template <class Set>
void multiply(const auto& call, const OperandsOf<ops::Matmul, Matrix>& operands,
              const MatmulAttrs& attrs = {}) {
  Set::gemm({operands, call, attrs, {.tiles = call.scratch.tiles}});
}

/// Calls `body` with each chunk, and a function that cuts out its tokens.
template <class Set>
void for_chunks(const auto& call, const Matrix& per_token, const auto& body) {
  const int64_t tokens = call.x.rows;
  if (tokens == 0) return;
  const int64_t words = call.weight.rows;
  const int64_t stride = tile::logit_stride(words);
  const int64_t most = std::clamp<int64_t>(call.scratch.logits.floats / stride, 1,
                                           tile::logit_rows(words, Set::kPlannedFor));
  const int64_t chunk = ceil_div(tokens, ceil_div(tokens, most));
  for (int64_t first = 0; first < tokens; first += chunk) {
    const int64_t count = std::min(chunk, tokens - first);
    const auto rows = [&](const Matrix& matrix) { return matrix.row_block(first, count); };
    const Matrix logits = call.scratch.logits.matrix(count, stride).block(0, count, 0, words);
    Matrix dlogits = ops::OnLogits::gradients_of(call).any() ? logits : Matrix{};
    if constexpr (requires { Set::gradient_over; })
      dlogits = Set::gradient_over(dlogits, call.x.dtype);
    if (call.scratch.dlogits.floats > 0)
      dlogits = call.scratch.dlogits.matrix(count, stride, call.x.dtype).block(0, count, 0, words);
    multiply<Set>(call, {.a = rows(call.x), .b = call.weight, .out = logits},
                  {.transpose_b = true});
    if (call.u) {
      multiply<Set>(call, {.a = rows(call.u), .b = call.b, .addend = logits, .out = logits},
                    {.transpose_b = true, .alpha = call.attrs.lora_scale});
    }
    body(Chunk{logits, dlogits, rows(call.labels), rows(per_token), call.attrs.first_word,
               call.scalars.loss_scale, call.stream, call.attrs.softcap, call.scratch.slopes},
         rows);
  }
}

/// Carries the logits' gradient back to the operands. With `adding`, dx and du are added to.
template <class Set>
void propagate(const auto& call, const Matrix& dlogits, const auto& rows, bool adding) {
  const auto back = [&](const Matrix& in, const Matrix& matrix, const Matrix& din,
                        const Matrix& dmatrix, float alpha) {
    if (din) {
      multiply<Set>(
          call,
          {.a = dlogits, .b = matrix, .addend = adding ? rows(din) : Matrix{}, .out = rows(din)},
          {.alpha = alpha});
    }
    if (dmatrix) {
      multiply<Set>(call, {.a = dlogits, .b = rows(in), .addend = dmatrix, .out = dmatrix},
                    {.transpose_a = true, .alpha = alpha});
    }
  };
  back(call.x, call.weight, call.dx, call.dweight, 1);
  back(call.u, call.b, call.du, call.db, call.attrs.lora_scale);
}

template <class Set>
void loss(const CallOf<ops::HeadLoss>& call) {
  for_chunks<Set>(call, call.losses, [&](Chunk chunk, const auto& rows) {
    chunk.hits = rows(call.hits);
    Set::cross_entropy(chunk);
    propagate<Set>(call, chunk.dlogits, rows, /*adding=*/false);
  });
}

template <class Set>
void statistics(const CallOf<ops::HeadStatistics>& call) {
  for_chunks<Set>(call, call.statistics,
                  [](const Chunk& chunk, const auto& /*rows*/) { Set::statistics(chunk); });
}

template <class Set>
void backward(const CallOf<ops::HeadBackward>& call) {
  for_chunks<Set>(call, call.logsumexp, [&](Chunk chunk, const auto& rows) {
    chunk.weights = rows(call.weights);
    Set::loss_gradient(chunk);
    propagate<Set>(call, chunk.dlogits, rows, /*adding=*/true);
  });
}

}  // namespace trimtab::head
