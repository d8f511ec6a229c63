#include <cmath>

#include "kernels/cpu/isa/multiply.h"
#include "kernels/head.h"

namespace trimtab::cpu::TRIMTAB_ISA {
namespace {

struct Exponentials {
  float total;
  float logsumexp;
};

/// Replaces `x` by the exponentials of its distances from the largest.
Exponentials exponentiate(float* x, int64_t count) {
  Vec tops(x[0]);
  for_vectors(count, [&](int64_t j, auto lanes) {
    tops = at::vec::maximum(tops, Vec::set(tops, load(x + j, lanes), lanes));
  });
  const float top = largest_lane(tops);

  // A large vocabulary is summed in runs: one fp32 sum would swallow its many small terms.
  constexpr int64_t kRun = 1024;
  double total = 0;
  for (int64_t first = 0; first < count; first += kRun) {
    Vec run(0);
    for_vectors(std::min(kRun, count - first), [&](int64_t j, auto lanes) {
      const Vec e = Vec::set(Vec(0), exp_flushed(load(x + first + j, lanes) - Vec(top)), lanes);
      store(x + first + j, e, lanes);
      run = run + e;
    });
    total += sum_lanes(run);
  }
  return {static_cast<float>(total), top + std::log(static_cast<float>(total))};
}

/// Writes a token's row of dlogits, which lies over its logits, from what `scaled` makes of those.
template <class T>
void write_gradient(const head::Chunk& chunk, int64_t i, int64_t label, const auto& scaled) {
  const float* z = chunk.logits.row<float>(i);
  T* out = chunk.dlogits.row<T>(i);
  const bool has_label = label >= 0 && label < chunk.logits.cols;
  const Vec of_label = scaled(Vec(has_label ? z[label] : 0)) - Vec(chunk.scale);
  for_vectors(chunk.logits.cols,
              [=](int64_t j, auto lanes) { store(out + j, scaled(load(z + j, lanes)), lanes); });
  if (has_label) store(out + label, of_label, 1);
}

void cross_entropy(const head::Chunk& chunk) {
  for_rows(chunk.dlogits ? chunk.dlogits : chunk.logits, [&]<class T>(T, int64_t i) {
    float* z = chunk.logits.row<float>(i);
    const int64_t label = *chunk.labels.row<std::int32_t>(i);
    const float target = z[label];
    const auto [total, logsumexp] = exponentiate(z, chunk.logits.cols);
    *chunk.per_token.row<float>(i) = logsumexp - target;
    const Vec factor(chunk.scale / total);
    if (chunk.dlogits) write_gradient<T>(chunk, i, label, [=](const Vec& e) { return e * factor; });
  });
}

void statistics(const head::Chunk& chunk) {
  for_rows(chunk.logits, [&](auto /*type*/, int64_t i) {
    float* z = chunk.logits.row<float>(i);
    float* out = chunk.per_token.row<float>(i);
    const int64_t label = *chunk.labels.row<std::int32_t>(i) - chunk.first_word;
    out[1] = label >= 0 && label < chunk.logits.cols ? z[label] : 0;
    out[0] = exponentiate(z, chunk.logits.cols).logsumexp;
  });
}

void loss_gradient(const head::Chunk& chunk) {
  for_rows(chunk.dlogits, [&]<class T>(T, int64_t i) {
    const Vec total(*chunk.per_token.row<float>(i));
    const Vec scale(chunk.scale);
    write_gradient<T>(chunk, i, *chunk.labels.row<std::int32_t>(i) - chunk.first_word,
                      [=](const Vec& z) { return exp_flushed(z - total) * scale; });
  });
}

template <Bf16Method kMethod>
struct Primitives {
  static constexpr Device kPlannedFor = Device::Cpu;
  static constexpr auto cross_entropy = TRIMTAB_ISA::cross_entropy;
  static constexpr auto statistics = TRIMTAB_ISA::statistics;
  static constexpr auto loss_gradient = TRIMTAB_ISA::loss_gradient;

  static void gemm(const Gemm& gemm) { multiply(gemm, kMethod); }

  static Matrix gradient_over(const Matrix& logits, DType dtype) {
    const bool narrow = kMethod != Bf16Method::Widen && dtype == DType::BF16;
    return narrow ? narrowed_in_place(logits) : logits;
  }
};

void head_combine(const CallOf<ops::HeadCombine>& call) {
  for_rows(call.statistics, [&](auto /*type*/, int64_t i) {
    const float* pairs = call.statistics.row<float>(i);
    float top = pairs[0];
    for (int64_t j = 0; j < call.statistics.cols; j += 2) top = std::max(top, pairs[j]);
    double total = 0;
    float target = 0;
    for (int64_t j = 0; j < call.statistics.cols; j += 2) {
      total += std::exp(pairs[j] - top);
      target += pairs[j + 1];
    }
    *call.logsumexp.row<float>(i) = top + static_cast<float>(std::log(total));
    *call.losses.row<float>(i) = *call.logsumexp.row<float>(i) - target;
  });
}

}  // namespace

void add_matmul_kernels(KernelSet& set) {
  with_method(set.bf16, [&]<Bf16Method kMethod> {
    using Set = Primitives<kMethod>;
    set.add<ops::Matmul>(Set::gemm);
    set.add<ops::HeadLoss>(head::loss<Set>);
    set.add<ops::HeadStatistics>(head::statistics<Set>);
    set.add<ops::HeadBackward>(head::backward<Set>);
  });
  set.add<ops::HeadCombine>(head_combine);
}

}  // namespace trimtab::cpu::TRIMTAB_ISA
