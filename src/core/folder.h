#pragma once

// Whole files, and the folders that they lie in.

#include <filesystem>
#include <string>
#include <vector>

#include "core/file.h"

namespace trimtab {

using Path = std::filesystem::path;

std::string read_file(const Path& path);
/// These two replace the file, make its folder if need be, and return once it is on disk.
void write_file(const Path& path, std::string_view content);
void write_copy(const Path& path, const File& source);
/// Returns once a file, or the names in a folder, are on disk.
void sync_path(const Path& path);

/// Sorted. Only the last part of the pattern may have wildcards.
std::vector<Path> glob(const Path& folder, const Path& pattern);
/// False also where the path is out of reach.
bool is_present(const Path& path);
bool is_folder(const Path& path);
bool is_writable_folder(const Path& path);
/// The path itself, or else the closest folder above it that exists.
Path nearest_existing(const Path& path);
bool is_same_place(const Path& a, const Path& b);
std::int64_t free_bytes(const Path& folder);

}  // namespace trimtab
