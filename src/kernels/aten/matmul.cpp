#include <ATen/ops/add.h>
#include <ATen/ops/addmm.h>

#include "kernels/aten/dropout.h"
#include "kernels/aten/tensors.h"
#include "kernels/head.h"
#include "kernels/lora.h"

namespace trimtab {
namespace aten {
namespace {

/// Each row's logarithm of the sum of exponentials. It overwrites z, where ATen's would copy it.
at::Tensor consume_logsumexp(const at::Tensor& z) {
  const at::Tensor top = z.amax(1, /*keepdim=*/true);
  return z.sub_(top).exp_().sum(1, /*keepdim=*/true).log_().add_(top);
}

/// Caps the logits, has `body` turn them into their gradient, and takes that back through the cap.
void with_gradient(const head::Chunk& chunk, void (*body)(const head::Chunk&)) {
  if (chunk.softcap > 0 && chunk.dlogits) {
    for_row_blocks(chunk.slopes, chunk.logits, [&](const auto& block) {
      const at::Tensor z = tensor(block(chunk.logits)).div_(chunk.softcap).tanh_();
      const at::Tensor slopes = widened(block(chunk.logits), chunk.slopes).square_().neg_().add_(1);
      z.mul_(chunk.softcap);
      body({.logits = block(chunk.logits),
            .labels = block(chunk.labels),
            .per_token = block(chunk.per_token),
            .first_word = chunk.first_word,
            .scale = chunk.scale,
            .hits = block(chunk.hits),
            .weights = block(chunk.weights)});
      z.mul_(slopes);
    });
  } else {
    cap(tensor(chunk.logits), chunk.softcap);
    body(chunk);
  }
  if (chunk.dlogits && chunk.dlogits.data != chunk.logits.data)
    tensor(chunk.dlogits).copy_(tensor(chunk.logits));
}

struct Primitives {
  static constexpr Device kPlannedFor = Device::Cpu;

  static void gemm(const Gemm& gemm) { tiled_gemm<Primitives>(gemm); }

  static void convert(const Matrix& in, const Matrix& out) { tensor(out).copy_(tensor(in)); }

  static void start(const Matrix& tile, const Matrix& addend, const Matrix& bias) {
    const at::Tensor sum = addend ? tensor(tile).copy_(tensor(addend)) : tensor(tile).zero_();
    if (bias) sum.add_(tensor(bias));
  }

  static void multiply(const Matrix& a, const Matrix& b, const Matrix& out,
                       const MatmulAttrs& attrs, float beta) {
    const at::Tensor left = attrs.transpose_a ? tensor(a).t() : tensor(a);
    const at::Tensor right = attrs.transpose_b ? tensor(b).t() : tensor(b);
    at::Tensor sum = tensor(out);
    // On a GPU, ATen uses a matrix in place if one stride is 1 and the other spans a row, whatever
    // its sizes. It takes cuBLASLt only for an activation, or a `self` of one row.
    if (out.dtype == a.dtype) {
      sum.addmm_(left, right, beta, attrs.alpha);
    } else {
      // GPU only, and bf16 needs sm_80. Torch 2.11 accepts an fp32 `self`, which older versions
      // refuse. Nothing is copied, since `self` is the output.
      at::addmm_out(sum, sum, left, right, at::kFloat, beta, attrs.alpha);
    }
  }

  static void cross_entropy(const head::Chunk& whole) {
    with_gradient(whole, [](const head::Chunk& chunk) {
      const at::Tensor z = tensor(chunk.logits);
      const at::Tensor index = tensor(chunk.labels).to(at::kLong);
      const at::Tensor target = z.sub_(z.amax(1, /*keepdim=*/true)).gather(1, index);
      const at::Tensor total = z.exp_().sum(1, /*keepdim=*/true);
      tensor(chunk.per_token).copy_(total.log().sub_(target));
      if (chunk.hits) tensor(chunk.hits).copy_(target.ge(0));
      z.div_(total).scatter_(1, index, z.gather(1, index).sub_(1)).mul_(chunk.scale);
    });
  }

  static void statistics(const head::Chunk& chunk) {
    const at::Tensor z = cap(tensor(chunk.logits), chunk.softcap);
    const at::Tensor out = tensor(chunk.per_token);
    const auto [index, outside] = within(chunk.labels, chunk.first_word, chunk.logits.cols);
    out.narrow(1, 1, 1).copy_(z.gather(1, index.to(at::kLong))).masked_fill_(outside, 0);
    out.narrow(1, 2, 1).copy_(z.amax(1, /*keepdim=*/true));
    out.narrow(1, 0, 1).copy_(consume_logsumexp(z));
  }

  static void loss_gradient(const head::Chunk& whole) {
    with_gradient(whole, [](const head::Chunk& chunk) {
      const at::Tensor z = tensor(chunk.logits).sub_(tensor(chunk.per_token)).exp_();
      const auto [narrow_index, outside] =
          within(chunk.labels, chunk.first_word, chunk.logits.cols);
      const at::Tensor index = narrow_index.to(at::kLong);
      z.scatter_(1, index, z.gather(1, index).sub_(outside.logical_not().to(at::kFloat)))
          .mul_(chunk.scale);
      if (chunk.weights) z.mul_(tensor(chunk.weights));
    });
  }
};

struct GpuPrimitives : Primitives {
  static constexpr Device kPlannedFor = Device::Cuda;
  static constexpr auto gemm = gpu_gemm;
};

template <class Set>
void add_kernels(KernelSet& set) {
  set.add<ops::Matmul>(Set::gemm);
  set.add<ops::LoraDown>(lora::down<apply_dropout, Set::gemm>);
  set.add<ops::LoraDownBackward>(lora::down_backward<apply_dropout, Set::gemm>);
  set.add<ops::HeadLoss>(head::loss<Set>);
  set.add<ops::HeadStatistics>(head::statistics<Set>);
  set.add<ops::HeadBackward>(head::backward<Set>);
}

/// Fills the output with what the product is added to. Returns whether there is any.
bool start_in_place(const Gemm& gemm) {
  at::Tensor out = tensor(gemm.out);
  if (gemm.bias) {
    const at::Tensor bias = tensor(gemm.scratch.bias.matrix(1, gemm.bias.cols, gemm.out.dtype))
                                .copy_(tensor(gemm.bias));
    gemm.addend ? at::add_out(out, tensor(gemm.addend), bias) : out.copy_(bias);
  } else if (gemm.addend && gemm.addend.data != gemm.out.data) {
    out.copy_(tensor(gemm.addend));
  }
  return gemm.bias || gemm.addend;
}

void head_combine(const CallOf<ops::HeadCombine>& call) {
  for_row_blocks(call.scratch.first, call.statistics, [&](const auto& block) {
    const at::Tensor all = widened(block(call.statistics), call.scratch.first)
                               .unflatten(1, {-1, ops::HeadStatistics::kWidth});
    const at::Tensor total =
        tensor(block(call.logsumexp)).copy_(consume_logsumexp(all.select(2, 0)));
    const at::Tensor target = all.select(2, 1).sum(1, /*keepdim=*/true);
    tensor(block(call.losses)).copy_(total).sub_(target);
    if (call.hits)
      tensor(block(call.hits)).copy_(target.ge_(all.select(2, 2).amax(1, /*keepdim=*/true)));
  });
}

}  // namespace

void add_matmul_kernels(KernelSet& set) {
  add_kernels<Primitives>(set);
  set.add<ops::HeadCombine>(head_combine);
}

void add_gpu_matmul_kernels(KernelSet& set) { add_kernels<GpuPrimitives>(set); }

}  // namespace aten

void gpu_gemm(const Gemm& gemm) {
  if (!gpu_multiplies(gemm.a.dtype, gemm.b.dtype, gemm.out.dtype)) {
    aten::Primitives::gemm(gemm);
    return;
  }
  if (gemm.out.rows == 0) return;
  const bool started = aten::start_in_place(gemm);
  if (depth_of(gemm) > 0) {
    aten::Primitives::multiply(gemm.a, gemm.b, gemm.out, gemm.attrs, started ? 1 : 0);
  } else if (!started) {
    aten::tensor(gemm.out).zero_();
  }
}

}  // namespace trimtab
