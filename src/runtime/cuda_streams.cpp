#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>

#include <deque>
#include <exception>
#include <mutex>
#include <utility>

#include "kernels/driver.h"
#include "kernels/kernel_set.h"
#include "runtime/streams.h"

namespace trimtab {
namespace {

/// Ops that allocate run only on the first, so ATen's cache never passes a block between streams.
std::array<c10::Stream, kStreams> make_streams() {
  const c10::impl::VirtualGuardImpl gpus(c10::kCUDA);
  const c10::Device gpu = gpus.getDevice();
  // With priority, a collective's few blocks do not wait for all of a matmul's.
  return {gpus.getStream(gpu), gpus.getStreamFromGlobalPool(gpu, /*isHighPriority=*/true),
          gpus.getStreamFromGlobalPool(gpu)};
}

class CudaStreams final : public Streams {
 public:
  explicit CudaStreams(Runner runner) : runner_(std::move(runner)) {}

  /// After a failure, host functions may still be pending.
  ~CudaStreams() override {
    for (const c10::Stream& stream : streams_) {
      try {
        stream.synchronize();
      } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): then none will run
      }
    }
  }

  void launch(const Op& op, bool on_host) override {
    const c10::Stream& stream = streams_[index_of(op.stream)];
    if (on_host) {
      launch_host_function_(stream.native_handle(), run_on_host, &pending_.emplace_back(this, &op));
    } else {
      const c10::StreamGuard current(stream);
      runner_(op, stream.native_handle());
    }
  }

  void record(Stream stream, int event) override {
    while (events_.size() <= index_of(event)) events_.emplace_back(c10::kCUDA);
    events_[index_of(event)].record(streams_[index_of(stream)]);
  }

  void wait(Stream stream, int event) override {
    events_.at(index_of(event)).block(streams_[index_of(stream)]);
  }

  void synchronize() override {
    streams_[index_of(Stream::Compute)].synchronize();
    for (; marked_ > 0; marked_ -= 2)
      waiting_seconds_ += marks_[marked_ - 2].elapsedTime(marks_[marked_ - 1]) / 1000;
    const std::scoped_lock lock(mutex_);
    while (!pending_.empty() && pending_.front().op == nullptr) pending_.pop_front();
    if (failure_) std::rethrow_exception(failure_);
  }

  /// It is the GPU that waits, so it is timed there.
  void mark_waiting() override {
    if (marked_ == marks_.size()) marks_.emplace_back(c10::kCUDA, c10::EventFlag::BACKEND_DEFAULT);
    marks_[marked_++].record(streams_[index_of(Stream::Compute)]);
  }

 private:
  struct Pending {
    Pending(CudaStreams* owner, const Op* given) : streams(owner), op(given) {}
    CudaStreams* streams;
    const Op* op;  ///< None once it has run.
  };

  /// On a thread of the driver's, which may not call CUDA. The driver may run the functions of two
  /// streams one at a time. An error is kept for the next `synchronize`.
  static void run_on_host(void* data) {
    Pending& pending = *static_cast<Pending*>(data);
    CudaStreams& self = *pending.streams;
    std::exception_ptr failure;
    try {
      run_kernels_serially();
      self.runner_(*pending.op, nullptr);
    } catch (...) {
      failure = std::current_exception();
    }
    const std::scoped_lock lock(self.mutex_);
    if (!self.failure_) self.failure_ = failure;
    pending.op = nullptr;
  }

  Runner runner_;
  std::array<c10::Stream, kStreams> streams_ = make_streams();
  driver::Function<void*, void (*)(void*), void*> launch_host_function_{"cuLaunchHostFunc"};
  std::deque<c10::Event> events_;
  std::deque<c10::Event> marks_;
  std::size_t marked_ = 0;
  std::deque<Pending> pending_;
  std::mutex mutex_;
  std::exception_ptr failure_;
};

}  // namespace

std::unique_ptr<Streams> cuda_streams(Streams::Runner runner) {
  return std::make_unique<CudaStreams>(std::move(runner));
}

}  // namespace trimtab
