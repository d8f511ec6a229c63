#pragma once

#include <memory>
#include <string>
#include <vector>

#include "core/stopwatch.h"
#include "ops/cost.h"
#include "program/program.h"

namespace trimtab {

/// The ops of one kind on one stream; for matmuls, also of one shape.
struct OpTotal {
  std::string op;
  std::string shape;
  std::string stream;
  int64_t count = 0;
  double seconds = 0;
  double flops = 0;
  double bytes = 0;
};

/// One run of an op, or of a whole segment, which has no stream.
struct TraceSpan {
  OpTotal what;
  std::string buffer;  ///< The first that the op writes.
  int64_t step = 0;
  double start = 0;  ///< In seconds from the profile's origin.
};

/// Times the ops of training steps. The first step warms caches and libraries, and is forgotten
/// when a second starts. All memory is taken at the start, and none of it grows with the steps.
class Profile {
 public:
  static constexpr int64_t kTracedSteps = 3;

  /// The trace ends early if it reaches `most_spans`.
  Profile(const Program& program, int rank, std::size_t most_spans);
  Profile(const Profile&) = delete;
  Profile& operator=(const Profile&) = delete;
  ~Profile();

  void begin_step(int64_t step);
  /// These two enclose a segment's run, and need all streams idle.
  void begin_segment(std::size_t segment);
  void end_segment(const Contents& contents);

  /// Does an op's work and times it, on any thread. Work that is only started `on_gpu` is timed
  /// there, by events on the thread's current stream.
  template <class Body>
  void time(const Op& op, bool on_gpu, const Body& body) {
    mark(op, 0, on_gpu);
    body();
    mark(op, 1, on_gpu);
  }

  /// When the profile started, in seconds since 1970: what the traces of ranks are aligned by.
  [[nodiscard]] double origin() const { return origin_; }
  [[nodiscard]] int64_t steps() const { return steps_; }
  /// Of those steps' segments, from start to end.
  [[nodiscard]] double seconds() const { return seconds_; }
  [[nodiscard]] std::vector<OpTotal> totals() const;
  [[nodiscard]] std::size_t spans() const { return traced_; }
  [[nodiscard]] TraceSpan span(std::size_t index) const;
  [[nodiscard]] bool trace_is_cut() const { return cut_; }

 private:
  class GpuClock;
  /// When an op started or ended in the present segment.
  struct Mark {
    enum Source : std::uint8_t { kNone, kHost, kGpu } source = kNone;
    double seconds = 0;
  };
  struct Record {
    std::uint32_t segment;
    std::int32_t op;  ///< -1 for the segment itself.
    int64_t step;
    double start;
    double seconds;
    Work work;
  };

  void mark(const Op& op, std::size_t side, bool on_gpu);
  double take(std::size_t mark);
  void trace(const Record& record);

  const Program& program_;
  int rank_;
  Stopwatch clock_;
  double origin_;
  std::unique_ptr<GpuClock> gpu_;
  std::vector<OpTotal> totals_;
  std::vector<std::vector<std::uint32_t>> total_of_;  ///< By segment and op.
  std::vector<Mark> marks_;
  std::vector<Record> records_;
  std::size_t traced_ = 0;
  bool cut_ = false;
  bool warm_ = false;
  int64_t step_ = 0;
  int64_t steps_ = 0;
  double seconds_ = 0;
  std::size_t segment_ = 0;
  double segment_start_ = 0;
};

}  // namespace trimtab
