#include "runtime/side_stream.h"

#include <algorithm>
#include <span>

#include "kernels/kernel_set.h"

namespace trimtab {

SideStream::SideStream(std::function<void(const Op&)> run, std::size_t most_ops)
    : run_(std::move(run)) {
  ops_.reserve(most_ops);
  if (most_ops > 0) thread_ = std::thread([this] { serve(); });
}

SideStream::~SideStream() {
  {
    const std::scoped_lock lock(mutex_);
    closing_ = true;
  }
  changed_.notify_all();
  if (thread_.joinable()) thread_.join();
}

void SideStream::issue(const Op& op) {
  {
    const std::scoped_lock lock(mutex_);
    ops_.push_back(&op);
  }
  changed_.notify_all();
}

void SideStream::await(int ticket) {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] {
    return failure_ || std::ranges::count(std::span(ops_).subspan(done_), ticket, &Op::ticket) == 0;
  });
  if (failure_) std::rethrow_exception(failure_);
}

void SideStream::drain() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return failure_ || done_ == ops_.size(); });
  if (failure_) std::rethrow_exception(failure_);
  ops_.clear();
  done_ = 0;
}

void SideStream::serve() {
  run_kernels_serially();
  std::unique_lock lock(mutex_);
  while (!failure_) {
    changed_.wait(lock, [&] { return closing_ || done_ < ops_.size(); });
    if (closing_) return;
    const Op& op = *ops_[done_];
    lock.unlock();
    std::exception_ptr failure;
    try {
      run_(op);
    } catch (...) {
      failure = std::current_exception();
    }
    lock.lock();
    failure_ = failure;
    ++done_;
    changed_.notify_all();
  }
}

}  // namespace trimtab
