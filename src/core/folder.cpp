#include "core/folder.h"

#include <fnmatch.h>
#include <unistd.h>

#include <algorithm>

namespace trimtab {
namespace {

namespace fs = std::filesystem;

File replace(const Path& path) {
  fs::create_directories(path.parent_path());
  fs::remove(path);
  return File::create(path);
}

}  // namespace

std::string read_file(const Path& path) {
  const File file = File::open(path);
  std::string content(static_cast<std::size_t>(file.size()), '\0');
  file.read(0, content.data(), std::ssize(content));
  return content;
}

void write_file(const Path& path, std::string_view content) {
  const File file = replace(path);
  file.write(0, content.data(), std::ssize(content));
  file.sync();
}

void write_copy(const Path& path, const File& source) {
  const File file = replace(path);
  std::vector<char> piece(std::size_t{64} * 1024);
  for (std::int64_t done = 0, size = source.size(); done < size; done += std::ssize(piece)) {
    const std::int64_t count = std::min<std::int64_t>(std::ssize(piece), size - done);
    source.read(done, piece.data(), count);
    file.write(done, piece.data(), count);
  }
  file.sync();
}

void sync_path(const Path& path) { File::open(path).sync(); }

std::vector<Path> glob(const Path& folder, const Path& pattern) {
  std::vector<Path> found;
  std::error_code absent;
  for (const auto& entry : fs::directory_iterator(folder / pattern.parent_path(), absent)) {
    if (fnmatch(pattern.filename().c_str(), entry.path().filename().c_str(), 0) == 0)
      found.push_back(entry.path());
  }
  std::ranges::sort(found);
  return found;
}

bool is_present(const Path& path) {
  std::error_code error;
  return fs::exists(path, error);
}

bool is_folder(const Path& path) {
  std::error_code error;
  return fs::is_directory(path, error);
}

bool is_writable_folder(const Path& path) {
  return is_folder(path) && access(path.c_str(), W_OK | X_OK) == 0;
}

Path nearest_existing(const Path& path) {
  if (is_present(path)) return path;
  Path above = fs::absolute(path);
  while (!is_present(above) && above.has_relative_path()) above = above.parent_path();
  return above;
}

bool is_same_place(const Path& a, const Path& b) {
  std::error_code error;
  return fs::equivalent(a, b, error);
}

std::int64_t free_bytes(const Path& folder) {
  return static_cast<std::int64_t>(fs::space(folder).available);
}

}  // namespace trimtab
