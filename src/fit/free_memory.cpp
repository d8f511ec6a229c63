#include "fit/free_memory.h"

#include <algorithm>
#include <fstream>
#include <optional>
#include <sstream>

namespace trimtab {
namespace {

std::optional<std::int64_t> number_in(const Path& path) {
  std::int64_t number = 0;
  return std::ifstream(path) >> number ? std::optional(number) : std::nullopt;
}

/// That after `name` in a file with a name and a number on each line, or 0.
std::int64_t number_of(const std::string& name, const Path& path) {
  std::ifstream file(path);
  std::string word;
  std::int64_t number = 0;
  while (file >> word && word != name) continue;
  return file >> number ? number : 0;
}

/// The folders whose limits apply to this process, of cgroup versions 1 and 2.
std::vector<Path> memory_groups(const Path& root) {
  std::vector<Path> folders;
  std::ifstream file(root / "proc/self/cgroup");
  std::string id;
  std::string controllers;
  std::string group;
  while (std::getline(file, id, ':') && std::getline(file, controllers, ':') &&
         std::getline(file, group)) {
    if (!controllers.empty() && ("," + controllers + ",").find(",memory,") == std::string::npos)
      continue;
    folders.push_back(root / "sys/fs/cgroup" / controllers);
    for (const Path& part : Path(group).relative_path()) folders.push_back(folders.back() / part);
  }
  return folders;
}

}  // namespace

std::int64_t free_memory(const Path& root) {
  std::int64_t free = number_of("MemAvailable:", root / "proc/meminfo") * 1024;
  for (const Path& group : memory_groups(root)) {
    const auto cap = [&](const char* limit_file, const char* usage_file, const std::string& total) {
      const std::optional<std::int64_t> limit = number_in(group / limit_file);
      if (!limit) return;
      const std::int64_t cache = number_of(total + "active_file", group / "memory.stat") +
                                 number_of(total + "inactive_file", group / "memory.stat");
      const std::int64_t used = number_in(group / usage_file).value_or(0) - cache;
      free = std::min(free, *limit - std::max<std::int64_t>(used, 0));
    };
    cap("memory.max", "memory.current", "");
    cap("memory.limit_in_bytes", "memory.usage_in_bytes", "total_");
  }
  return free;
}

std::string processor_name() {
  std::ifstream file("/proc/cpuinfo");
  for (std::string line; std::getline(file, line);) {
    if (line.starts_with("model name") || line.starts_with("CPU part")) return line;
  }
  return "";
}

}  // namespace trimtab
