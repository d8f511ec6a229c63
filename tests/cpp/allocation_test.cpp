// An outside peak cannot see small allocations beside a large arena. This program replaces malloc,
// and so sees every byte that the engine, ATen, BLAS and OpenMP take from the heap.

#include <doctest/doctest.h>
#include <malloc.h>

#include <atomic>
#include <cerrno>
#include <filesystem>

#include "core/text.h"
#include "support.h"
#include "train/session.h"

namespace {

std::atomic<std::int64_t> live_bytes;
std::atomic<std::int64_t> peak_bytes;

void* counted(void* block) {
  const std::int64_t now = live_bytes += static_cast<std::int64_t>(malloc_usable_size(block));
  std::int64_t peak = peak_bytes;
  while (now > peak && !peak_bytes.compare_exchange_weak(peak, now)) {
  }
  return block;
}

void* uncounted(void* block) {
  live_bytes -= static_cast<std::int64_t>(malloc_usable_size(block));
  return block;
}

}  // namespace

// NOLINTBEGIN(bugprone-reserved-identifier,readability-inconsistent-declaration-parameter-name)
extern "C" {
#ifdef __SANITIZE_ADDRESS__  // which has replaced malloc already
void __sanitizer_malloc_hook(void* block, std::size_t) { counted(block); }
void __sanitizer_free_hook(void* block) { uncounted(block); }
#else
void* __libc_malloc(std::size_t);
void* __libc_calloc(std::size_t, std::size_t);
void* __libc_realloc(void*, std::size_t);
void* __libc_memalign(std::size_t, std::size_t);
void __libc_free(void*);

void* malloc(std::size_t bytes) noexcept { return counted(__libc_malloc(bytes)); }
void* calloc(std::size_t count, std::size_t bytes) noexcept {
  return counted(__libc_calloc(count, bytes));
}
void* realloc(void* block, std::size_t bytes) noexcept {
  return counted(__libc_realloc(uncounted(block), bytes));
}
void* memalign(std::size_t alignment, std::size_t bytes) noexcept {
  return counted(__libc_memalign(alignment, bytes));
}
void* aligned_alloc(std::size_t alignment, std::size_t bytes) noexcept {
  return memalign(alignment, bytes);
}
int posix_memalign(void** block, std::size_t alignment, std::size_t bytes) noexcept {
  *block = memalign(alignment, bytes);
  return *block == nullptr ? ENOMEM : 0;
}
void free(void* block) noexcept { __libc_free(uncounted(block)); }
#endif
}
// NOLINTEND(bugprone-reserved-identifier,readability-inconsistent-declaration-parameter-name)

namespace trimtab::test {
namespace {

/// How far the heap rises during `action`.
template <class Action>
int64_t heap_rise(const Action& action) {
  const int64_t before = peak_bytes = live_bytes.load();
  action();
  return peak_bytes - before;
}

/// The list of a step's rows and OpenMP's record of a team.
constexpr int64_t kBookkeeping = 8192;

TEST_CASE("steady phases allocate nothing beside the plan but their list of rows") {
  constexpr int64_t kActivation = 200 * 96 * 4;
  // The header of a safetensors file.
  constexpr int64_t kHeader = 65536;
  const RowFile file = random_rows({200, 150, 31, 90, 177, 2});
  const RowList rows = {0, 1, 2, 3, 4, 5};
  const std::string path = std::filesystem::temp_directory_path() / cat("trimtab-test-", getpid());

  for (const Kernels kernels : {Kernels::Cpu, Kernels::Aten}) {
    for (const DType dtype : {DType::F32, DType::BF16}) {
      for (const auto& [lora, offload] : {std::pair{false, false}, {true, false}, {false, true}}) {
        INFO("kernels ", index_of(kernels), ", ", std::string(name_of(dtype)), ", LoRA ", lora,
             ", offload ", offload);
        JobSettings settings =
            lora ? small_job({"model.layers.0.self_attn.k_proj", "lm_head"}) : small_job();
        settings.target.kernels = kernels;
        settings.compute_dtype = dtype;
        if (offload) settings.distribution = {{}, 2, Offload::Disk, Offload::Host, true, 3};
        const Job job = compile_job(settings, {256, 2});
        const int64_t declared = job.plan.phases[index_of(Phase::Train)].library_bytes;
        const File disk = File::create(path);
        std::filesystem::remove(path);
        Session session(job, WeightSource(settings.model, {}, {}), {},
                        {.files = {.disk = cat("/proc/self/fd/", disk.descriptor())}});
        // BLAS keeps buffers for each thread, and which thread meets which shape first varies.
        for (int64_t step = 1; step <= 5; ++step) session.train_step(file, rows, step, 1e-3);

        const int64_t before = live_bytes;
        const int64_t training = heap_rise([&] {
          for (int64_t step = 6; step <= 10; ++step) session.train_step(file, rows, step, 1e-3);
        });
        const int64_t kept = live_bytes - before;
        const int64_t evaluating = heap_rise([&] { session.evaluate(file, rows); });
        std::filesystem::create_directory(path);
        const int64_t saving = heap_rise([&] { session.save_model(path, {"model", DType::BF16}); });
        std::filesystem::remove_all(path);
        std::filesystem::create_directory(path);
        const int64_t checkpointing = heap_rise([&] { session.save_checkpoint(path, "{}"); });
        std::filesystem::remove_all(path);
        MESSAGE("the heap rose by ", training, " bytes in training; ", declared, " are declared");
        CHECK(training <= declared + kBookkeeping);
        CHECK(evaluating <= declared + kBookkeeping);
        CHECK(saving <= kHeader);
        CHECK(checkpointing <= 4 * kHeader);  // three entries for each tensor, and the manifest
        CHECK(kept <= kBookkeeping);
        // ATen's attention allocates its output, which shows that this test sees it.
        CHECK((kernels == Kernels::Cpu ? training <= kBookkeeping : training > kActivation));
      }
    }
  }
}

TEST_CASE(
    "nor do NF4 weights, LayerNorm, GELU, normed heads, windows, dropout, soft caps and the delta "
    "rule") {
  const RowFile file = random_rows({200, 31, 90});
  const RowList rows = {0, 1, 2};
  for (const Kernels kernels : {Kernels::Cpu, Kernels::Aten}) {
    for (
        const auto& [family, module] :
        {std::pair{R"("gpt_neox")", "gpt_neox.layers.0.attention.query_key_value"},
         {R"("gpt_neox", "attention_dropout": 0.1, "hidden_dropout": 0.1)",
          "gpt_neox.layers.0.mlp.dense_4h_to_h"},
         {R"("qwen3", "head_dim": 16)", "model.layers.0.self_attn.k_proj"},
         {R"("qwen3_5_text", "head_dim": 16, "linear_num_key_heads": 1, "linear_num_value_heads": 2)",
          "model.layers.0.linear_attn.in_proj_qkv"},
         {R"("gemma2", "head_dim": 16)", "model.layers.0.self_attn.k_proj"},
         {R"("mistral", "sliding_window": 70)", "model.layers.0.self_attn.k_proj"}}) {
      INFO("kernels ", index_of(kernels), ", ", std::string(family));
      JobSettings settings = small_job({module});
      settings.model.config =
          cat(R"({"vocab_size": 1000, "hidden_size": 96, "intermediate_size": 200,
        "num_hidden_layers": 1, "num_attention_heads": 6, "num_key_value_heads": 2, "model_type": )",
              family, "}");
      settings.model.quantisation = Quantisation::NestedNf4;
      settings.target.kernels = kernels;
      const Job job = compile_job(settings, {256, 2});
      Session session(job, WeightSource(settings.model, {}, {}), {}, {});
      for (int64_t step = 1; step <= 3; ++step) session.train_step(file, rows, step, 1e-3);
      const int64_t declared = job.plan.phases[index_of(Phase::Train)].library_bytes;
      CHECK(heap_rise([&] { session.train_step(file, rows, 4, 1e-3); }) <= declared + kBookkeeping);
      CHECK((declared == 0) == (kernels == Kernels::Cpu));
    }
  }
}

}  // namespace
}  // namespace trimtab::test
