#include "core/file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <system_error>
#include <utility>

#include "core/text.h"
#include "trimtab/error.h"

namespace trimtab {
namespace {

std::string last_error() { return std::generic_category().message(errno); }

std::string path_of(int descriptor) { return cat("/proc/", getpid(), "/fd/", descriptor); }

}  // namespace

File::File(std::string path, int descriptor) : path_(std::move(path)), descriptor_(descriptor) {}

File::File(File&& other) noexcept
    : path_(std::move(other.path_)), descriptor_(std::exchange(other.descriptor_, -1)) {}

File::~File() {
  if (descriptor_ >= 0) ::close(descriptor_);
}

File File::open(const std::string& path) {
  const int descriptor = ::open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (descriptor < 0) throw InputError(cat("cannot open ", path, ": ", last_error()));
  return {path, descriptor};
}

File File::create(const std::string& path) {
  const int descriptor = ::open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
  if (descriptor < 0) throw Error(cat("cannot create ", path, ": ", last_error()));
  return {path, descriptor};
}

File File::update(const std::string& path) {
  const int descriptor = ::open(path.c_str(), O_RDWR | O_CLOEXEC);
  if (descriptor < 0) throw Error(cat("cannot open ", path, ": ", last_error()));
  return {path, descriptor};
}

File File::in_memory() {
  const int descriptor = memfd_create("trimtab", MFD_CLOEXEC);
  if (descriptor < 0) throw Error(cat("cannot create a file in memory: ", last_error()));
  return {path_of(descriptor), descriptor};
}

File File::unnamed(const std::string& folder) {
  std::string name = folder + "/.trimtab-XXXXXX";
  const int descriptor = mkostemp(name.data(), O_CLOEXEC);
  if (descriptor < 0) throw Error(cat("cannot create a file in ", folder, ": ", last_error()));
  ::unlink(name.c_str());
  return {path_of(descriptor), descriptor};
}

void File::fail(const char* action) const {
  throw Error(cat("cannot ", action, " ", path_, ": ", last_error()));
}

std::int64_t File::size() const {
  struct stat status{};
  if (::fstat(descriptor_, &status) != 0) fail("examine");
  return status.st_size;
}

void File::read(std::int64_t offset, void* data, std::int64_t bytes) const {
  for (std::int64_t done = 0; done < bytes;) {
    const auto count = ::pread(descriptor_, static_cast<char*>(data) + done,
                               static_cast<std::size_t>(bytes - done), offset + done);
    if (count == 0) throw InputError(cat(path_, " is truncated: it ends at byte ", size()));
    if (count < 0 && errno != EINTR) fail("read");
    if (count > 0) done += count;
  }
}

void File::write(std::int64_t offset, const void* data, std::int64_t bytes) const {
  for (std::int64_t done = 0; done < bytes;) {
    const auto count = ::pwrite(descriptor_, static_cast<const char*>(data) + done,
                                static_cast<std::size_t>(bytes - done), offset + done);
    if (count < 0 && errno != EINTR) fail("write");
    if (count > 0) done += count;
  }
}

void File::write_through(std::int64_t offset, const void* data, std::int64_t bytes) const {
  constexpr std::int64_t kWorthARequest = 256 * 1024;
  write(offset, data, bytes);
  // Only a hint: `sync` reports any failure.
  if (bytes >= kWorthARequest) ::sync_file_range(descriptor_, offset, bytes, SYNC_FILE_RANGE_WRITE);
}

void File::sync() const {
  if (::fsync(descriptor_) != 0) fail("write");
}

void File::reserve(std::int64_t bytes) const {
  int error = EINTR;
  while (error == EINTR) error = ::posix_fallocate(descriptor_, 0, bytes);
  if (error == 0) return;
  throw OutOfMemory(cat("the system refused the planned ", bytes / 1024 / 1024,
                        " MiB for offloading (", std::generic_category().message(error),
                        "); free some space, or offload less"));
}

}  // namespace trimtab
