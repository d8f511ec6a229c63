#pragma once

// The shape rules of the op table. Each throws InvalidProgram with what it expected and what came.

#include <string>

#include "ops/op.h"

namespace trimtab {

/// As in "BF16[tokens<=512, 576]".
std::string shape_text(DType dtype, Extent rows, int64_t cols);

namespace shapes {

void any(const Op& op);
void copy(const Op& op);
void all_gather(const Op& op);
void reduce_scatter(const Op& op);
void gather_tokens(const Op& op);
void scatter_tokens(const Op& op);
void all_reduce(const Op& op);
void feed(const Op& op);
void fetch(const Op& op);
void transfer(const Op& op);
void convert(const Op& op);
void dequantize(const Op& op);
void add(const Op& op);
void gather_rows(const Op& op);
void scatter_add_rows(const Op& op);
void matmul(const Op& op);
void column_sum(const Op& op);
void dropout(const Op& op);
void split_keys(const Op& op);
void residual(const Op& op);
void rms_norm(const Op& op);
void residual_norm(const Op& op);
void rms_norm_backward(const Op& op);
void head_norm(const Op& op);
void head_norm_backward(const Op& op);
void layer_norm(const Op& op);
void transpose_heads(const Op& op);
void rope_table(const Op& op);
void rope(const Op& op);
void attention(const Op& op);
void attention_backward(const Op& op);
void swiglu(const Op& op);
void gelu(const Op& op);
void head_loss(const Op& op);
void head_statistics(const Op& op);
void head_combine(const Op& op);
void sum(const Op& op);
void adamw(const Op& op);

}  // namespace shapes
}  // namespace trimtab
