#include "kernels/aten/tensors.h"
#include "kernels/head.h"

namespace trimtab::aten {
namespace {

/// Each row's logarithm of the sum of exponentials. It overwrites z, where ATen's would copy it.
at::Tensor consume_logsumexp(const at::Tensor& z) {
  const at::Tensor top = z.amax(1, /*keepdim=*/true);
  return z.sub_(top).exp_().sum(1, /*keepdim=*/true).log_().add_(top);
}

struct Primitives {
  static void convert(const Matrix& in, const Matrix& out) { tensor(out).copy_(tensor(in)); }

  static void start(const Matrix& tile, const Matrix& addend, const Matrix& bias) {
    const at::Tensor sum = addend ? tensor(tile).copy_(tensor(addend)) : tensor(tile).zero_();
    if (bias) sum.add_(tensor(bias));
  }

  static void multiply(const Matrix& a, const Matrix& b, const Matrix& out,
                       const MatmulAttrs& attrs, float beta) {
    tensor(out).addmm_(attrs.transpose_a ? tensor(a).t() : tensor(a),
                       attrs.transpose_b ? tensor(b).t() : tensor(b), beta, attrs.alpha);
  }

  static void cross_entropy(const Matrix& logits, const Matrix& labels, const Matrix& losses,
                            float scale) {
    const at::Tensor z = tensor(logits);
    const at::Tensor index = tensor(labels).to(at::kLong);
    const at::Tensor target = z.sub_(z.amax(1, /*keepdim=*/true)).gather(1, index);
    const at::Tensor total = z.exp_().sum(1, /*keepdim=*/true);
    tensor(losses).copy_(total.log().sub_(target));
    z.div_(total).scatter_(1, index, z.gather(1, index).sub_(1)).mul_(scale);
  }

  static void statistics(const Matrix& logits, const Matrix& labels, int64_t first_word,
                         const Matrix& out) {
    const at::Tensor z = tensor(logits);
    const auto [index, outside] = within(labels, first_word, logits.cols);
    tensor(out).narrow(1, 1, 1).copy_(z.gather(1, index.to(at::kLong))).masked_fill_(outside, 0);
    tensor(out).narrow(1, 0, 1).copy_(consume_logsumexp(z));
  }

  static void loss_gradient(const Matrix& logits, const Matrix& labels, int64_t first_word,
                            const Matrix& logsumexp, float scale) {
    const at::Tensor z = tensor(logits).sub_(tensor(logsumexp)).exp_();
    const auto [narrow_index, outside] = within(labels, first_word, logits.cols);
    const at::Tensor index = narrow_index.to(at::kLong);
    z.scatter_(1, index, z.gather(1, index).sub_(outside.logical_not().to(at::kFloat))).mul_(scale);
  }
};

void matmul(const Call& call) { tiled_gemm<Primitives>(call, Gemm::of(call)); }

void head_combine(const Call& call) {
  const auto [statistics, logsumexp, losses] = call.operands<3>();
  for_row_blocks(statistics.rows, [&](const auto& block) {
    const at::Tensor pairs = widened(block(statistics), call.scratch[0]).unflatten(1, {-1, 2});
    const at::Tensor total = tensor(block(logsumexp)).copy_(consume_logsumexp(pairs.select(2, 0)));
    tensor(block(losses)).copy_(total).sub_(pairs.select(2, 1).sum(1, /*keepdim=*/true));
  });
}

}  // namespace

void add_matmul_kernels(KernelSet& set) {
  set[OpKind::Matmul] = matmul;
  set[OpKind::HeadLoss] = head::loss<Primitives>;
  set[OpKind::HeadStatistics] = head::statistics<Primitives>;
  set[OpKind::HeadCombine] = head_combine;
  set[OpKind::HeadBackward] = head::backward<Primitives>;
}

}  // namespace trimtab::aten
