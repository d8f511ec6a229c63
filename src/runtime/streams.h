#pragma once

#include <functional>
#include <memory>
#include <utility>

#include "core/stopwatch.h"
#include "program/program.h"

namespace trimtab {

inline constexpr std::size_t kStreams = 3;

/// A program's three streams, with CUDA's rules: each runs its ops in order, some time after they
/// are given, and nothing but events orders one stream against another.
class Streams {
 public:
  /// Does an op's work, or on a GPU starts it on the stream whose handle it is given.
  using Runner = std::function<void(const Op&, void* handle)>;

  Streams() = default;
  Streams(const Streams&) = delete;
  Streams& operator=(const Streams&) = delete;
  virtual ~Streams() = default;

  /// Gives an op to its stream. One that is `on_host` touches no memory of the device.
  virtual void launch(const Op& op, bool on_host) = 0;
  /// The event stands for all that the stream has been given so far.
  virtual void record(Stream stream, int event) = 0;
  /// Holds back what the stream is given next, until the event's latest record has been reached.
  virtual void wait(Stream stream, int event) = 0;
  /// Returns when the compute stream is idle. Throws what any op has thrown.
  virtual void synchronize() = 0;

  /// Calls of this come in pairs, around what compute is given in which it waits for others.
  virtual void mark_waiting() {
    waiting_seconds_ += std::exchange(waiting_, !waiting_) ? clock_.seconds() : -clock_.seconds();
  }
  /// The time between those, in all, as of the last synchronization.
  [[nodiscard]] double waiting_seconds() const { return waiting_seconds_; }

 protected:
  double waiting_seconds_ = 0;

 private:
  Stopwatch clock_;
  bool waiting_ = false;
};

/// On a CPU: compute runs on the caller, and each other stream is a thread. It never allocates
/// while it runs this program.
std::unique_ptr<Streams> thread_streams(const Program& program, Streams::Runner runner);

/// On the thread's current GPU. Compute is ATen's current stream there.
std::unique_ptr<Streams> cuda_streams(Streams::Runner runner);

/// Stands in for a GPU in tests. Nothing runs until the caller synchronizes, and then in an order
/// that events allow, chosen to do harm: for `seed` 0 other streams run as late as they can, for 1
/// as early, and otherwise in random bursts. Ranks with one seed choose the same order.
std::unique_ptr<Streams> adversarial_streams(std::uint64_t seed, Streams::Runner runner);

}  // namespace trimtab
