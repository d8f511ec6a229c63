#include "runtime/profile.h"

#include <c10/core/Event.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <deque>
#include <map>
#include <tuple>
#include <utility>

#include "core/text.h"
#include "ops/kinds/matmul.h"

namespace trimtab {
namespace {

std::string shape_of(const View& view, bool transposed) {
  constexpr std::string_view kSymbols[] = {"", "tokens", "supervised", "rows", "share"};
  const std::string rows =
      view.rows.fixed() ? cat(view.rows.capacity) : cat(kSymbols[index_of(view.rows.symbol)]);
  return cat(name_of(view.dtype), "[", rows, ",", view.cols, "]", transposed ? "'" : "");
}

OpTotal total_for(const Op& op) {
  constexpr const char* kStreams[] = {"compute", "communication", "copy"};
  OpTotal total{.op = std::string(op.spec->name), .stream = kStreams[index_of(op.stream)]};
  if (op.is<ops::Matmul>()) {
    const auto matmul = op.as<ops::Matmul>();
    total.shape = cat(shape_of(matmul.a, matmul.attrs.transpose_a), " ",
                      shape_of(matmul.b, matmul.attrs.transpose_b));
  }
  return total;
}

}  // namespace

/// An event for each mark, and one for the segment's start.
class Profile::GpuClock {
 public:
  explicit GpuClock(std::size_t marks) {
    while (events_.size() <= marks)
      events_.emplace_back(c10::kCUDA, c10::EventFlag::BACKEND_DEFAULT);
  }

  void start() { record(events_.size() - 1); }
  void record(std::size_t mark) { events_[mark].record(gpus_.getStream(gpus_.getDevice())); }
  [[nodiscard]] double since_start(std::size_t mark) const {
    return events_.back().elapsedTime(events_[mark]) / 1000;
  }

 private:
  c10::impl::VirtualGuardImpl gpus_{c10::kCUDA};
  std::deque<c10::Event> events_;
};

Profile::Profile(const Program& program, int rank, std::size_t most_spans)
    : program_(program),
      rank_(rank),
      origin_(std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch())
                  .count()),
      records_(most_spans) {
  std::map<std::tuple<std::string, std::string, std::string>, std::size_t> known;
  for (const Segment& segment : program.segments) {
    auto& indices = total_of_.emplace_back();
    if (segment.phase != Phase::Train) continue;
    marks_.resize(std::max(marks_.size(), 2 * segment.ops.size()));
    for (const Op& op : segment.ops) {
      OpTotal total = total_for(op);
      const auto [found, added] =
          known.try_emplace({total.op, total.shape, total.stream}, known.size());
      if (added) totals_.push_back(std::move(total));
      indices.push_back(static_cast<std::uint32_t>(found->second));
    }
  }
  if (program.target.device == Device::Cuda) gpu_ = std::make_unique<GpuClock>(marks_.size());
}

Profile::~Profile() = default;

void Profile::begin_step(int64_t step) {
  if (steps_ == 1 && !std::exchange(warm_, true)) {
    for (OpTotal& total : totals_) {
      total.count = 0;
      total.seconds = total.flops = total.bytes = 0;
    }
    steps_ = 0;
    seconds_ = 0;
    traced_ = 0;
    cut_ = false;
  }
  step_ = step;
  ++steps_;
}

void Profile::begin_segment(std::size_t segment) {
  segment_ = segment;
  segment_start_ = clock_.seconds();
  if (gpu_) gpu_->start();
}

void Profile::mark(const Op& op, std::size_t side, bool on_gpu) {
  const std::size_t index = 2 * index_of(&op - program_.segments[segment_].ops.data()) + side;
  if (on_gpu) gpu_->record(index);
  marks_[index] = {on_gpu ? Mark::kGpu : Mark::kHost, clock_.seconds()};
}

double Profile::take(std::size_t mark) {
  const auto [source, seconds] = std::exchange(marks_[mark], {});
  return source == Mark::kGpu ? segment_start_ + gpu_->since_start(mark) : seconds;
}

void Profile::end_segment(const Contents& contents) {
  const auto segment = static_cast<std::uint32_t>(segment_);
  const double elapsed = clock_.seconds() - segment_start_;
  seconds_ += elapsed;
  trace({segment, -1, step_, segment_start_, elapsed, {}});
  const std::vector<Op>& ops = program_.segments[segment_].ops;
  for (std::size_t i = 0; i < ops.size(); ++i) {
    if (marks_[2 * i].source == Mark::kNone) continue;
    const double start = take(2 * i);
    const double seconds = take(2 * i + 1) - start;
    if (program_.mesh.index(Axis::Tensor, rank_) % ops[i].copies != 0) continue;
    const Work work = work_of(ops[i], contents, program_.mesh.size(Axis::Tensor));
    OpTotal& total = totals_[total_of_[segment_][i]];
    ++total.count;
    total.seconds += seconds;
    total.flops += work.flops;
    total.bytes += work.bytes;
    trace({segment, static_cast<std::int32_t>(i), step_, start, seconds, work});
  }
}

void Profile::trace(const Record& record) {
  if (steps_ > kTracedSteps) return;
  cut_ = traced_ == records_.size();
  if (!cut_) records_[traced_++] = record;
}

std::vector<OpTotal> Profile::totals() const {
  std::vector<OpTotal> totals = totals_;
  std::erase_if(totals, [](const OpTotal& total) { return total.count == 0; });
  return totals;
}

TraceSpan Profile::span(std::size_t index) const {
  const Record& record = records_.at(index);
  const Segment& segment = program_.segments[record.segment];
  TraceSpan span{.what = {segment.name}, .step = record.step, .start = record.start};
  if (record.op >= 0) {
    const Op& op = segment.ops[index_of(record.op)];
    span.what = total_for(op);
    for (std::size_t i = op.operands.size(); i-- > 0;) {
      if (op.operands[i] && writes(op.spec->operands[i].access))
        span.buffer = program_.buffer(op.operands[i].buffer).name;
    }
  }
  span.what.count = 1;
  span.what.seconds = record.seconds;
  span.what.flops = record.work.flops;
  span.what.bytes = record.work.bytes;
  return span;
}

}  // namespace trimtab
