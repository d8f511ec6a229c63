#pragma once

// Where a job is to run: its rates, its limits, and what the runtime takes of them.

#include "fit/budget.h"
#include "fit/hardware.h"
#include "fit/request.h"
#include "pretrained/pretrained.h"
#include "train/team.h"

namespace trimtab {

namespace limit_name {
inline constexpr const char* kDevice = "device_memory";
inline constexpr const char* kHost = "host_memory";
inline constexpr const char* kFreeMemory = "free memory";
inline constexpr const char* kFreeDisk = "free space of nvme_path";
}  // namespace limit_name

/// What is assumed of a GPU's memory for the rings of a communicator that is not yet measured.
inline constexpr int64_t kCommunicatorBytes = int64_t{512} * 1024 * 1024;

/// Plans for a job that is about to start, on the ranks of `team`, or else only on paper.
struct Launch {
  const Team* team = nullptr;

  explicit operator bool() const { return team != nullptr; }
  [[nodiscard]] const Team& ranks() const;
};

struct Site {
  std::string hardware_name;
  Hardware hardware;
  Budget budget;
};

/// Whether a plan on paper is for a machine that its settings describe, and not for this one.
bool is_for_another_machine(const JobRequest& request);

/// Those of a plan on paper.
Hardware rates_for(const JobRequest& request, const Pretrained& model);

/// All ranks come to the same: the least of their limits, and rank 0's rates. The overhead is the
/// one to choose by, which is on the high side, and the same with and without a launch.
Site survey(const JobRequest& request, const Pretrained& model, Launch launch,
            const Console& console);

/// The most that any rank holds now, and will still gain. Without a launch, at least `assumed`.
Overhead measure_overhead(const JobRequest& request, Launch launch, const Overhead& assumed);

/// A reading of the device's memory, less what other processes held of a GPU at the start.
class OwnMemory {
 public:
  explicit OwnMemory(const JobRequest& request);

  [[nodiscard]] int64_t of(int64_t reading) const {
    return std::max<int64_t>(0, reading - of_others_);
  }
  [[nodiscard]] int64_t now() const;

 private:
  Device device_;
  int64_t of_others_ = 0;
};

}  // namespace trimtab
