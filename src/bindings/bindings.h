#pragma once

// python/trimtab/_engine.pyi states the types of what these define.

#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

namespace trimtab {

/// Long calls let go of the interpreter, so that the progress bar and the ranks' heartbeats go on.
inline const nanobind::call_guard<nanobind::gil_scoped_release> kUnlocked;

void bind_settings(nanobind::module_& module);
void bind_planning(nanobind::module_& module);
void bind_timeline(nanobind::module_& module);
void bind_fitting(nanobind::module_& module);
void bind_machine(nanobind::module_& module);
void bind_files(nanobind::module_& module);
void bind_training(nanobind::module_& module);

}  // namespace trimtab
