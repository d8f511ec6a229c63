#pragma once

// The head's ops, around one set's `gemm(call, Gemm)`, in chunks sized for the device that it is
// `kPlannedFor`. For a chunk of logits, which they may overwrite, `Set` also provides
//  - `cross_entropy`, which writes the losses and the logits' gradient;
//  - for a slice of the vocabulary, `statistics`, and `loss_gradient` from the logsumexp.

#include "kernels/gemm.h"

namespace trimtab::head {

/// The tokens whose logits exist at once.
struct Chunk {
  Matrix logits;
  Matrix dlogits;  ///< The logits themselves, a narrow copy on a GPU, or left out if not needed.
  Matrix labels;
  Matrix per_token;  ///< The op's losses, statistics or logsumexp.
  int64_t first_word;
  float scale;  ///< Of the gradient.
  void* stream;
};

/// Calls `body` with each chunk, and a function that cuts out its tokens.
template <class Set, class Body>
void for_chunks(const Call& call, const Body& body) {
  const auto [x, weight, u, b, labels, per_token, dx, dweight, du, db] = call.operands<10>();
  if (x.rows == 0) return;
  const auto& attrs = call.attrs<HeadAttrs>();
  const MatmulAttrs adapted{.transpose_b = true, .alpha = attrs.lora_scale};
  const int64_t stride = tile::logit_stride(weight.rows);
  const int64_t most = std::clamp<int64_t>(call.scratch[3].floats / stride, 1,
                                           tile::logit_rows(weight.rows, Set::kPlannedFor));
  const int64_t chunk = ceil_div(x.rows, ceil_div(x.rows, most));
  for (int64_t first = 0; first < x.rows; first += chunk) {
    const int64_t count = std::min(chunk, x.rows - first);
    const auto rows = [&](const Matrix& matrix) { return matrix.row_block(first, count); };
    const Matrix logits = call.scratch[3].matrix(count, stride).block(0, count, 0, weight.rows);
    Matrix dlogits = dx || dweight || du || db ? logits : Matrix{};
    if (call.scratch[4].floats > 0)
      dlogits = call.scratch[4].matrix(count, stride, x.dtype).block(0, count, 0, weight.rows);
    Set::gemm(call, {rows(x), weight, logits, {.transpose_b = true}});
    if (u) Set::gemm(call, {rows(u), b, logits, adapted, logits});
    body(Chunk{logits, dlogits, rows(labels), rows(per_token), attrs.first_word,
               call.scalars.loss_scale, call.stream},
         rows);
  }
}

/// Carries the logits' gradient back to the operands. With `adding`, dx and du are added to.
template <class Set, class Rows>
void propagate(const Call& call, const Matrix& dlogits, const Rows& rows, bool adding) {
  const auto [x, weight, u, b, labels, per_token, dx, dweight, du, db] = call.operands<10>();
  const float lora_scale = call.attrs<HeadAttrs>().lora_scale;
  const auto addend = [&](const Matrix& matrix) { return adding ? rows(matrix) : Matrix{}; };
  if (dx) Set::gemm(call, {dlogits, weight, rows(dx), {}, addend(dx)});
  if (dweight) Set::gemm(call, {dlogits, rows(x), dweight, {.transpose_a = true}, dweight});
  if (du) Set::gemm(call, {dlogits, b, rows(du), {.alpha = lora_scale}, addend(du)});
  if (db) Set::gemm(call, {dlogits, rows(u), db, {.transpose_a = true, .alpha = lora_scale}, db});
}

template <class Set>
void loss(const Call& call) {
  for_chunks<Set>(call, [&](const Chunk& chunk, const auto& rows) {
    Set::cross_entropy(chunk);
    propagate<Set>(call, chunk.dlogits, rows, /*adding=*/false);
  });
}

template <class Set>
void statistics(const Call& call) {
  for_chunks<Set>(call, [](const Chunk& chunk, const auto& /*rows*/) { Set::statistics(chunk); });
}

template <class Set>
void backward(const Call& call) {
  for_chunks<Set>(call, [&](const Chunk& chunk, const auto& rows) {
    Set::loss_gradient(chunk);
    propagate<Set>(call, chunk.dlogits, rows, /*adding=*/true);
  });
}

}  // namespace trimtab::head
