#include "runtime/arenas.h"

#include <cstring>
#include <filesystem>

#include "core/text.h"
#include "kernels/gpu.h"
#include "runtime/arena.h"
#include "runtime/gpu_memory.h"
#include "trimtab/error.h"

namespace trimtab {
namespace {

/// An arena's file has no name, so a failure within `body` is told by the file's folder.
template <class Body>
void on_disk(const File& file, const Body& body) {
  const auto place = [&] {
    std::error_code ignored;
    const auto target =
        std::filesystem::read_symlink(cat("/proc/self/fd/", file.descriptor()), ignored);
    return cat("the offload file in ", target.parent_path().string());
  };
  try {
    body();
  } catch (const OutOfMemory& error) {
    throw OutOfMemory(cat("cannot make ", place(), ": ", error.what()));
  } catch (const Error& error) {
    std::string message = error.what();
    if (const auto at = message.find(file.path()); at != std::string::npos)
      message.replace(at, file.path().size(), place());
    throw Error(cat(message, "; check that disk, or give another nvme_path"));
  }
}

}  // namespace

Arenas::Arenas(const Program& program, const MemoryPlan& plan, int rank, const ArenaFiles& files)
    : program_(program), plan_(plan), rank_(rank) {
  for (const auto& [arena, path] : {std::pair{Arena::SharedHost, files.shared_host},
                                    {Arena::Disk, files.disk},
                                    {Arena::SharedDisk, files.shared_disk}}) {
    if (plan.arena_bytes(arena) == 0) continue;
    files_[index_of(arena)] = std::make_unique<File>(File::update(path));
    const File& file = *files_[index_of(arena)];
    const auto reserve = [&, bytes = plan.arena_bytes(arena)] { file.reserve(bytes); };
    arena == Arena::SharedHost ? reserve() : on_disk(file, reserve);
  }
  const bool on_gpu = program.target.device == Device::Cuda;
  for (const Arena arena : {Arena::Device, Arena::Host, Arena::SharedHost}) {
    const int64_t bytes = plan.arena_bytes(arena);
    const std::size_t i = index_of(arena);
    if (bytes == 0) continue;
    memory_[i] = on_gpu && arena == Arena::Device ? gpu::allocate(bytes)
                                                  : map_memory(bytes, files_[i].get());
    if (on_gpu && arena != Arena::Device) pins_[i] = gpu::pin(memory_[i].get(), bytes);
  }
  if (on_gpu) reserve_library_memory(plan.phases.front().library_bytes);
}

int64_t Arenas::present(Extent extent, const Sizes& sizes) const {
  const int64_t values[] = {extent.capacity,
                            sizes.tokens,
                            sizes.supervised,
                            sizes.rows,
                            sizes.tokens / program_.mesh.size(Axis::Tensor),
                            sizes.sequence_tokens,
                            extent.capacity,
                            sizes.keys,
                            sizes.window_keys,
                            sizes.window_span,
                            sizes.halo,
                            sizes.halo + sizes.sequence_tokens};
  const int64_t value = values[index_of(extent.symbol)];
  if (value > extent.capacity) {
    throw InvalidProgram(
        cat("a micro-batch of ", value, " exceeds the planned capacity of ", extent.capacity));
  }
  return value;
}

std::size_t Arenas::arena_of(const View& view) const {
  return index_of(program_.buffer(view.buffer).arena);
}

int64_t Arenas::offset_of(const View& view, const Sizes& sizes) const {
  const Buffer& buffer = program_.buffer(view.buffer);
  const int64_t row = sizes.starts[index_of(view.start)];
  if (view.start != Start::None &&
      (row < 0 || row + present(view.rows, sizes) > buffer.rows.capacity))
    throw InvalidProgram(cat(buffer.name, " is viewed outside its rows"));
  const int index = program_.mesh.index(view.axis, rank_);
  const int64_t element = row * buffer.width + view.offset + index % view.parts * view.part_stride;
  return plan_.offsets[index_of(view.buffer)] + element * size_of(view.dtype);
}

Matrix Arenas::bind(const View& view, const Sizes& sizes) const {
  if (!view) return {};
  return {static_cast<std::byte*>(memory_[arena_of(view)].get()) + offset_of(view, sizes),
          view.dtype,
          present(view.rows, sizes),
          view.cols,
          view.stride,
          program_.medium(view) == Arena::Device ? program_.target.device : Device::Cpu};
}

void Arenas::copy(const View& from, const View& to, const Sizes& sizes, void* stream) const {
  const int64_t bytes = present(from.rows, sizes) * from.cols * size_of(from.dtype);
  if (program_.medium(from) == Arena::Disk) {
    const File& file = *files_[arena_of(from)];
    on_disk(file, [&] { file.read(offset_of(from, sizes), bind(to, sizes).data, bytes); });
  } else if (program_.medium(to) == Arena::Disk) {
    const File& file = *files_[arena_of(to)];
    on_disk(file, [&] { file.write(offset_of(to, sizes), bind(from, sizes).data, bytes); });
  } else if (const Matrix in = bind(from, sizes), out = bind(to, sizes);
             in.device == Device::Cpu && out.device == Device::Cpu) {
    std::memcpy(out.data, in.data, static_cast<std::size_t>(bytes));
  } else if (bytes > 0) {
    gpu::copy(out.data, in.data, bytes, stream);
  }
}

void Arenas::poison(BufferId buffer, void* stream) const {
  const View view = whole(program_, buffer);
  if (plan_.offsets[index_of(buffer)] == kUnplaced || program_.medium(view) == Arena::Disk) return;
  const Matrix all = bind(view, {});
  const int64_t bytes = program_.buffer(buffer).bytes();
  if (all.device == Device::Cuda) {
    gpu::fill(all.data, 0xFF, bytes, stream);
  } else {
    std::memset(all.data, 0xFF, static_cast<std::size_t>(bytes));
  }
}

}  // namespace trimtab
