#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "kernels/call.h"

namespace trimtab {

/// The collectives, over a c10d process group that the caller has started. Each works on
/// contiguous matrices, and throws CommunicationError if it cannot. On a CPU it returns when it is
/// done, and on a GPU when it has started on ATen's current stream.
class Communicator {
 public:
  /// `native` takes the library's own gather and scatter, which NCCL gets in any case. Gloo's
  /// allocate a hidden copy of the whole, so by default they are made of sends and receives.
  Communicator(const std::string& group_name, Device device, double timeout_seconds,
               bool native = false);
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;
  ~Communicator();

  [[nodiscard]] int rank() const;
  [[nodiscard]] int ranks() const;

  /// `whole` becomes the ranks' parts in turn. In this and the next, the part may lie in its own
  /// place in the whole.
  void all_gather(const Matrix& part, const Matrix& whole) const;
  /// `part` becomes the rank's own part of the sum of the wholes.
  void reduce_scatter(const Matrix& whole, const Matrix& part, const Scratch& received) const;
  void all_reduce(const Matrix& sum) const;
  /// These three wait in any case.
  void sum_on_host(std::span<double> values) const;
  void barrier() const;
  [[nodiscard]] bool any(bool holds) const;

  /// Runs each collective on known values, with `part` elements a rank, and names those that were
  /// wrong on any rank. After it the library has made its connections and buffers.
  [[nodiscard]] std::vector<std::string> check(DType dtype, int64_t part) const;

 private:
  struct Group;  // c10d's headers are slow to compile
  std::unique_ptr<Group> group_;
};

}  // namespace trimtab
