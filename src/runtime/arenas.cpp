#include "runtime/arenas.h"

#include <cstring>

#include "core/text.h"
#include "trimtab/error.h"

namespace trimtab {
Arenas::Arenas(const Program& program, const MemoryPlan& plan, int rank, const ArenaFiles& files)
    : program_(program), plan_(plan), rank_(rank) {
  for (const auto& [arena, path] : {std::pair{Arena::SharedHost, files.shared_host},
                                    {Arena::Disk, files.disk},
                                    {Arena::SharedDisk, files.shared_disk}}) {
    if (plan.arena_bytes(arena) == 0) continue;
    files_[index_of(arena)] = std::make_unique<File>(File::update(path));
    files_[index_of(arena)]->reserve(plan.arena_bytes(arena));
  }
  for (const Arena arena : {Arena::Device, Arena::Host, Arena::SharedHost}) {
    memory_[index_of(arena)] =
        std::make_unique<ArenaMemory>(plan.arena_bytes(arena), files_[index_of(arena)].get());
  }
}

int64_t Arenas::present(Extent extent, const Sizes& sizes) const {
  const int64_t values[] = {extent.capacity, sizes.tokens, sizes.supervised, sizes.rows,
                            sizes.tokens / program_.mesh.tensor_ranks};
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

int64_t Arenas::offset_of(const View& view) const {
  const Mesh& mesh = program_.mesh;
  const int index = view.axis == Axis::Data ? mesh.data_index(rank_) : mesh.tensor_index(rank_);
  const int64_t element = view.offset + index % view.parts * view.part_stride;
  return plan_.offsets[index_of(view.buffer)] + element * size_of(view.dtype);
}

Matrix Arenas::bind(const View& view, const Sizes& sizes) const {
  if (!view) return {};
  return {memory_[arena_of(view)]->data() + offset_of(view), view.dtype, present(view.rows, sizes),
          view.cols, view.stride};
}

void Arenas::copy(const View& from, const View& to, const Sizes& sizes) const {
  const int64_t bytes = present(from.rows, sizes) * from.cols * size_of(from.dtype);
  if (program_.medium(from) == Arena::Disk) {
    files_[arena_of(from)]->read(offset_of(from), bind(to, sizes).data, bytes);
  } else if (program_.medium(to) == Arena::Disk) {
    files_[arena_of(to)]->write(offset_of(to), bind(from, sizes).data, bytes);
  } else {
    std::memcpy(bind(to, sizes).data, bind(from, sizes).data, static_cast<std::size_t>(bytes));
  }
}

void Arenas::poison(BufferId buffer) const {
  const View view = whole(program_, buffer);
  if (plan_.offsets[index_of(buffer)] == kUnplaced || program_.medium(view) == Arena::Disk) return;
  std::memset(bind(view, {}).data, 0xFF, static_cast<std::size_t>(program_.buffer(buffer).bytes()));
}

}  // namespace trimtab
