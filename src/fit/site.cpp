#include "fit/site.h"

#include <dlfcn.h>
#include <unistd.h>

#include <cmath>

#include "core/checksum.h"
#include "core/text.h"
#include "fit/free_memory.h"
#include "fit/rates.h"
#include "runtime/gpu_memory.h"
#include "runtime/memory_meter.h"
#include "train/errors.h"

namespace trimtab {
namespace {

constexpr int64_t kMiB = 1024 * 1024;
/// What is assumed for a CUDA context with its libraries' buffers, without NCCL's.
constexpr int64_t kCudaRuntime = 1024 * kMiB;
/// What a GPU still gains after it is measured: the code of kernels that is loaded when first run.
constexpr int64_t kCudaAllowance = 96 * kMiB;

constexpr std::array<std::pair<const char*, double Hardware::*>, 6> kMeasuredRates{{
    {"flops", &Hardware::flops},
    {"matmul_bytes", &Hardware::matmul_bytes},
    {"memory_bytes", &Hardware::memory_bytes},
    {"copy_bytes", &Hardware::copy_bytes},
    {"host_bytes", &Hardware::host_bytes},
    {"launch_seconds", &Hardware::launch_seconds},
}};

bool on_gpu(const JobRequest& request) { return request.target.device == Device::Cuda; }

bool could_run_here(const JobRequest& request) {
  return request.nodes == 1 && (!on_gpu(request) || request.machine.gpus >= request.ranks_per_node);
}

/// A measurement that is kept for the next time: with another, the same settings might choose
/// otherwise. It holds for this build, device, kernel set and number of threads.
class Kept {
 public:
  Kept(const JobRequest& request, const char* kind) {
    if (!request.machine.cache) return;
    Dl_info library{};
    dladdr(&kMeasuredRates, &library);
    std::error_code unknown;
    const auto built = std::filesystem::last_write_time(library.dli_fname, unknown);
    const std::string key =
        cat(on_gpu(request) ? request.machine.gpu_name : processor_name(), "/",
            request.target.threads, "/", static_cast<int>(request.target.kernels), "/",
            torch_name(request.compute_dtype), "/", built.time_since_epoch().count());
    path_ = Path(*request.machine.cache) / kind /
            (hex(checksum(key.data(), std::ssize(key))) + ".json");
  }

  [[nodiscard]] Json read() const try { return read_json(path_); } catch (const Error&) {
    return {};
  }

  void write(const Json& values) const try {
    if (path_.empty()) return;
    const Path own = cat(path_.string(), ".", getpid());
    write_file(own, to_document(values));
    std::filesystem::rename(own, path_);
  } catch (const std::runtime_error&) {
    return;  // it is measured again
  }

 private:
  Path path_;
};

/// Null if there are none, and they may not be measured. Those of a busy machine are measured again
/// each time, until it is idle.
Json measured_rates(const JobRequest& request, const Hardware& assumed, bool may_measure) {
  const Kept kept(request, "rates");
  Json rates = kept.read();
  const auto is_sound = [&](const auto& rate) {
    return field(rates, rate.first).is_number() && field(rates, rate.first) > 0;
  };
  const bool known = std::ranges::all_of(kMeasuredRates, is_sound);
  if (known && (field(rates, "busy") != true || !may_measure)) return rates;
  if (!may_measure) return {};
  const auto [found, busy] = measure_rates(request.target, request.compute_dtype, assumed);
  // On a machine that stays busy, the same settings should not choose otherwise each time.
  if (known && busy && found.flops < 2 * field(rates, "flops").get<double>()) return rates;
  rates = {{"busy", busy}};
  for (const auto& [name, rate] : kMeasuredRates) rates[name] = found.*rate;
  kept.write(rates);
  return rates;
}

/// A training step is taken to reach these shares of the nominal figures.
Hardware nominal_rates(const GpuPreset& gpu, DType dtype) {
  constexpr double kOfArithmetic = 0.65;
  constexpr double kOfMemory = 0.8;
  constexpr double kOfALink = 0.7;
  const double memory = kOfMemory * gpu.memory_speed * 1e9;
  const double teraflops = dtype == DType::F32 ? gpu.single_teraflops : gpu.half_teraflops;
  return {.flops = kOfArithmetic * teraflops * 1e12,
          .matmul_bytes = memory,
          .memory_bytes = memory,
          .launch_seconds = 5e-6,
          .copy_bytes = kOfALink * gpu.host_link * 1e9,
          .peer_bytes = kOfALink * gpu.peer_link * 1e9,
          .hop_seconds = 5e-6,
          .network_bytes = 50e9};
}

/// Whether the memory beyond the job's budget can cache all that might be offloaded.
bool caches_disk(const JobRequest& request, const Pretrained& model) {
  const int64_t state = 4 * model.parameters() + 14 * model.parameters(/*only_trainable=*/true);
  return request.host_memory &&
         free_memory() - *request.host_memory > request.ranks_per_node * state;
}

void find_rates(Site& site, const JobRequest& request, const Pretrained& model, Launch launch) {
  const Machine& machine = request.machine;
  const GpuPreset preset = machine.preset.value_or(GpuPreset{});
  Hardware& rates = site.hardware;
  if (on_gpu(request)) rates = nominal_rates(preset, request.compute_dtype);
  const Json measured = launch.ranks().from_leader([&]() -> Json {
    if (!machine.measures_rates) return {};
    if (!on_gpu(request)) return measured_rates(request, rates, true);
    if (machine.preset || machine.gpus == 0) return {};
    try {
      // A plan on paper leaves a GPU alone, since another job may have filled it.
      Json found;
      as_engines_errors([&] { found = measured_rates(request, rates, static_cast<bool>(launch)); });
      return found;
    } catch (const Error&) {
      return {};
    }
  });
  if (measured.is_null() && !on_gpu(request)) {
    site.hardware_name = "the rates of a usual CPU";
  } else if (measured.is_null()) {
    site.hardware_name =
        cat("the ", preset.name, " preset", machine.preset ? "" : ", as no hardware is named");
  } else {
    site.hardware_name = cat("this ", on_gpu(request) ? machine.gpu_name : "CPU", ", as measured");
    for (const auto& [name, rate] : kMeasuredRates) rates.*rate = field(measured, name);
    if (on_gpu(request)) rates.peer_bytes = rates.copy_bytes;  // over PCIe
  }
  if ((launch || could_run_here(request)) && launch.ranks().all(caches_disk(request, model)))
    rates.disk_bytes = request.ranks_per_node * rates.copy_bytes / 2;
  rates.network_bytes = machine.network_speed.value_or(rates.network_bytes);
  rates.disk_bytes = machine.disk_speed.value_or(rates.disk_bytes);
}

/// Auto-fit fills a budget, so a GPU's leaves room for what the driver may still take.
int64_t less_margin(int64_t free) {
  return std::max<int64_t>(0, free - std::max(512 * kMiB, free / 50));
}

/// What the GPU had free before this process used it.
int64_t gpu_capacity(const Machine& machine, Launch launch) {
  const int64_t free = machine.gpu_free_bytes.value_or(INT64_MAX);
  return launch ? std::min(free, gpu::usage().total) : free;
}

Budget own_limits(const JobRequest& request, Launch launch) {
  using enum Limit::Of;
  const Machine& machine = request.machine;
  Budget budget;
  if (request.device_arena) budget.set({DeviceArena, "device_bytes", *request.device_arena});
  if (request.device_memory) budget.set({Device, limit_name::kDevice, *request.device_memory});
  if (request.host_memory) budget.set({Node, limit_name::kHost, *request.host_memory});
  if (!launch && is_for_another_machine(request)) {
    if (machine.preset && machine.preset_is_named && !request.device_memory) {
      const auto offered = static_cast<int64_t>(machine.preset->gibibytes * 1024) * kMiB;
      budget.set({Device, limit_name::kDevice, less_margin(offered)});
    }
    return budget;
  }
  if (on_gpu(request)) {
    const int64_t free = gpu_capacity(machine, launch);
    if (request.device_memory.value_or(INT64_MAX) > free)
      budget.set({Device, limit_name::kDevice, less_margin(free)});
  }
  if (!request.host_memory) {
    const int64_t held = (launch ? request.ranks_per_node : 1) * resident_memory().now;
    budget.set({Node, limit_name::kFreeMemory, free_memory() + held});
  }
  if (request.nvme_path) budget.set({Disk, limit_name::kFreeDisk, free_bytes(*request.nvme_path)});
  return budget;
}

Budget least_limits(const JobRequest& request, Launch launch) {
  Json own = Json::array();
  for (const Limit& limit : own_limits(request, launch).limits)
    own.push_back(Json::array({limit.of, limit.name, limit.bytes}));
  Budget budget;
  for (const Json& of_rank : launch.ranks().gather(own)) {
    for (const Json& entry : of_rank) {
      const Limit limit{entry[0].get<Limit::Of>(), entry[1].get<std::string>(), entry[2]};
      const Limit* known = budget.find(limit.name);
      if (known == nullptr || limit.bytes < known->bytes) budget.set(limit);
    }
  }
  return budget;
}

/// What the process still gains after it is measured: library code that is paged in when first
/// run, BLAS buffers for other shapes, and the progress bar. The cap keeps the whole within the 200
/// MiB that a plan may overstate.
int64_t allowance(int threads) { return std::min(60 + 2 * threads, 96) * kMiB; }

/// What a process gains from its threads, and on paper from its connections to other ranks.
int64_t not_yet_started(const JobRequest& request, Launch launch) {
  const Target& target = request.target;
  const bool blas = target.device == Device::Cpu && target.kernels == Kernels::Aten;
  return ((blas ? 16 : 1) * target.threads + (!launch && request.ranks() > 1 ? 16 : 0)) * kMiB;
}

/// From before the threads start, with room for the program. Two processes never hold quite the
/// same, so one that comes close to the last takes that one's figure.
int64_t assumed_process_bytes(const JobRequest& request, Launch launch) {
  constexpr int64_t kRoom = 32 * kMiB;
  const int64_t own = launch.ranks().most(resident_memory().now) +
                      not_yet_started(request, launch) + kRoom + allowance(request.target.threads);
  return launch.ranks().from_leader([&]() -> Json {
    const Kept kept(request, "runtime");
    Json figures = kept.read();
    Json& figure = figures[request.ranks() > 1 ? "rank" : "alone"];
    if (figure.is_number_integer() && std::abs(figure.get<int64_t>() - own) <= kRoom * 3 / 4)
      return figure;
    figure = own;
    kept.write(figures);
    return own;
  });
}

}  // namespace

const Team& Launch::ranks() const {
  static const Team alone;
  return team == nullptr ? alone : *team;
}

bool is_for_another_machine(const JobRequest& request) {
  return !could_run_here(request) || request.device_memory || request.host_memory ||
         request.machine.preset_is_named;
}

Hardware rates_for(const JobRequest& request, const Pretrained& model) {
  Site site;
  find_rates(site, request, model, {});
  return site.hardware;
}

Site survey(const JobRequest& request, const Pretrained& model, Launch launch,
            const Console& console) {
  Site site;
  find_rates(site, request, model, launch);
  Overhead overhead{.process_bytes = assumed_process_bytes(request, launch),
                    .ranks_per_node = request.ranks_per_node};
  if (on_gpu(request)) {
    overhead.gpu_bytes = kCudaRuntime;
    overhead.communicator_bytes = kCommunicatorBytes;
  }
  if (launch) warm_up(request.target);
  site.budget = {least_limits(request, launch).limits, overhead};
  const Limit* device = site.budget.find(limit_name::kDevice);
  if (request.device_memory && device->bytes < *request.device_memory) {
    console(Severity::Note,
            cat("device_memory is ", size_text(*request.device_memory), ", but a GPU has room for ",
                size_text(device->bytes), ", so the plan is for that"));
  }
  return site;
}

Overhead measure_overhead(const JobRequest& request, Launch launch, const Overhead& assumed) {
  Overhead found = assumed;
  found.process_bytes =
      launch.ranks().most(resident_memory().now) + allowance(request.target.threads);
  if (!launch) {
    found.process_bytes =
        std::max(assumed.process_bytes, found.process_bytes + not_yet_started(request, launch));
  } else if (on_gpu(request)) {
    found.gpu_bytes = launch.ranks().most(OwnMemory(request).now()) + kCudaAllowance;
    found.communicator_bytes = 0;
  }
  return found;
}

OwnMemory::OwnMemory(const JobRequest& request) : device_(request.target.device) {
  if (!on_gpu(request)) return;
  const int64_t total = gpu::usage().total;
  of_others_ = total - std::min(total, request.machine.gpu_free_bytes.value_or(total));
}

int64_t OwnMemory::now() const {
  return of(device_ == Device::Cpu ? resident_memory().now : gpu::usage().used);
}

}  // namespace trimtab
