// CPU stand-ins for the ATen ops that only a GPU has, so that the code around them runs here. Each
// refuses what the real one refuses or would misread, allocates what it allocates, and leaves NaN
// where it would write nothing. src/kernels/aten/gpu_attention.cpp names the sources. They take
// their arguments from the dispatcher's stack, because the signatures grow with torch's versions.

#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu_backward.h>
#include <ATen/ops/full.h>
#include <c10/core/CPUAllocator.h>
#include <torch/library.h>

#include <cmath>

#include "core/dtype.h"

namespace trimtab::emulation {
namespace {

using at::Tensor;
using Stack = std::vector<c10::IValue>;

/// What a stand-in needs for its arithmetic is not counted as the op's.
class Uncounted {
 public:
  Uncounted() { c10::SetCPUAllocator(c10::GetDefaultCPUAllocator()); }
  ~Uncounted() { c10::SetCPUAllocator(counting_); }
  Uncounted(const Uncounted&) = delete;
  Uncounted& operator=(const Uncounted&) = delete;

 private:
  c10::Allocator* counting_ = c10::GetCPUAllocator();
};

Tensor unwritten(at::IntArrayRef sizes, at::ScalarType dtype = at::kFloat) {
  return at::full(sizes, NAN, dtype);
}

/// Both libraries read 16 bytes at a time.
void require_aligned(const Tensor& heads) {
  TORCH_CHECK(heads.dim() == 3 && heads.stride(2) == 1 && heads.size(2) % 8 == 0);
  TORCH_CHECK(reinterpret_cast<std::uintptr_t>(heads.data_ptr()) % 16 == 0);
  TORCH_CHECK(heads.stride(0) % 8 == 0 && heads.stride(1) % 8 == 0);
}

/// Causal attention on [tokens, heads, dim], within the rows that `starts` names. A row's last
/// query goes with its last key.
struct Attention {
  Tensor q;
  Tensor k;
  Tensor v;
  Tensor starts;
  Tensor key_starts;
  int64_t longest;
  int64_t most_keys;
  double scale;
  int64_t window;  ///< The keys that a query sees, its own included; 0 for all.

  [[nodiscard]] int64_t rows() const { return starts.size(0) - 1; }
  [[nodiscard]] int64_t start(int64_t row) const { return starts.const_data_ptr<int>()[row]; }
  [[nodiscard]] int64_t length(int64_t row) const { return start(row + 1) - start(row); }
  [[nodiscard]] int64_t keys(int64_t row) const {
    return key_starts.const_data_ptr<int>()[row + 1] - key_starts.const_data_ptr<int>()[row];
  }
  [[nodiscard]] Tensor of_keys(const Tensor& all, int64_t row) const {
    return all.narrow(0, key_starts.const_data_ptr<int>()[row], keys(row))
        .transpose(0, 1)
        .unsqueeze(0);
  }
  [[nodiscard]] Tensor read_keys(const Tensor& all, int64_t row) const {
    return of_keys(all, row).to(at::kFloat).repeat_interleave(q.size(1) / all.size(1), 1);
  }
  /// As [1, heads, tokens, dim].
  [[nodiscard]] Tensor of(const Tensor& tokens, int64_t row) const {
    return tokens.narrow(0, start(row), length(row)).transpose(0, 1).unsqueeze(0);
  }
  [[nodiscard]] Tensor read(const Tensor& tokens, int64_t row) const {
    return of(tokens, row).to(at::kFloat);
  }

  [[nodiscard]] Tensor mask(int64_t row) const {
    const int64_t earlier = keys(row) - length(row);
    const Tensor seen = at::full({length(row), keys(row)}, 1, at::kFloat).tril_(earlier);
    return (window > 0 ? seen.triu_(earlier - window + 1) : seen).log_();
  }

  void validate(bool flash) const {
    for (const Tensor& heads : {q, k, v}) require_aligned(heads);
    TORCH_CHECK(k.dtype() == q.dtype() && v.dtype() == q.dtype() && k.sizes() == v.sizes());
    for (const Tensor& one : {starts, key_starts}) {
      TORCH_CHECK(one.scalar_type() == at::kInt && one.sizes().equals({rows() + 1}) &&
                  one.is_contiguous());
    }
    TORCH_CHECK(rows() > 0 && rows() <= 65535);
    for (int64_t row = 0; row < rows(); ++row)
      TORCH_CHECK(length(row) <= longest && keys(row) <= most_keys);
    if (flash) {
      TORCH_CHECK(q.element_size() == 2 && q.size(2) <= 256 && q.size(1) % k.size(1) == 0);
      TORCH_CHECK(longest > 1, "the path for decoding");
    } else {
      TORCH_CHECK(q.size(1) == k.size(1) && longest <= q.size(0) && most_keys <= k.size(0));
    }
  }

  /// `logsumexp(row)` is that row's [heads, tokens].
  void forward(const Tensor& out, const std::function<Tensor(int64_t)>& logsumexp) const {
    const Uncounted uncounted;
    for (int64_t row = 0; row < rows(); ++row) {
      const auto [attended, statistics] = at::_scaled_dot_product_flash_attention_for_cpu(
          read(q, row), read_keys(k, row), read_keys(v, row), 0, false, mask(row), scale);
      of(out, row).copy_(attended);
      logsumexp(row).copy_(statistics[0]);
    }
  }

  /// Returns the gradients of q, and of k and v for each query head.
  [[nodiscard]] std::array<Tensor, 3> backward(
      const Tensor& dout, const Tensor& out,
      const std::function<Tensor(int64_t)>& logsumexp) const {
    for (const Tensor& heads : {dout, out}) {
      require_aligned(heads);
      TORCH_CHECK(heads.is_contiguous() && heads.sizes() == q.sizes() &&
                  heads.dtype() == q.dtype());
    }
    const auto room = [&](const Tensor& like) {
      return unwritten({like.size(0), q.size(1), q.size(2)}, q.scalar_type());
    };
    std::array gradients{room(q), room(k), room(v)};
    const Uncounted uncounted;
    for (int64_t row = 0; row < rows(); ++row) {
      const auto [dq, dk, dv] = at::_scaled_dot_product_flash_attention_for_cpu_backward(
          read(dout, row), read(q, row), read_keys(k, row), read_keys(v, row), read(out, row),
          logsumexp(row).unsqueeze(0), 0, false, mask(row), scale);
      of(gradients[0], row).copy_(dq);
      of_keys(gradients[1], row).copy_(dk);
      of_keys(gradients[2], row).copy_(dv);
    }
    return gradients;
  }
};

/// An op's arguments, by the names in its schema.
struct Arguments {
  const c10::FunctionSchema& schema;
  Stack values;

  Arguments(const c10::OperatorHandle& op, Stack* stack)
      : schema(op.schema()), values(std::exchange(*stack, {})) {}

  const c10::IValue& operator[](const char* name) const {
    return values.at(static_cast<std::size_t>(schema.argumentIndexWithName(name).value_or(-1)));
  }
  [[nodiscard]] Tensor tensor(const char* name) const { return (*this)[name].toTensor(); }
  [[nodiscard]] Tensor batch_of_one(const char* name) const {
    TORCH_CHECK(tensor(name).dim() == 4 && tensor(name).size(0) == 1);
    return tensor(name)[0];
  }
};

Attention flash_of(const Arguments& in) {
  TORCH_CHECK(in["is_causal"].toBool() || in["window_size_right"].toOptional<int64_t>() == 0);
  TORCH_CHECK(in["dropout_p"].toDouble() == 0);
  Attention attention{in.tensor("query"),
                      in.tensor("key"),
                      in.tensor("value"),
                      in.tensor("cum_seq_q"),
                      in.tensor("cum_seq_k"),
                      in["max_q"].toInt(),
                      in["max_k"].toInt(),
                      in["scale"].toDouble(),
                      in["window_size_left"].toOptional<int64_t>().value_or(-1) + 1};
  attention.validate(/*flash=*/true);
  return attention;
}

void flash_forward(const c10::OperatorHandle& op, Stack* stack) {
  const Attention a = flash_of({op, stack});
  const Tensor out = unwritten(a.q.sizes(), a.q.scalar_type());
  const Tensor logsumexp = unwritten({a.q.size(1), a.q.size(0)});
  a.forward(out, [&](int64_t row) { return logsumexp.narrow(1, a.start(row), a.length(row)); });
  *stack = {out, logsumexp, unwritten({4}), unwritten({2}), unwritten({0})};
}

void flash_backward(const c10::OperatorHandle& op, Stack* stack) {
  const Arguments in(op, stack);
  const Attention a = flash_of(in);
  const int64_t heads = a.q.size(1);
  const int64_t dim = a.q.size(2);
  const Tensor logsumexp = in.tensor("logsumexp");
  TORCH_CHECK(logsumexp.is_contiguous() && logsumexp.sizes().equals({heads, a.q.size(0)}));
  const int64_t padded = a.q.size(0) + 128 * a.rows();
  const Tensor softmax_d = unwritten({heads, padded});
  const Tensor accumulator = unwritten({padded, heads, round_up(dim, dim <= 128 ? 32 : 64)});
  auto [dq, dk, dv] = a.backward(in.tensor("grad_out"), in.tensor("out"), [&](int64_t row) {
    return logsumexp.narrow(1, a.start(row), a.length(row));
  });
  const auto grouped = [&](const Tensor& gradient) {
    if (a.k.size(1) == heads) return gradient;
    const Tensor sum = unwritten(a.k.sizes(), a.k.scalar_type());
    const Uncounted uncounted;
    return sum.copy_(gradient.unflatten(1, {a.k.size(1), -1}).sum(2));
  };
  *stack = {dq, grouped(dk), grouped(dv)};
}

Attention efficient_of(const Arguments& in) {
  const bool square = in.tensor("cu_seqlens_q").equal(in.tensor("cu_seqlens_k"));
  const int64_t mask = in["custom_mask_type"].toInt();
  TORCH_CHECK((mask == 2 || (mask == 1 && square)) && in["dropout_p"].toDouble() == 0);
  Attention attention{in.batch_of_one("query"),
                      in.batch_of_one("key"),
                      in.batch_of_one("value"),
                      in.tensor("cu_seqlens_q"),
                      in.tensor("cu_seqlens_k"),
                      in["max_seqlen_q"].toInt(),
                      in["max_seqlen_k"].toInt(),
                      in["scale"].toDouble(),
                      in["window_size"].toOptional<int64_t>().value_or(0)};
  attention.validate(/*flash=*/false);
  return attention;
}

void efficient_forward(const c10::OperatorHandle& op, Stack* stack) {
  const Arguments in(op, stack);
  const Attention a = efficient_of(in);
  TORCH_CHECK(in["compute_log_sumexp"].toBool());
  const Tensor out = unwritten(a.q.sizes(), a.q.scalar_type());
  const Tensor accumulator = unwritten({out.element_size() == 2 ? out.numel() : 0});
  const Tensor logsumexp = unwritten({a.rows(), a.q.size(1), round_up(a.longest, 32)});
  a.forward(out, [&](int64_t row) { return logsumexp[row].narrow(1, 0, a.length(row)); });
  *stack = {out.unsqueeze(0), logsumexp, unwritten({2}), unwritten({2}), a.longest, 0};
}

void efficient_backward(const c10::OperatorHandle& op, Stack* stack) {
  const Arguments in(op, stack);
  const Attention a = efficient_of(in);
  const Tensor logsumexp = in.tensor("logsumexp");
  TORCH_CHECK(logsumexp.is_contiguous() &&
              logsumexp.sizes().equals({a.rows(), a.q.size(1), round_up(a.longest, 32)}));
  const Tensor delta_terms = unwritten({a.q.element_size() == 2 ? 3 : 1, a.q.numel()});
  const Tensor tiles =
      unwritten({a.rows(), a.q.size(1), round_up(a.longest, 128), round_up(a.q.size(2), 64)});
  const auto [dq, dk, dv] =
      a.backward(in.batch_of_one("grad_out_"), in.batch_of_one("out"), [&](int64_t row) {
        const Tensor padding = logsumexp[row].slice(1, a.length(row), round_up(a.length(row), 32));
        TORCH_CHECK(padding.eq(INFINITY).all().item<bool>());
        return logsumexp[row].narrow(1, 0, a.length(row));
      });
  *stack = {dq.unsqueeze(0), dk.unsqueeze(0), dv.unsqueeze(0), Tensor()};
}

void addmm_into_fp32(const c10::OperatorHandle& op, Stack* stack) {
  const Arguments in(op, stack);
  const Tensor a = in.tensor("mat1");
  const Tensor b = in.tensor("mat2");
  const Tensor out = in.tensor("out");
  TORCH_CHECK(a.element_size() == 2 && a.dtype() == b.dtype() && out.is_same(in.tensor("self")));
  TORCH_CHECK(out.scalar_type() == at::kFloat && in["out_dtype"].toScalarType() == at::kFloat);
  // ATen would copy a matrix that cuBLAS cannot read.
  for (const Tensor& matrix : {a, b, out})
    TORCH_CHECK(matrix.stride(0) == 1 || matrix.stride(1) == 1);
  const Uncounted uncounted;
  *stack = {out.addmm_(a.to(at::kFloat), b.to(at::kFloat), in["beta"].toScalar(),
                       in["alpha"].toScalar())};
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, CPU, library) {
  using torch::CppFunction;
  library.impl("_flash_attention_forward", CppFunction::makeFromBoxedFunction<flash_forward>());
  library.impl("_flash_attention_backward", CppFunction::makeFromBoxedFunction<flash_backward>());
  library.impl("_efficient_attention_forward",
               CppFunction::makeFromBoxedFunction<efficient_forward>());
  library.impl("_efficient_attention_backward",
               CppFunction::makeFromBoxedFunction<efficient_backward>());
  library.impl("addmm.dtype_out", CppFunction::makeFromBoxedFunction<addmm_into_fp32>());
}

}  // namespace trimtab::emulation
