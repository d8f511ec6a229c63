#include <doctest/doctest.h>

#include <algorithm>
#include <numeric>

#include "core/text.h"
#include "ops/kinds/attention.h"
#include "ops/kinds/control.h"
#include "ops/kinds/head.h"
#include "ops/kinds/lora.h"
#include "ops/kinds/packed_matmul.h"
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
  CHECK(count<ops::LoraDown>(job, job.segments.micro_batch) > 0);
  CHECK(count<ops::LoraDown>(job, job.segments.eval_micro_batch) == 0);
  const std::vector<Op>& ops = job.program.segments[job.segments.eval_micro_batch].ops;
  const std::string head = to_text(job.program, *std::ranges::find_if(ops, is<ops::HeadLoss>));
  for (const char* gradient : {" dx=", " dweight=", " du=", " db="})
    CHECK(head.find(gradient) == std::string::npos);
}

TEST_CASE("after the last attention, matmuls take only the supervised tokens") {
  const Job job = compile_job(small_job(), {256, 0});
  const auto on_supervised = [&](std::size_t segment) {
    return std::ranges::count_if(job.program.segments[segment].ops, [](const Op& op) {
      return op.is<ops::Matmul>() && op.as<ops::Matmul>().a.rows.symbol == Symbol::Supervised;
    });
  };
  CHECK(on_supervised(job.segments.eval_micro_batch) == 3);
  CHECK(on_supervised(job.segments.micro_batch) == 3 * 3);
}

TEST_CASE("the cpu set unpacks no weight whole, and a GPU each once for a use") {
  JobSettings settings = small_job({"model.layers.0.self_attn.q_proj"});
  settings.model.quantisation = Quantisation::Nf4;
  constexpr int64_t kUses = 2 * 4 * 7 - 3;  // nothing needs the gradient of the first layer's input
  const Job on_cpu = compile_job(settings, {256, 0});
  CHECK(count<ops::Dequantize>(on_cpu, on_cpu.segments.micro_batch) == 0);
  CHECK(count<ops::PackedMatmul>(on_cpu, on_cpu.segments.micro_batch) == kUses);

  settings.target = {Device::Cuda, Kernels::Cuda};
  const Job job = compile_job(settings, {256, 0});
  CHECK(count<ops::Dequantize>(job, job.segments.micro_batch) == kUses);
  // Only a layer's first matmul has none before it: q, k and v forward, and down backward.
  CHECK(std::ranges::count_if(job.program.segments[job.segments.micro_batch].ops, [](const Op& op) {
          return op.is<ops::Dequantize>() && op.stream == Stream::Compute;
        }) == 4 * (3 + 1));
}

TEST_CASE("a GPU's host launches a 1B model's kernels faster than they run") {
  JobSettings settings;
  settings.model.config = R"({"model_type": "llama", "vocab_size": 128256, "hidden_size": 2048,
    "intermediate_size": 8192, "num_hidden_layers": 16, "num_attention_heads": 32,
    "num_key_value_heads": 8})";
  for (int layer = 0; layer < 16; ++layer) {
    for (const char* module : {"self_attn.q", "self_attn.k", "self_attn.v", "self_attn.o",
                               "mlp.gate", "mlp.up", "mlp.down"})
      settings.model.lora.push_back({cat("model.layers.", layer, ".", module, "_proj"), 16, 2});
  }
  settings.model.lora_dropout = 0.05F;
  settings.model.quantisation = Quantisation::Nf4;  // which has the most ops
  settings.target = {Device::Cuda, Kernels::Cuda};
  settings.compute_dtype = DType::BF16;
  settings.longest_row = 1024;
  const Job job = compile_job(settings, {8192, 0});
  double flops = 0;
  int64_t launches = 0;
  for (const Op& op : job.program.segments[job.segments.micro_batch].ops) {
    if (!op.is<ops::Release>()) launches += op.is<ops::LoraDownBackward>() ? 2 : 1;
    flops += work_of(op, {.tokens = 8192, .supervised = 4096, .rows = 8}, 1).flops;
  }
  MESSAGE(launches, " launches and waits, and ", flops, " FLOPs");
  // Each may take 20 microseconds, and an H100 reach its nominal rate.
  CHECK(static_cast<double>(launches) * 20e-6 < flops / 989e12);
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
