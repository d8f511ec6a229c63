#pragma once

#include <cstdint>
#include <string>

namespace trimtab {

/// A file read and written by position. Nothing is mapped: mapped pages count as resident memory.
class File {
 public:
  static File open(const std::string& path);
  /// Fails if the file exists.
  static File create(const std::string& path);

  /// Opens a file that exists, for reading and writing.
  static File update(const std::string& path);

  /// Empty files without a name. While one is open, other processes reach it by its `path`.
  static File in_memory();
  static File unnamed(const std::string& folder);

  File(File&& other) noexcept;
  File(const File&) = delete;
  File& operator=(File&&) = delete;
  File& operator=(const File&) = delete;
  ~File();

  [[nodiscard]] const std::string& path() const { return path_; }
  [[nodiscard]] int descriptor() const { return descriptor_; }
  [[nodiscard]] std::int64_t size() const;
  void read(std::int64_t offset, void* data, std::int64_t bytes) const;
  void write(std::int64_t offset, const void* data, std::int64_t bytes) const;
  /// As `write`, and sets the disk to work on it, so that `sync` has little left to wait for.
  void write_through(std::int64_t offset, const void* data, std::int64_t bytes) const;
  void sync() const;
  /// Takes the space for the first `bytes` now, or throws OutOfMemory.
  void reserve(std::int64_t bytes) const;

 private:
  File(std::string path, int descriptor);
  [[noreturn]] void fail(const char* action) const;

  std::string path_;
  int descriptor_;
};

}  // namespace trimtab
