// Attention over packed rows: in windows, with dropout, and in the pieces that a GPU takes.

#include <ATen/ops/block_diag.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/tensor.h>

#include <numeric>

#include "kernel_harness.h"
#include "ops/gpu_attention.h"

namespace trimtab::test {
namespace {

using enum DType;

using Heads = std::array<int64_t, 3>;

/// Runs the forward and the backward, and returns the backward's operands.
OperandsOf<ops::AttentionBackward, Operand> check_attention(
    DType dtype, const std::vector<int>& lengths, Heads sizes, int64_t capacity = 0,
    const std::vector<Bench>& sets = benches(), int64_t window = 0, float dropout = 0) {
  const auto [heads, kv_heads, dim] = sizes;
  INFO(std::string(name_of(dtype)), " ", lengths[0], " ", heads, " ", dim);
  std::vector<int> ends(lengths.size());
  std::partial_sum(lengths.begin(), lengths.end(), ends.begin());
  const AttentionAttrs attrs{dim, std::ranges::max(lengths), window, dropout};
  const Operand q = tokens(ends.back(), heads * dim, dtype);
  const Operand k = tokens(ends.back(), kv_heads * dim, dtype);
  const Operand v = tokens(ends.back(), kv_heads * dim, dtype);
  OperandsOf<ops::Attention, Operand> forward{
      .q = q,
      .k = k,
      .v = v,
      .row_ends = integers(at::tensor(ends).unsqueeze(1), Symbol::Rows),
      .out = tokens(ends.back(), heads * dim, dtype),
      .logsumexp = tokens(ends.back(), heads),
      .head_keys = dropout > 0 ? random_keys(ends.back(), heads) : Operand{}};
  forward.out.margin = 0;
  for (Operand& operand : fields_of(forward)) operand.capacity = capacity;
  auto operands =
      backward_of(forward, check_sets<ops::Attention>(forward, attrs, sets), forward.out);
  if (!sets.empty()) check_sets<ops::AttentionBackward>(operands, attrs, sets);
  return operands;
}

void check_rows(const std::vector<int>& lengths) {
  for (const DType dtype : {F32, BF16}) {
    for (const Heads& heads : {Heads{2, 2, 10}, {6, 2, 64}, {3, 1, 20}})
      check_attention(dtype, lengths, heads);
  }
}

TEST_CASE("attention over packed rows of ragged lengths") {
  seed_inputs();
  check_rows({2});
  check_rows({64, 1, 65, 7});
}

TEST_CASE("attention over a long row") {
  seed_inputs();
  for (const DType dtype : {F32, BF16})
    check_attention(dtype, {tile::kGemmK + 70, 130}, {2, 1, dtype == F32 ? 20 : 64});
}

TEST_CASE("attention in a sliding window") {
  seed_inputs();
  // Rows shorter than a window, as long, one longer, and over several blocks of queries.
  const std::vector<int> lengths{3, 64, 65, tile::kAtenRows + 70};
  constexpr int64_t kDim = 10;
  const std::vector<Bench> without_flash{emulated(Kernels::Aten, /*flash=*/false)};
  for (const int64_t window : {2, 64, 101, 300}) {
    CAPTURE(window);
    check_attention(F16, lengths, {4, 2, 16}, 0, benches(), window);
    check_attention(F16, lengths, {2, 1, kDim}, 0, without_flash, window);
    const auto operands = check_attention(F32, lengths, {2, 1, kDim}, 0, benches(), window);
    const auto results =
        check_sets<ops::AttentionBackward>(operands, {kDim, lengths.back(), window}, {});

    std::vector<at::Tensor> rows;
    rows.reserve(lengths.size());
    for (const int length : lengths) rows.push_back(at::ones({length, length}));
    const at::Tensor masked = at::block_diag(rows).tril().triu(1 - window).eq(0);
    const at::Tensor q = leaf(operands.q);
    const at::Tensor k = leaf(operands.k);
    const at::Tensor v = leaf(operands.v);
    const at::Tensor scores =
        (q.view({-1, 2, kDim}).transpose(0, 1).matmul(k.t()) / std::sqrt(kDim))
            .masked_fill(masked, -INFINITY);
    const at::Tensor out = scores.softmax(2).matmul(v).transpose(0, 1).flatten(1);
    out.mul(wide(operands.dout)).sum().backward();
    check_close(operands.out.values, out);
    check_close(operands.logsumexp.values, scores.logsumexp(2).t());
    check_close(results.dq, q.grad());
    check_close(results.dk, k.grad());
    check_close(results.dv, v.grad());
  }
}

TEST_CASE("a window over several tiles of keys, whose mask the aten set must not copy") {
  seed_inputs();
  check_attention(F32, {tile::kGemmK + 600}, {1, 1, 8}, 0, {benches().front(), aten_bench()},
                  tile::kGemmK + 9);
}

TEST_CASE("the cpu set's spans of keys, in a window and with dropout") {
  seed_inputs();
  std::vector<Bench> sets = benches();
  std::erase_if(sets, [](const Bench& bench) { return ops::is_aten(bench.target); });
  const std::vector<int> lengths{2 * cpu_tile::kSpan + 51, cpu_tile::kSpan + 1};
  for (const int64_t window : {int64_t{33}, cpu_tile::kSpan + 70})
    check_attention(BF16, lengths, {2, 1, 16}, 0, sets, window);
  check_attention(F32, lengths, {1, 1, 16}, 0, sets, 0, 0.2F);
}

TEST_CASE("in a window of one key, a token attends to itself") {
  const Operand v = tokens(70, 8, F16);
  const Operand ends = integers(at::tensor({70}).unsqueeze(1), Symbol::Rows);
  for (const Bench& bench : benches()) {
    CHECK(run_op<ops::Attention>(bench,
                                 {.q = tokens(70, 8, F16),
                                  .k = v,
                                  .v = v,
                                  .row_ends = ends,
                                  .out = v,
                                  .logsumexp = tokens(70, 1)},
                                 {8, 70, 1})
              .out.equal(v.values));
  }
}

TEST_CASE("attention with dropout") {
  seed_inputs();
  for (const DType dtype : {F32, BF16, F16}) {
    for (const int64_t window : {0, 37}) {
      CAPTURE(window);
      check_attention(dtype, {2, 1}, {2, 2, 8}, 0, benches(), window, 0.5F);
      check_attention(dtype, {65, 1, tile::kAtenRows + 9, 7}, {6, 2, 10}, 400, benches(), window,
                      0.1F);
    }
  }
  // So many heads that a tile holds few queries.
  check_attention(F32, {3, 140}, {96, 3, 2}, 0, benches(), 0, 0.3F);
}

/// The backward of Qwen2.5-32B's attention, as the decoder emits it.
Op large_attention(int64_t capacity, DType dtype) {
  const auto view = [&](int64_t cols, int64_t stride, DType type) {
    return View{0, type, 0, {capacity, Symbol::Tokens}, cols, stride};
  };
  const View q = view(5120, 7168, dtype);
  const View k = view(1024, 7168, dtype);
  const View out = view(5120, 5120, dtype);
  return make_op<ops::AttentionBackward>({.q = q,
                                          .k = k,
                                          .v = k,
                                          .row_ends = view(1, 1, I32),
                                          .out = out,
                                          .logsumexp = view(40, 40, F32),
                                          .dout = out,
                                          .dq = q,
                                          .dk = k,
                                          .dv = k},
                                         {128, capacity});
}

TEST_CASE("a thread's scratch for attention does not grow with the row") {
  const auto of_a_thread = [](int64_t row) {
    int64_t floats = 0;
    for (const auto& [threads, sign] : {std::pair{65, 1}, {1, -1}}) {
      const Workspace all = workspace_of(large_attention(row, BF16), {.threads = threads});
      for (const ScratchPart& part : all.scratch) floats += sign * part.floats;
    }
    return floats / 64;
  };
  CHECK(of_a_thread(1024) == of_a_thread(262144));
  CHECK(of_a_thread(1024) * 4 < 1536 * 1024);
}

TEST_CASE("a GPU's attention in pieces of heads and of rows, and without flash") {
  seed_inputs();
  std::vector<Bench> gpu = benches();
  std::erase_if(gpu, [](const Bench& bench) { return bench.target.device == Device::Cpu; });
  std::vector<int> many(19);
  std::iota(many.begin(), many.end(), 1);
  for (const DType dtype : {F32, BF16, F16}) {
    check_attention(dtype, many, {4, 2, 16}, 0, gpu);
    check_attention(dtype, {5, 9}, {2, 1, 200}, 0, gpu);
  }
  // So large a capacity leaves room for two of the three groups of heads.
  check_attention(BF16, {5, 9}, {6, 3, 64}, 80000, gpu);
  check_attention(F32, {5, 9}, {6, 3, 64}, 30000, gpu);

  for (Bench& bench : gpu) bench.set = aten_gpu_kernels(/*flash=*/false);
  for (const Heads& heads : {Heads{4, 2, 16}, {2, 2, 10}})
    check_attention(F16, many, heads, 0, gpu);
}

TEST_CASE("what a GPU's attention declares is close to what it takes") {
  seed_inputs();
  const auto operands = check_attention(BF16, std::vector(16, 128), {24, 4, 128}, 0, {});
  const Trial trial = checked_trial(emulated(Kernels::Aten),
                                    example_of<ops::AttentionBackward>(operands, {128, 128}));
  CHECK(trial.allocated <= trial.declared);
  CHECK(trial.allocated > trial.declared / 10 * 9);

  const Op op = large_attention(16000, BF16);
  CHECK(AttentionPieces(attention_shape(op), /*flash=*/true).kv_heads == 2);
  CHECK(workspace_of(op, {Device::Cuda, Kernels::Cuda}).library_bytes / 1024 / 1024 == 320);
}

TEST_CASE("a tile against many keys") {
  ops::AttentionShape shape = attention_shape(large_attention(2048, BF16));
  shape.dout = {};
  shape.key_ends = shape.row_ends;
  const auto with_keys = [&](int64_t keys, DType dtype) {
    shape.q.dtype = dtype;
    shape.k.rows.capacity = shape.v.rows.capacity = shape.attrs.longest_row = keys;
    return shape;
  };
  const int64_t most = INT32_MAX / shape.k.stride;
  CHECK(AttentionPieces(with_keys(most, BF16), /*flash=*/true).kv_heads ==
        shape.k.cols / shape.attrs.head_dim);
  CHECK_FALSE(with_keys(most + 1, BF16).beyond_libraries(Device::Cuda));
  CHECK_FALSE(with_keys(most, DType::F32).beyond_libraries(Device::Cuda));
  CHECK(with_keys(most + 1, DType::F32).beyond_libraries(Device::Cuda));
}

}  // namespace
}  // namespace trimtab::test
