#include "kernels/aten/tensors.h"
#include "kernels/gemm.h"

namespace trimtab::aten {
namespace {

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
};

void matmul(const Call& call) { tiled_gemm<Primitives>(call, Gemm::of(call)); }

}  // namespace

void add_matmul_kernels(KernelSet& set) {
  set[OpKind::Matmul] = matmul;
  set[OpKind::HeadLoss] = chunked_head_loss<Primitives>;
}

}  // namespace trimtab::aten
