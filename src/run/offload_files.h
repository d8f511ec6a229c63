#pragma once

#include <list>

#include "compile/job.h"
#include "runtime/arenas.h"
#include "train/team.h"

namespace trimtab {

/// The files behind the arenas that are shared or on disk. None has a name: ranks reach them
/// through /proc, and the kernel frees them when the last rank ends, however it ends. It has to
/// live until all ranks have opened them.
class OffloadFiles {
 public:
  /// Every rank calls this.
  OffloadFiles(const Job& job, const Team& team, const std::string& disk_folder);

  [[nodiscard]] const ArenaFiles& paths() const { return paths_; }

 private:
  std::list<File> open_;
  ArenaFiles paths_;
};

}  // namespace trimtab
