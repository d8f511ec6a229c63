#pragma once

#include <map>
#include <set>

#include "program/program.h"
#include "program/uses.h"

namespace trimtab {

/// The verifier's rules between ranks:
///  - collectives span all ranks along their axis, and those of an axis keep one order: they share
///    a stream, and a barrier waits on the compute stream with nothing in flight;
///  - once each data-parallel rank has written only its own part of a buffer, nothing else of it is
///  read, nor is
///    it left so for the rest of the run, before the whole is written or gathered;
///  - in a shared buffer a rank writes only its own part, and a barrier separates each write from
///    every read of another rank's part, within the segment and beyond it.
class RankRules {
 public:
  explicit RankRules(const Program& program) : program_(program) {}

  /// Both throw InvalidProgram.
  void check(const Op& op, const std::vector<Use>& uses, bool in_flight);
  void end_segment();

 private:
  void check_collective(const Op& op, const std::vector<Use>& uses, bool in_flight);
  void check_shared(const Use& use);
  void check_private(const Use& use);
  [[noreturn]] void reject(BufferId id, std::string_view problem) const;

  const Program& program_;
  bool after_barrier_ = false;  ///< Before one, other ranks may still be in an earlier segment.
  std::set<BufferId> written_;  ///< Since the last barrier, as is the next.
  std::set<BufferId> read_across_;
  std::map<BufferId, int> only_own_part_;  ///< Is current, of this many.
};

}  // namespace trimtab
