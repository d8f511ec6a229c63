#include <cmath>

#include "kernels/cpu/isa/multiply.h"
#include "kernels/head.h"

namespace trimtab::cpu::TRIMTAB_ISA {
namespace {

struct Exponentials {
  float total;
  float logsumexp;
  float top;
};

/// Of the distances of `x` from its largest. With `replacing`, they take its place.
Exponentials exponentiate(float* x, int64_t count, bool replacing) {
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
      if (replacing) store(x + first + j, e, lanes);
      run = run + e;
    });
    total += sum_lanes(run);
  }
  return {static_cast<float>(total), top + std::log(static_cast<float>(total)), top};
}

float scale_of(const head::Chunk& chunk, int64_t i) {
  return chunk.scale * (chunk.weights ? *chunk.weights.row<float>(i) : 1);
}

/// Writes a token's row of dlogits, which lies over its logits, from what `scaled` makes of those.
template <class T>
void write_gradient(const head::Chunk& chunk, int64_t i, const auto& scaled) {
  const float* z = chunk.logits.row<float>(i);
  T* out = chunk.dlogits.row<T>(i);
  const int64_t label = *chunk.labels.row<std::int32_t>(i) - chunk.first_word;
  const bool has_label = label >= 0 && label < chunk.logits.cols;
  const auto gradient = [&, softcap = chunk.softcap](const Vec& logits, float less) {
    const Vec of_capped = scaled(logits) - Vec(less);
    return softcap > 0 ? of_capped * slope_of_cap(logits, softcap) : of_capped;
  };
  const Vec of_label = gradient(Vec(has_label ? z[label] : 0), scale_of(chunk, i));
  for_vectors(chunk.logits.cols, [=](int64_t j, auto lanes) {
    store(out + j, gradient(load(z + j, lanes), 0), lanes);
  });
  if (has_label) store(out + label, of_label, 1);
}

template <class T>
void write_gradient(const head::Chunk& chunk, int64_t i, float logsumexp) {
  write_gradient<T>(chunk, i,
                    [total = Vec(logsumexp), scale = Vec(scale_of(chunk, i))](const Vec& z) {
                      return exp_flushed(z - total) * scale;
                    });
}

float* capped_logits(const head::Chunk& chunk, int64_t i) {
  cap(chunk.logits.row<float>(i), chunk.logits.cols, chunk.softcap);
  return chunk.logits.row<float>(i);
}

void cross_entropy(const head::Chunk& chunk) {
  for_rows(chunk.dlogits ? chunk.dlogits : chunk.logits, [&]<class T>(T, int64_t i) {
    float* z = capped_logits(chunk, i);
    const float target = z[*chunk.labels.row<std::int32_t>(i)];
    // A cap's slope follows from the logits, which then have to stay.
    const auto [total, logsumexp, top] = exponentiate(z, chunk.logits.cols, chunk.softcap == 0);
    *chunk.per_token.row<float>(i) = logsumexp - target;
    if (chunk.hits) *chunk.hits.row<float>(i) = target >= top ? 1 : 0;
    if (!chunk.dlogits) return;
    const Vec factor(chunk.scale / total);
    chunk.softcap > 0 ? write_gradient<T>(chunk, i, logsumexp)
                      : write_gradient<T>(chunk, i, [=](const Vec& e) { return e * factor; });
  });
}

void statistics(const head::Chunk& chunk) {
  for_rows(chunk.logits, [&](auto /*type*/, int64_t i) {
    float* z = capped_logits(chunk, i);
    float* out = chunk.per_token.row<float>(i);
    const int64_t label = *chunk.labels.row<std::int32_t>(i) - chunk.first_word;
    out[1] = label >= 0 && label < chunk.logits.cols ? z[label] : 0;
    const Exponentials found = exponentiate(z, chunk.logits.cols, /*replacing=*/false);
    out[0] = found.logsumexp;
    out[2] = found.top;
  });
}

void loss_gradient(const head::Chunk& chunk) {
  for_rows(chunk.dlogits, [&]<class T>(T, int64_t i) {
    capped_logits(chunk, i);
    write_gradient<T>(chunk, i, *chunk.per_token.row<float>(i));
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
    constexpr int64_t kWidth = ops::HeadStatistics::kWidth;
    const float* all = call.statistics.row<float>(i);
    float top = all[0];
    for (int64_t j = 0; j < call.statistics.cols; j += kWidth) top = std::max(top, all[j]);
    double total = 0;
    float target = 0;
    float highest = all[2];
    for (int64_t j = 0; j < call.statistics.cols; j += kWidth) {
      total += std::exp(all[j] - top);
      target += all[j + 1];
      highest = std::max(highest, all[j + 2]);
    }
    *call.logsumexp.row<float>(i) = top + static_cast<float>(std::log(total));
    *call.losses.row<float>(i) = *call.logsumexp.row<float>(i) - target;
    if (call.hits) *call.hits.row<float>(i) = target >= highest ? 1 : 0;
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
