#include <algorithm>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <thread>

#include "kernels/kernel_set.h"
#include "runtime/streams.h"

namespace trimtab {
namespace {

/// A thread that runs the ops given to it in order.
class Worker {
 public:
  /// `most_ops` can be pending at once.
  Worker(const Streams::Runner& runner, std::size_t most_ops) : runner_(runner), ring_(most_ops) {
    if (most_ops > 0) thread_ = std::thread([this] { serve(); });
  }
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;

  /// Waits for the op that is running, and drops the rest.
  ~Worker() {
    change([&] { closing_ = true; });
    if (thread_.joinable()) thread_.join();
  }

  void give(const Op& op) {
    change([&] { ring_[given_++ % ring_.size()] = &op; });
  }

  [[nodiscard]] std::size_t given() const { return given_; }

  void wait_until_done(std::size_t count) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return failure_ || done_ >= count; });
    if (failure_) std::rethrow_exception(failure_);
  }

 private:
  template <class Change>
  void change(const Change& body) {
    {
      const std::scoped_lock lock(mutex_);
      body();
    }
    changed_.notify_all();
  }

  void serve() {
    run_kernels_serially();
    std::unique_lock lock(mutex_);
    while (!failure_) {
      changed_.wait(lock, [&] { return closing_ || done_ < given_; });
      if (closing_) return;
      const Op& op = *ring_[done_ % ring_.size()];
      lock.unlock();
      std::exception_ptr failure;
      try {
        runner_(op, nullptr);
      } catch (...) {
        failure = std::current_exception();
      }
      lock.lock();
      failure_ = failure;
      ++done_;
      changed_.notify_all();
    }
  }

  const Streams::Runner& runner_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<const Op*> ring_;
  std::size_t given_ = 0;
  std::size_t done_ = 0;
  std::exception_ptr failure_;
  bool closing_ = false;
  std::thread thread_;
};

std::size_t most_ops(const Program& program, Stream stream) {
  std::ptrdiff_t most = 0;
  for (const Segment& segment : program.segments)
    most = std::max(most, std::ranges::count(segment.ops, stream, &Op::stream));
  return static_cast<std::size_t>(most);
}

class ThreadStreams final : public Streams {
 public:
  ThreadStreams(const Program& program, Runner runner)
      : runner_(std::move(runner)),
        communication_(runner_, most_ops(program, Stream::Communication)),
        copies_(runner_, most_ops(program, Stream::Copy)),
        events_(1 + most_ops(program, Stream::Communication) + most_ops(program, Stream::Copy)) {}

  void launch(const Op& op, bool /*on_host*/) override {
    if (Worker* worker = worker_of(op.stream)) {
      worker->give(op);
    } else {
      runner_(op, nullptr);
    }
  }

  void record(Stream stream, int event) override {
    Worker* worker = worker_of(stream);
    events_.at(index_of(event)) = {worker, worker == nullptr ? 0 : worker->given()};
  }

  /// Waiting here holds back all streams, which is more than is asked for, and never less.
  void wait(Stream /*stream*/, int event) override {
    const auto [worker, count] = events_.at(index_of(event));
    if (worker != nullptr) worker->wait_until_done(count);
  }

  void synchronize() override {}

 private:
  Worker* worker_of(Stream stream) {
    if (stream == Stream::Compute) return nullptr;
    return stream == Stream::Copy ? &copies_ : &communication_;
  }

  Runner runner_;
  Worker communication_;
  Worker copies_;
  std::vector<std::pair<Worker*, std::size_t>> events_;
};

}  // namespace

std::unique_ptr<Streams> thread_streams(const Program& program, Streams::Runner runner) {
  return std::make_unique<ThreadStreams>(program, std::move(runner));
}

}  // namespace trimtab
