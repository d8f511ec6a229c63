#pragma once

#include <condition_variable>
#include <exception>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

#include "ops/op.h"

namespace trimtab {

/// A stream beside compute, on a CPU: a thread that runs the ops given to it in order.
class SideStream {
 public:
  /// `most_ops` can be issued between two calls of `drain` without an allocation.
  SideStream(std::function<void(const Op&)> run, std::size_t most_ops);
  SideStream(const SideStream&) = delete;
  SideStream& operator=(const SideStream&) = delete;
  /// Waits for the op that is running, and drops the rest.
  ~SideStream();

  void issue(const Op& op);
  /// Waits until no op with the ticket is left. Throws what any op has thrown.
  void await(int ticket);
  /// Waits for all ops, and forgets them.
  void drain();

 private:
  void serve();

  std::function<void(const Op&)> run_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<const Op*> ops_;
  std::size_t done_ = 0;
  std::exception_ptr failure_;
  bool closing_ = false;
  std::thread thread_;
};

}  // namespace trimtab
