#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

#include "core/json.h"

namespace trimtab {

namespace nb = nanobind;

/// Long calls let go of the interpreter, so that the progress bar and the ranks' heartbeats go on.
inline const nb::call_guard<nb::gil_scoped_release> kUnlocked;

void bind_settings(nb::module_& module);
void bind_machine(nb::module_& module);
void bind_pretrained(nb::module_& module);
void bind_planning(nb::module_& module);
void bind_run(nb::module_& module);

Json from_python(nb::handle value);
nb::object to_python(const Json& value);

/// Rethrows Python's InputError as the engine's, and anything else as it is.
[[noreturn]] void rethrow_for_engine(const nb::python_error& error);

/// For a function of Python's whose InputError the engine has to catch.
template <class Result, class... Arguments>
std::function<Result(Arguments...)> catchable(std::function<Result(Arguments...)> function) {
  return [function = std::move(function)](Arguments... arguments) {
    try {
      return function(arguments...);
    } catch (const nb::python_error& error) {
      rethrow_for_engine(error);
    }
  };
}

}  // namespace trimtab

template <>
struct nanobind::detail::type_caster<trimtab::Json> {
  NB_TYPE_CASTER(trimtab::Json, const_name("typing.Any"))

  bool from_python(handle source, std::uint32_t /*flags*/, cleanup_list* /*cleanup*/) noexcept try {
    value = trimtab::from_python(source);
    return true;
  } catch (const std::exception&) {
    return false;
  }

  static handle from_cpp(const Value& json, rv_policy /*policy*/,
                         cleanup_list* /*cleanup*/) noexcept try {
    return trimtab::to_python(json).release();
  } catch (const std::exception&) {
    return {};
  }
};
