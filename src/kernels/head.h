#pragma once

// The head's ops, around one set's matmul. Beyond what `tiled_gemm` needs, `Set` provides
//  - `cross_entropy(logits, labels, losses, scale)`, which writes the losses and leaves `scale`
//    times their gradient in the logits;
//  - for a slice of the vocabulary, `statistics(logits, labels, first_word, out)`, and
//    `loss_gradient(logits, labels, first_word, logsumexp, scale)`, which leaves that gradient too.

#include "kernels/gemm.h"

namespace trimtab::head {

/// Calls `body` with the logits of each chunk of tokens, and a function that cuts out those tokens.
template <class Set, class Body>
void for_logits(const Call& call, const Body& body) {
  const auto [x, weight, u, b] = call.operands<4>();
  if (x.rows == 0) return;
  const int64_t vocabulary = weight.rows;
  const MatmulAttrs adapted{.transpose_b = true, .alpha = call.attrs<HeadAttrs>().lora_scale};
  const int64_t chunk = ceil_div(x.rows, ceil_div(x.rows, tile::logit_rows(vocabulary)));
  for (int64_t first = 0; first < x.rows; first += chunk) {
    const int64_t count = std::min(chunk, x.rows - first);
    const auto rows = [&](const Matrix& matrix) { return matrix.row_block(first, count); };
    const Matrix logits = call.scratch[3]
                              .matrix(count, tile::logit_stride(vocabulary))
                              .block(0, count, 0, vocabulary);
    tiled_gemm<Set>(call, {rows(x), weight, logits, {.transpose_b = true}});
    if (u) tiled_gemm<Set>(call, {rows(u), b, logits, adapted, logits});
    body(logits, rows);
  }
}

/// Carries the logits' gradient back to the operands. With `adding`, dx and du are added to.
template <class Set, class Rows>
void propagate(const Call& call, const Matrix& dlogits, const Rows& rows, bool adding) {
  const auto [x, weight, u, b, labels, per_token, dx, dweight, du, db] = call.operands<10>();
  const float lora_scale = call.attrs<HeadAttrs>().lora_scale;
  const auto addend = [&](const Matrix& matrix) { return adding ? rows(matrix) : Matrix{}; };
  if (dx) tiled_gemm<Set>(call, {dlogits, weight, rows(dx), {}, addend(dx)});
  if (dweight) tiled_gemm<Set>(call, {dlogits, rows(x), dweight, {.transpose_a = true}, dweight});
  if (du) tiled_gemm<Set>(call, {dlogits, b, rows(du), {.alpha = lora_scale}, addend(du)});
  if (db)
    tiled_gemm<Set>(call, {dlogits, rows(u), db, {.transpose_a = true, .alpha = lora_scale}, db});
}

inline constexpr std::size_t kLabels = 4;
inline constexpr std::size_t kPerToken = 5;

template <class Set>
void loss(const Call& call) {
  for_logits<Set>(call, [&](const Matrix& logits, const auto& rows) {
    Set::cross_entropy(logits, rows(call.matrices[kLabels]), rows(call.matrices[kPerToken]),
                       call.scalars.loss_scale);
    propagate<Set>(call, logits, rows, /*adding=*/false);
  });
}

template <class Set>
void statistics(const Call& call) {
  for_logits<Set>(call, [&](const Matrix& logits, const auto& rows) {
    Set::statistics(logits, rows(call.matrices[kLabels]), call.attrs<HeadAttrs>().first_word,
                    rows(call.matrices[kPerToken]));
  });
}

template <class Set>
void backward(const Call& call) {
  for_logits<Set>(call, [&](const Matrix& logits, const auto& rows) {
    Set::loss_gradient(logits, rows(call.matrices[kLabels]), call.attrs<HeadAttrs>().first_word,
                       rows(call.matrices[kPerToken]), call.scalars.loss_scale);
    propagate<Set>(call, logits, rows, /*adding=*/true);
  });
}

}  // namespace trimtab::head
