#include <doctest/doctest.h>

#include <algorithm>
#include <numeric>

#include "ops/kinds/attention.h"
#include "ops/kinds/dropout.h"
#include "ops/kinds/head.h"
#include "ops/kinds/matmul.h"
#include "program/printer.h"
#include "support.h"

namespace trimtab::test {
namespace {

template <class Kind>
int64_t count(const Job& job, std::size_t segment) {
  return std::ranges::count_if(job.program.segments[segment].ops, is<Kind>);
}

TEST_CASE("nothing runs backward below the lowest trainable weight") {
  const auto backward_attentions = [](const std::string& module) {
    const Job job = compile_job(small_job({module}), {256, 0});
    return count<ops::AttentionBackward>(job, job.segments.micro_batch);
  };
  CHECK(backward_attentions("model.layers.0.self_attn.q_proj") == 4);
  CHECK(backward_attentions("model.layers.2.self_attn.v_proj") == 2);
  CHECK(backward_attentions("model.layers.2.self_attn.o_proj") == 1);
  CHECK(backward_attentions("lm_head") == 0);
}

TEST_CASE("a recomputed layer repeats all matmuls but its last") {
  const Job plain = compile_job(small_job(), {256, 0});
  const Job recomputed = compile_job(small_job(), {256, 3});
  CHECK(count<ops::Matmul>(plain, plain.segments.micro_batch) == 4 * 4 * 3);
  CHECK(count<ops::Matmul>(recomputed, recomputed.segments.micro_batch) == 4 * 4 * 3 + 3 * 3);
  CHECK(recomputed.plan.device_bytes() < plain.plan.device_bytes());
}

TEST_CASE("evaluation computes no gradient and drops nothing") {
  const Job job = compile_job(small_job({"lm_head"}), {256, 0});
  CHECK(count<ops::Dropout>(job, job.segments.micro_batch) > 0);
  CHECK(count<ops::Dropout>(job, job.segments.eval_micro_batch) == 0);
  const std::vector<Op>& ops = job.program.segments[job.segments.eval_micro_batch].ops;
  const std::string head = to_text(job.program, *std::ranges::find_if(ops, is<ops::HeadLoss>));
  for (const char* gradient : {" dx=", " dweight=", " du=", " db="})
    CHECK(head.find(gradient) == std::string::npos);
}

TEST_CASE("frozen weights keep the dtype of their file where it is narrower") {
  JobSettings settings = small_job({"lm_head"});
  const auto weights = [&] {
    return compile_job(settings, {256, 0}).plan.phases[0].purpose_bytes[index_of(Purpose::Weights)];
  };
  const int64_t wide = weights();
  settings.source_dtype = DType::F16;
  const int64_t matrix_elements = 2 * 1000 * 96 + 4 * (160 + 96 + 3 * 200) * 96;
  CHECK(wide - weights() == 2 * matrix_elements);
}

TEST_CASE("a real plan has few gaps, and no phase is above training") {
  for (const int64_t recomputed : {0, 2, 4}) {
    const MemoryPlan plan = compile_job(small_job(), {512, recomputed}).plan;
    const PhaseMemory& train = plan.phases[index_of(Phase::Train)];
    const int64_t live = std::reduce(train.purpose_bytes.begin(), train.purpose_bytes.end());
    CHECK(train.device_bytes() >= live);
    CHECK(train.device_bytes() <= live * 105 / 100);
    CHECK(train.device_bytes() == plan.device_bytes());
  }
}

}  // namespace
}  // namespace trimtab::test
