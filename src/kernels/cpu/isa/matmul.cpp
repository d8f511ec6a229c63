#include <cmath>

#include "kernels/cpu/isa/vector.h"
#include "kernels/head.h"

namespace trimtab::cpu::TRIMTAB_ISA {
namespace {

struct Primitives {
  static constexpr Device kPlannedFor = Device::Cpu;
  static constexpr auto gemm = multiply;

  static void cross_entropy(const head::Chunk& chunk) {
    const auto& [logits, dlogits, labels, losses, first_word, scale, stream] = chunk;
    for_rows(logits, [&](auto /*type*/, int64_t i) {
      float* z = logits.row<float>(i);
      const int64_t label = *labels.row<std::int32_t>(i);
      const float target = z[label];
      *losses.row<float>(i) = softmax(z, logits.cols, scale) - target;
      z[label] -= scale;
    });
  }

  static void statistics(const head::Chunk& chunk) {
    const auto& [logits, dlogits, labels, out, first_word, scale, stream] = chunk;
    for_rows(logits, [&](auto /*type*/, int64_t i) {
      float* z = logits.row<float>(i);
      const int64_t label = *labels.row<std::int32_t>(i) - first_word;
      out.row<float>(i)[1] = label >= 0 && label < logits.cols ? z[label] : 0;
      out.row<float>(i)[0] = softmax(z, logits.cols, 1);
    });
  }

  static void loss_gradient(const head::Chunk& chunk) {
    const auto& [logits, dlogits, labels, logsumexp, first_word, scale, stream] = chunk;
    for_rows(logits, [&](auto /*type*/, int64_t i) {
      float* z = logits.row<float>(i);
      const Vec total(*logsumexp.row<float>(i));
      for_vectors(logits.cols, [=](int64_t j, auto lanes) {
        store(z + j, exp_flushed(load(z + j, lanes) - total) * Vec(scale), lanes);
      });
      const int64_t label = *labels.row<std::int32_t>(i) - first_word;
      if (label >= 0 && label < logits.cols) z[label] -= scale;
    });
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

float softmax(float* x, int64_t count, float scale) {
  // `maximum` passes a NaN on, so that it reaches the loss.
  Vec tops(x[0]);
  for_vectors(count, [&](int64_t j, auto lanes) {
    tops = at::vec::maximum(tops, Vec::set(tops, load(x + j, lanes), lanes));
  });
  const float top = at::vec::vec_reduce_all<float>(
      [](const Vec& a, const Vec& b) { return at::vec::maximum(a, b); }, tops);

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
  const Vec factor(scale / static_cast<float>(total));
  for_vectors(count,
              [=](int64_t j, auto lanes) { store(x + j, load(x + j, lanes) * factor, lanes); });
  return top + std::log(static_cast<float>(total));
}

void add_matmul_kernels(KernelSet& set) {
  set.add<ops::Matmul>(multiply);
  set.add<ops::HeadLoss>(head::loss<Primitives>);
  set.add<ops::HeadStatistics>(head::statistics<Primitives>);
  set.add<ops::HeadCombine>(head_combine);
  set.add<ops::HeadBackward>(head::backward<Primitives>);
}

}  // namespace trimtab::cpu::TRIMTAB_ISA
