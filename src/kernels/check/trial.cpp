#include "kernels/check/trial.h"

#include <ATen/ops/full.h>
#include <ATen/ops/randn.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/util/ScopeExit.h>

#include <cmath>
#include <map>
#include <mutex>

#include "kernels/aten/tensors.h"

namespace trimtab {
namespace {

/// ATen's own CPU allocator, with a count. Either of the two can free what the other gave out.
class CountingAllocator final : public c10::Allocator {
 public:
  static CountingAllocator& instance() {
    static CountingAllocator counter;
    return counter;
  }

  /// Returns the most bytes that were held during the call.
  int64_t count(const KernelSet& set, const Call& call) {
    sizes_.clear();
    live_ = peak_ = 0;
    const auto restore = c10::make_scope_exit(
        [replaced = c10::GetCPUAllocator()] { c10::SetCPUAllocator(replaced); });
    c10::SetCPUAllocator(this);
    set.run(call);
    return peak_;
  }

  c10::DataPtr allocate(std::size_t bytes) override {
    void* data = c10::GetDefaultCPUAllocator()->raw_allocate(bytes);
    const std::scoped_lock lock(mutex_);
    live_ += sizes_[data] = static_cast<int64_t>(bytes);
    peak_ = std::max(peak_, live_);
    return {data, data, release, at::kCPU};
  }
  [[nodiscard]] c10::DeleterFnPtr raw_deleter() const override { return release; }
  void copy_data(void* to, const void* from, std::size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

 private:
  static void release(void* data) {
    const std::scoped_lock lock(instance().mutex_);
    instance().live_ -= std::exchange(instance().sizes_[data], 0);
    c10::GetDefaultCPUAllocator()->raw_deallocate(data);
  }

  std::mutex mutex_;
  std::map<void*, int64_t> sizes_;
  int64_t live_ = 0;
  int64_t peak_ = 0;
};

/// Returns the most bytes that ATen held for the kernel.
int64_t run_counted(const KernelSet& set, Call call, Device memory) {
  if (memory == Device::Cpu) return CountingAllocator::instance().count(set, call);
  reserve_library_memory(0);  // cuBLAS's workspace is not the op's
  call.stream = current_cuda_stream();
  c10::DeviceAllocator& allocator = *c10::getDeviceAllocator(at::kCUDA);
  const at::DeviceIndex gpu = aten::device_of(memory).index();
  const auto bytes = [&] {
    constexpr auto kAllPools = static_cast<std::size_t>(c10::CachingAllocator::StatType::AGGREGATE);
    return allocator.getDeviceStats(gpu).allocated_bytes[kAllPools];
  };
  allocator.resetPeakStats(gpu);
  const int64_t before = bytes().current;
  set.run(call);
  return bytes().peak - before;
}

/// An operand inside a larger piece of memory.
struct Placed {
  const Operand* operand = nullptr;
  at::Tensor storage;

  [[nodiscard]] int64_t rows() const { return operand->values.size(0); }
  [[nodiscard]] int64_t cols() const { return operand->values.size(1); }
  [[nodiscard]] int64_t stride() const { return cols() + operand->margin; }
  [[nodiscard]] at::Tensor inside(const at::Tensor& whole) const {
    return whole.as_strided({rows(), cols()}, {stride(), 1}, operand->offset);
  }
};

Placed place(const Operand& operand, bool written, Device memory) {
  Placed placed{&operand};
  const at::Tensor storage =
      at::full({operand.offset + (placed.rows() + 1) * placed.stride()},
               operand.dtype == DType::I32 ? -1 : NAN, operand.values.options());
  if (!written) placed.inside(storage).copy_(operand.values);
  placed.storage = storage.to(aten::device_of(memory));
  return placed;
}

/// Each view of a trial has a matrix of its own, under its buffer's number.
class TrialBinder final : public Binder {
 public:
  [[nodiscard]] Matrix bind(const View& view) const override { return matrices.at(view.buffer); }

  std::map<BufferId, Matrix> matrices;
};

bool all_nan(const at::Tensor& tensor) { return tensor.isnan().all().item<bool>(); }

}  // namespace

Trial run_trial(const Bench& bench, const Example& example) {
  const std::vector<Operand>& operands = example.operands;
  Op op{example.spec, std::vector<View>(operands.size()), example.attrs};
  TrialBinder binder;

  const auto addend = std::ranges::find_if(operands, &Operand::in_place);
  std::vector<Placed> placed(operands.size());
  for (std::size_t i = 0; i < operands.size(); ++i) {
    if (!operands[i].values.defined()) continue;
    const bool written = op.spec->operands[i].access == Access::Write;
    const bool shared = addend != operands.end() && (written || operands[i].in_place);
    const Operand& operand = shared ? *addend : operands[i];
    const auto earlier = std::ranges::find(placed, &operand, &Placed::operand);
    placed[i] =
        earlier != placed.end() ? *earlier : place(operand, written && !shared, bench.memory);
    const Placed& own = placed[i];
    const Extent rows{std::max<int64_t>({own.rows(), operand.capacity, 1}), operand.symbol};
    const auto buffer = static_cast<BufferId>(&operand - operands.data());
    op.operands[i] = {buffer, operand.dtype, operand.offset, rows, own.cols(), own.stride()};
    void* start = own.storage.slice(0, operand.offset).data_ptr();
    binder.matrices[buffer] = {start,      operand.dtype, own.rows(),
                               own.cols(), own.stride(),  bench.memory};
  }
  check_signature(op);

  constexpr int64_t kMargin = 16;
  const Workspace workspace = workspace_of(op, bench.target);
  std::vector<at::Tensor> scratch_margins;
  for (std::size_t i = 0; i < workspace.scratch.size(); ++i) {
    const int64_t floats = workspace.scratch[i].floats;
    // All bits set: a NaN in each dtype that scratch is used as.
    const at::Tensor storage =
        at::full({floats + kMargin}, -1, at::device(aten::device_of(bench.memory)).dtype(at::kInt));
    const auto buffer = static_cast<BufferId>(operands.size() + i);
    op.scratch.push_back(floats == 0 ? View{} : View{buffer, DType::F32, 0, {1}, floats, floats});
    binder.matrices[buffer] = {storage.data_ptr(), DType::F32, 1, floats, floats, bench.memory};
    scratch_margins.push_back(storage.narrow(0, floats, kMargin));
  }

  Trial trial{std::vector<at::Tensor>(operands.size())};
  trial.allocated =
      run_counted(bench.set, {op, binder, kTrialScalars, bench.target.threads}, bench.memory);
  trial.declared =
      workspace.library_bytes - (bench.target.device == Device::Cuda ? kGpuLibraryReserve : 0);
  for (std::size_t i = 0; i < placed.size(); ++i) {
    if (placed[i].operand == nullptr) continue;
    const at::Tensor storage =
        placed[i].storage.to(at::kCPU, /*non_blocking=*/false, /*copy=*/true);
    trial.results[i] = placed[i].inside(storage).clone();
    if (operands[i].dtype == DType::I32) continue;
    placed[i].inside(storage).fill_(NAN);
    trial.margins_intact = trial.margins_intact && all_nan(storage);
  }
  for (const at::Tensor& margin : scratch_margins)
    trial.margins_intact = trial.margins_intact && margin.cpu().eq(-1).all().item<bool>();
  return trial;
}

Operand random_packed(const PackedLayout& layout, const std::optional<at::Generator>& random) {
  const at::Tensor words = at::randn({1, layout.words()}, random);
  const int64_t bytes_end = layout.nested_block > 0 ? layout.nested_scales() : layout.scales();
  words.slice(1, PackedLayout::kCodes, bytes_end).view(at::kByte).random_(random);
  return {words.view(at::kInt), DType::I32};
}

}  // namespace trimtab
