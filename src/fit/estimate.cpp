#include "fit/estimate.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <unordered_map>

#include "compile/traffic.h"
#include "fit/expert_work.h"
#include "fit/unfused_work.h"
#include "ops/cost.h"
#include "ops/kinds/attention.h"
#include "ops/kinds/control.h"
#include "ops/kinds/copy.h"

namespace trimtab {
namespace {

/// Attention's products are small, and alternate with its softmax.
constexpr double kAttentionShareOfRate = 0.7;

struct Cost {
  double Estimate::* part;
  double seconds;
};

class Clock {
 public:
  Clock(const Job& job, int64_t capacity, const Hardware& hardware, const Contents& contents)
      : job_(job),
        program_(job.program),
        hardware_(hardware),
        contents_(contents),
        of_groups_(buffers_of_expert_groups(job)),
        growth_(static_cast<double>(capacity) /
                static_cast<double>(job.choices.micro_batch_tokens)) {}

  [[nodiscard]] Estimate run(std::size_t segment) const {
    // A CPU's side streams take their cores from compute, so there nothing is hidden.
    const bool overlaps = program_.target.device == Device::Cuda;
    Estimate spent;
    std::array<double, 3> free_at{};
    std::unordered_map<int, Cost> ends;  // by ticket
    for (const Op& op : program_.segments[segment].ops) {
      if (op.is<ops::Await>() && overlaps) {
        const auto [part, end] = ends.at(op.ticket);
        spent.*part += std::max(0.0, end - spent.seconds());
      }
      if (op.spec->runner == Runner::Executor) continue;
      auto [part, seconds] = cost_of(op);
      const auto of_group = [&](const View& view) {
        return view && of_groups_[index_of(view.buffer)];
      };
      if (std::ranges::any_of(op.operands, of_group)) seconds *= growth_;
      if (overlaps && op.stream != Stream::Compute) {
        double& end = free_at[index_of(op.stream)];
        end = std::max(end, spent.seconds()) + seconds;
        ends[op.ticket] = {part, end};
      } else {
        spent.*part += seconds;
      }
    }
    return spent;
  }

 private:
  [[nodiscard]] Cost cost_of(const Op& op) const {
    const Runner runner = op.spec->runner;
    if (runner == Runner::Ranks) return {&Estimate::traffic, collective(op)};
    if (runner == Runner::Arenas) return {&Estimate::copies, copy(op)};
    const Work work = work_of(op, contents_, program_.mesh.size(Axis::Tensor));
    if (program_.runs_on_host(op)) return {&Estimate::host, work.bytes / hardware_.host_bytes};
    const bool attends = op.is<ops::Attention, ops::AttentionBackward>();
    const bool multiplies = work.flops > 0 && !attends;
    return {&Estimate::compute,
            hardware_.launch_seconds + unfused(op) +
                work.flops / (hardware_.flops * (attends ? kAttentionShareOfRate : 1)) +
                usual_bytes(job_, op, contents_, work.bytes) /
                    (multiplies ? hardware_.matmul_bytes : hardware_.memory_bytes)};
  }

  /// A CPU's rates are measured on the set that is to run.
  [[nodiscard]] double unfused(const Op& op) const {
    const Target& target = program_.target;
    if (target.device == Device::Cpu || target.kernels != Kernels::Aten) return 0;
    const auto [launches, bytes] = unfused_work(op, contents_, program_.mesh.size(Axis::Tensor));
    return launches * hardware_.launch_seconds + bytes / hardware_.memory_bytes;
  }

  [[nodiscard]] double copy(const Op& op) const {
    const bool on_disk = std::ranges::any_of(
        op.operands, [&](const View& view) { return program_.medium(view) == Arena::Disk; });
    const double rate =
        on_disk ? hardware_.disk_bytes / program_.mesh.ranks_per_node : hardware_.copy_bytes;
    return hardware_.launch_seconds + bytes_of(op.as<ops::Copy>().in, contents_, 1) / rate;
  }

  /// A ring leaves each node once, and the node has a ring for each of its groups along the axis.
  [[nodiscard]] double collective(const Op& op) const {
    const DeviceMesh& mesh = program_.mesh;
    const Axis axis = axis_of(op);
    const double rate =
        mesh.leaves_node(axis)
            ? std::min(hardware_.peer_bytes,
                       hardware_.network_bytes /
                           std::min(mesh.ranks_per_node,
                                    mesh.stride(axis == Axis::World ? Axis::Data : axis)))
            : hardware_.peer_bytes;
    return hardware_.hop_seconds * mesh.size(axis) +
           sent_bytes(program_, op, contents_.tokens) / rate;
  }

  const Job& job_;
  const Program& program_;
  const Hardware& hardware_;
  Contents contents_;
  std::vector<bool> of_groups_;
  double growth_;  ///< From the capacity of the program to that which is timed.
};

/// Rows are not cut: equal ones leave the remainder empty, and unequal ones half a row.
double filled_tokens(const Job& job, int64_t capacity, double row_tokens) {
  const int64_t longest = std::min(job.settings.longest_row, capacity);
  if (row_tokens >= static_cast<double>(longest))
    return static_cast<double>(capacity - capacity % longest);
  return std::max(row_tokens, static_cast<double>(capacity) - row_tokens / 2);
}

/// The rows of a step that take micro-batches, and those that go in tiles.
struct Rows {
  double count = 0;
  double tokens = 0;
  double squares = 0;
};

std::array<Rows, 2> by_kind(const Job& job, const Workload& workload) {
  std::array<Rows, 2> kinds{};
  const bool alike = workload.classes.empty() || !job.has_long_rows();
  for (const auto& [share, mean] :
       alike ? std::vector{LengthClass{1, workload.row_tokens}} : workload.classes) {
    const bool is_long =
        job.has_long_rows() && mean > static_cast<double>(job.choices.micro_batch_tokens);
    Rows& rows = kinds[is_long ? 1 : 0];
    rows.count += share * workload.rows;
    rows.tokens += share * workload.rows * mean;
    rows.squares += share * workload.rows * mean * mean;
  }
  return kinds;
}

Estimate of_long_rows(const Job& job, const TileSegments& segments, const Rows& rows,
                      double supervised_share, const Hardware& hardware) {
  const TileShape& shape = segments.shape;
  const double length = rows.tokens / rows.count;
  const double rounds = std::ceil(length / static_cast<double>(shape.round()));
  const double tile = length / rounds / shape.ranks;
  // Those of the round's last rank, for which the others wait.
  const double keys = (rows.squares / rows.tokens + tile * shape.ranks) / 2;
  const Clock clock(job, job.choices.micro_batch_tokens, hardware,
                    {.tokens = std::llround(tile),
                     .supervised = std::llround(tile * supervised_share),
                     .rows = 1,
                     .pairs = std::llround(tile * (keys - tile / 2)),
                     .sequence_tokens = std::llround(tile * shape.ranks),
                     .keys = std::llround(keys)});
  const int groups = job.program.mesh.size(Axis::Data) / shape.ranks;
  const double waves = rows.count < 1 ? rows.count : std::max(1.0, rows.count / groups);
  Estimate all;
  for (const std::size_t segment : segments.of_each_tile())
    all.add(clock.run(segment), waves * rounds);
  all.add(clock.run(segments.move), waves * static_cast<double>(segments.of_each_tile().size()));
  return all;
}

}  // namespace

void Estimate::add(const Estimate& other, double times) {
  for (const auto part :
       {&Estimate::compute, &Estimate::traffic, &Estimate::copies, &Estimate::host})
    this->*part += times * other.*part;
}

Estimate estimate_step(const Job& job, int64_t capacity, const Workload& workload,
                       const Hardware& hardware) {
  const auto [whole, tiled] = by_kind(job, workload);
  const double rows = std::ceil(whole.count / job.program.mesh.size(Axis::Data));
  const double row_tokens = rows > 0 ? whole.tokens / whole.count : 1;
  const double all = rows * row_tokens;
  const double runs = std::min(rows, std::ceil(all / filled_tokens(job, capacity, row_tokens)));
  const double tokens = all / std::max(runs, 1.0);
  const Clock clock(job, capacity, hardware,
                    {.tokens = std::llround(tokens),
                     .supervised = std::llround(tokens * workload.supervised_share),
                     .rows = std::llround(rows / std::max(runs, 1.0)),
                     .pairs = std::llround(tokens * (row_tokens + 1) / 2)});
  const SegmentIds& ids = job.segments;
  const bool frozen = job.settings.model.frozen;
  Estimate step;
  if (const int forwards = (job.settings.objective.estimates_kl() ? 1 : 0) + (frozen ? 1 : 0)) {
    step.add(clock.run(ids.eval_micro_batch), forwards * runs);
    if (tiled.count > 0)
      step.add(of_long_rows(job, ids.eval_tiles, tiled, workload.supervised_share, hardware),
               forwards);
  }
  if (frozen) return step;
  if (tiled.count > 0)
    step.add(of_long_rows(job, ids.tiles, tiled, workload.supervised_share, hardware), 1);
  if (runs > 1) step.add(clock.run(ids.micro_batch), runs - 1);
  if (runs > 0 || ids.last_micro_batch != ids.micro_batch)
    step.add(clock.run(ids.last_micro_batch), 1);
  for (const std::size_t once : {ids.begin, ids.reduce, ids.update}) step.add(clock.run(once), 1);
  return step;
}

}  // namespace trimtab
