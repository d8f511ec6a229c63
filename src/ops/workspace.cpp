#include "ops/workspace.h"

#include <algorithm>

#include "ops/cpu_tiles.h"
#include "ops/gpu_attention.h"
#include "ops/table.h"

namespace trimtab {
namespace {

using std::min;

constexpr int64_t kMiB = 1024 * 1024;

/// A part of which each thread has a share, on cache lines of its own.
int64_t shares(int64_t threads, int64_t floats) { return threads * round_up(floats, 16); }

/// The fp32 tiles that one or more matmuls need for their narrow or packed operands.
class GemmTiles {
 public:
  explicit GemmTiles(const Target& target) : target_(target) {}

  void add(int64_t m, int64_t n, int64_t k, DType a, DType b, DType out, bool transpose_a = false) {
    if (target_.device == Device::Cpu && target_.kernels == Kernels::Cpu) {
      add_packed(m, n, k, transpose_a || a != DType::F32, out);
      return;
    }
    if (target_.device != Device::Cpu && gpu_multiplies(a, b, out)) return;
    m = min(m, tile::kGemmM);
    n = min(n, tile::kGemmN);
    k = min(k, tile::kGemmK);
    if (a != DType::F32) a_ = std::max(a_, m * k);
    if (b != DType::F32) b_ = std::max(b_, k * n);
    if (out != DType::F32) out_ = std::max(out_, m * n);
  }

  [[nodiscard]] std::vector<ScratchPart> parts() const {
    return {{"a_tile", a_}, {"b_tile", b_}, {"out_tile", out_}};
  }

 private:
  void add_packed(int64_t m, int64_t n, int64_t k, bool copies_a, DType out) {
    using namespace cpu_tile;
    const int64_t threads = target_.threads;
    n = min(round_up(n, kWidestPanel), kWidth);
    k = min(k, kDepth);
    if (copies_a) a_ = std::max(a_, shares(threads, kRows * k));
    b_ = std::max(b_, shares(threads, min(k * n, kBlock)));
    if (out != DType::F32) out_ = std::max(out_, shares(threads, min(m, kHeight) * n));
  }

  Target target_;
  int64_t a_ = 0;
  int64_t b_ = 0;
  int64_t out_ = 0;
};

std::vector<ScratchPart> matmul_scratch(const Op& op, const Target& target) {
  const auto [a, b, bias, addend, out] = operands_of<5>(op);
  const bool transpose_a = std::get<MatmulAttrs>(op.attrs).transpose_a;
  const int64_t k = transpose_a ? a.rows.capacity : a.cols;
  GemmTiles tiles(target);
  tiles.add(out.rows.capacity, out.cols, k, a.dtype, b.dtype, out.dtype, transpose_a);
  std::vector<ScratchPart> parts = tiles.parts();
  if (target.device == Device::Cuda && bias) parts.push_back({"bias", bias.cols});
  return parts;
}

std::vector<ScratchPart> head_scratch(const Op& op, const Target& target) {
  const auto [x, weight, u, b, labels, losses, dx, dweight, du, db] = operands_of<10>(op);
  const int64_t vocabulary = weight.rows.capacity;
  int64_t rows = min(x.rows.capacity, tile::logit_rows(vocabulary, target.device));
  // Without an fp32 gradient of the head to read and write for each chunk, smaller ones keep a GPU
  // busy. These logits would be the peak of a LoRA job.
  if (!dweight && vocabulary > 65536) rows = min<int64_t>(rows, 512);
  // The cpu set loses little on smaller chunks yet, so there they shrink with the capacity.
  if (!dweight && target.device == Device::Cpu && target.kernels == Kernels::Cpu)
    rows = min(rows, std::max<int64_t>(128, x.rows.capacity / 4));
  // A GPU rounds the logits' gradient to x's dtype, for its tensor cores.
  const DType dlogits = target.device == Device::Cuda ? x.dtype : DType::F32;
  const int64_t logits = rows * tile::logit_stride(vocabulary);
  // A rank whose cut is a word shorter may get more rows into the same space.
  if (op.cut != 0) rows = min(x.rows.capacity, logits / tile::logit_stride(vocabulary - 1));
  GemmTiles tiles(target);
  const auto add = [&](const View& in, const View& matrix, const View& din, const View& dmatrix) {
    if (in) tiles.add(rows, vocabulary, in.cols, in.dtype, matrix.dtype, DType::F32);
    if (din) tiles.add(rows, in.cols, vocabulary, dlogits, matrix.dtype, din.dtype);
    if (dmatrix)
      tiles.add(vocabulary, in.cols, rows, dlogits, in.dtype, DType::F32, /*transpose_a=*/true);
  };
  add(x, weight, dx, dweight);
  add(u, b, du, db);
  std::vector<ScratchPart> parts = tiles.parts();
  parts.push_back({"logits", logits});
  if (dlogits != DType::F32 && (dx || dweight || du || db)) parts.push_back({"logits", logits / 2});
  return parts;
}

/// The most keys that so many neighbouring queries see between them.
int64_t keys_seen(const AttentionAttrs& attrs, int64_t queries) {
  return attrs.window > 0 ? min(attrs.longest_row, attrs.window + queries - 1) : attrs.longest_row;
}

std::vector<ScratchPart> cpu_attention_scratch(const Op& op, int64_t threads) {
  const auto& attrs = std::get<AttentionAttrs>(op.attrs);
  const View& q = op.operands[0];
  using cpu_tile::kWidestPanel;
  const int64_t dim = round_up(attrs.head_dim, kWidestPanel);
  const int64_t queries = min(cpu_tile::queries(attrs.longest_row), attrs.longest_row);
  // In a window, a block's keys start where a panel does.
  const int64_t seen = keys_seen(attrs, queries + kWidestPanel);
  const int64_t row = shares(threads, dim * round_up(attrs.longest_row, kWidestPanel));
  const int64_t block = shares(threads, dim * queries);
  const int64_t widened = q.dtype == DType::F32 ? 0 : block;
  const int64_t scores = shares(threads, queries * cpu_tile::score_stride(seen));
  std::vector<ScratchPart> parts = {
      {"keys", row}, {"values", row}, {"queries", widened}, {"block", block}, {"scores", scores}};
  if (op.kind == OpKind::AttentionBackward) {
    const int64_t per_head = q.rows.capacity * q.cols;
    parts.insert(parts.end(), {{"key_rows", row},
                               {"dout", widened},
                               {"dscores", scores},
                               {"dkeys", per_head},
                               {"dvalues", per_head}});
  }
  return parts;
}

/// ATen's attention runs on fp32 copies of one row, and allocates its own results.
Workspace aten_attention(const Op& op, int64_t threads) {
  const auto& attrs = std::get<AttentionAttrs>(op.attrs);
  const int64_t q = attrs.longest_row * op.operands[0].cols;
  const int64_t k = attrs.longest_row * op.operands[1].cols;
  // Each thread of the library keeps blocks of at most 256 queries by 512 keys.
  const int64_t block = min<int64_t>(attrs.longest_row, 256) *
                        (min<int64_t>(attrs.longest_row, 512) + attrs.head_dim);
  const int64_t statistics = q / attrs.head_dim;
  const int64_t queries = min(attrs.longest_row, tile::kAtenRows);
  const ScratchPart mask{"mask", attrs.window > 0 ? queries * keys_seen(attrs, queries) : 0};
  if (op.kind == OpKind::Attention) {
    return {{mask, {"q", q}, {"k", k}, {"v", k}}, 4 * (q + statistics + threads * block)};
  }
  const int64_t sums = attrs.window > 0 ? k : 0;
  return {{mask, {"q", q}, {"k", k}, {"v", k}, {"out", q}, {"dout", q}, {"dk", sums}, {"dv", sums}},
          4 * (q + 2 * k + statistics + 2 * threads * block)};
}

/// What the caching allocator hands out for a tensor, at most.
int64_t gpu_block_bytes(int64_t bytes) { return round_up(bytes, bytes <= kMiB ? 512 : 2 * kMiB); }

/// No library's attention takes a given dropout mask, so the aten set works out the weights of all
/// heads for a tile of queries at a time.
Workspace dropout_attention(const Op& op, Device device) {
  const auto& attrs = std::get<AttentionAttrs>(op.attrs);
  const auto [q, k] = operands_of<2>(op);
  const int64_t tokens = q.rows.capacity;
  const int64_t heads = q.cols / attrs.head_dim;
  const int64_t reach = keys_seen(attrs, 1);
  const int64_t elements = device == Device::Cpu ? tile::kAtenElements : tile::kGpuElements;
  const int64_t queries = std::clamp<int64_t>(elements / (heads * (reach + tile::kAtenRows)), 1,
                                              min(tokens, tile::kAtenRows));
  const int64_t pairs = queries * min(tokens, reach + queries - 1);
  const int64_t block = queries * q.cols;
  const int64_t all = tokens * k.cols;
  Workspace workspace{{{"queries", block},
                       {"keys", all},
                       {"values", all},
                       {"mask", heads * pairs},
                       {"scores", heads * pairs},
                       {"positions", pairs}}};
  if (op.kind == OpKind::AttentionBackward) {
    workspace.scratch.insert(
        workspace.scratch.end(),
        {{"dout", block}, {"dscores", heads * pairs}, {"dkeys", all}, {"dvalues", all}});
  }
  // What a query does not see, integers that place each token in its row, and sums for each head.
  for (const int64_t bytes : {pairs, pairs, 4 * tokens, 4 * tokens, 4 * tokens, 4 * tokens + 4,
                              4 * heads * queries, 4 * heads * queries})
    workspace.library_bytes += device == Device::Cpu ? bytes : gpu_block_bytes(bytes);
  return workspace;
}

/// The mean of each token, which a LayerNorm's fused backward keeps for the weight's gradient.
ScratchPart token_means(const Op& op) {
  return {"means", op.operands[6] ? op.operands[0].rows.capacity : 0};
}

int64_t block_rows(int64_t cols, Device device) {
  if (device == Device::Cpu) return tile::kAtenRows;
  return std::clamp<int64_t>(tile::kGpuElements / cols, tile::kPartialSums, 8192);
}

Workspace gpu_attention(const Op& op) {
  const auto of = [&](bool flash) {
    const AttentionPieces pieces(op, flash);
    Workspace workspace{pieces.scratch()};
    for (const int64_t bytes : pieces.tensors()) workspace.library_bytes += gpu_block_bytes(bytes);
    return workspace;
  };
  const bool flash = flash_takes(op);
  Workspace workspace = of(flash);
  if (!flash || op.operands[0].dtype != DType::F16) return workspace;
  // A plan does not know its card, and those before sm_80 have fp16 but no flash attention.
  const Workspace older = of(false);
  for (std::size_t i = 0; i < older.scratch.size(); ++i)
    workspace.scratch[i].floats = std::max(workspace.scratch[i].floats, older.scratch[i].floats);
  workspace.library_bytes = std::max(workspace.library_bytes, older.library_bytes);
  return workspace;
}

Workspace aten_workspace(const Op& op, const Target& target) {
  const bool on_cpu = target.device == Device::Cpu;
  const View& first = op.operands[0];
  const auto blocks = [&](std::size_t count, const View& like) {
    const int64_t floats =
        min(like.rows.capacity, block_rows(like.cols, target.device)) * like.cols;
    return std::vector<ScratchPart>(count, {"block", floats});
  };
  const int64_t most_elements = on_cpu ? tile::kAtenElements : tile::kGpuElements;
  const ScratchPart flat{"block", min(first.rows.capacity * first.cols, most_elements)};
  // A number for each head of a block.
  const auto per_head = [&](const View& rstd) {
    const int64_t bytes =
        4 * min(first.rows.capacity, block_rows(first.cols, target.device)) * rstd.cols;
    return on_cpu ? bytes : gpu_block_bytes(bytes);
  };
  switch (op.kind) {
    case OpKind::Dequantize: {
      const auto& layout = std::get<Nf4Layout>(op.attrs);
      const int64_t piece = min(round_up(layout.elements, 2), most_elements);
      const int64_t scales = layout.nested_block > 0 ? ceil_div(piece, layout.block) : 0;
      return {{{"codes", piece}, {"block", piece}, {"scales", scales}}};
    }
    case OpKind::HeadNorm:
      return {blocks(1, first), per_head(op.operands[3])};
    case OpKind::HeadNormBackward:
      return {blocks(2, first), per_head(op.operands[3])};
    case OpKind::LayerNormBackward: {
      Workspace workspace{blocks(2, first)};
      workspace.scratch.push_back(token_means(op));
      return workspace;
    }
    case OpKind::GeluBackward:
      return {blocks(3, first)};
    case OpKind::GatherRows:
      return {blocks(2, op.operands[2])};
    case OpKind::ScatterAddRows:
      return {blocks(1, op.operands[2])};
    case OpKind::Dropout:
      return {blocks(2, first), 4 * first.cols};
    case OpKind::SplitKeys:
      return {blocks(1, op.operands[1]), 4 * op.operands[1].cols};
    case OpKind::ColumnSum:
    case OpKind::RmsNorm:
    case OpKind::LayerNorm:
    case OpKind::HeadCombine:
      return {blocks(1, first)};
    case OpKind::Residual:
    case OpKind::ResidualNorm:
    case OpKind::RmsNormBackward:
    case OpKind::Rope:
    case OpKind::Gelu:
      return {blocks(2, first)};
    case OpKind::Attention:
    case OpKind::AttentionBackward:
      if (op.operands.back()) return dropout_attention(op, target.device);
      return on_cpu ? aten_attention(op, target.threads) : gpu_attention(op);
    case OpKind::SwiGlu:
      return {blocks(2, op.operands[1])};
    case OpKind::SwiGluBackward:
      return {blocks(4, op.operands[1])};
    case OpKind::Sum:
      return {{flat}};
    case OpKind::AdamW:
      return {{flat, flat}};
    default:
      return {};
  }
}

}  // namespace

Workspace workspace_of(const Op& op, const Target& target) {
  if (op.kind == OpKind::Load || op.kind == OpKind::Store) {
    return {{{"staging", min(op.operands[0].span(), tile::kStaging)}}};
  }
  const bool scatters = op.kind == OpKind::ReduceScatter || op.kind == OpKind::ScatterTokens;
  if (scatters && target.device == Device::Cpu) {
    const View& own = op.operands[1];
    return {{{"received", min(own.rows.capacity * own.cols, tile::kStaging)}}};
  }
  if (spec_of(op.kind).runner != Runner::Kernel) return {};

  const bool on_gpu = target.device == Device::Cuda;
  const bool aten = on_gpu || target.kernels == Kernels::Aten;
  Workspace workspace;
  if (op.kind == OpKind::Matmul) {
    workspace.scratch = matmul_scratch(op, target);
  } else if (op.kind == OpKind::HeadLoss || op.kind == OpKind::HeadStatistics ||
             op.kind == OpKind::HeadBackward) {
    workspace.scratch = head_scratch(op, target);
  } else if (aten) {
    workspace = aten_workspace(op, target);
  } else if (op.kind == OpKind::Attention || op.kind == OpKind::AttentionBackward) {
    workspace.scratch = cpu_attention_scratch(op, target.threads);
  } else if (op.kind == OpKind::LayerNormBackward) {
    workspace.scratch = {token_means(op)};
  }
  // ATen makes tensors of its own for scalars, and for one number per row of a block.
  if (on_gpu) {
    workspace.library_bytes += kMiB + kGpuLibraryReserve;
  } else if (aten) {
    workspace.library_bytes += 32 * 1024 + 4 * tile::kAtenRows * target.threads;
  }
  return workspace;
}

}  // namespace trimtab
