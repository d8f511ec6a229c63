#include <c10/util/Exception.h>

#include <cstring>

#include "bindings/bindings.h"
#include "runtime/library_errors.h"
#include "trimtab/error.h"

namespace {

namespace nb = nanobind;

/// Raises the class of that name in trimtab.errors, so that Python has one family of errors.
void raise(const char* name, const std::exception& error) {
  const nb::object type = nb::module_::import_("trimtab.errors").attr(name);
  const auto length = static_cast<Py_ssize_t>(std::strlen(error.what()));
  const nb::object message = nb::steal(PyUnicode_DecodeUTF8(error.what(), length, "replace"));
  PyErr_SetObject(type.ptr(), message.ptr());
}

/// CUDA's own errors can come from any call that touches the GPU.
[[noreturn]] void rethrow_as_engines(const std::exception_ptr& thrown) {
  try {
    std::rethrow_exception(thrown);
  } catch (const c10::Error& error) {
    trimtab::refuse_full_gpu(error.what_without_backtrace());
    const std::string cause = trimtab::cause_of(error.what_without_backtrace());
    if (cause.starts_with("CUDA error")) throw trimtab::Error(cause);
    throw;
  }
}

void translate(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    rethrow_as_engines(thrown);
  } catch (const trimtab::DamagedCheckpoint& error) {
    raise("DamagedCheckpointError", error);
  } catch (const trimtab::InputError& error) {
    raise("InputError", error);
  } catch (const trimtab::OutOfMemory& error) {
    raise("DoesNotFitError", error);
  } catch (const trimtab::CommunicationError& error) {
    raise("CommunicationError", error);
  } catch (const trimtab::Error& error) {
    raise("TrimtabError", error);
  }
}

}  // namespace

NB_MODULE(_engine, module) {
  // A run that ends in an error leaves objects in its traceback; that is no leak to report.
  nb::set_leak_warnings(false);
  nb::register_exception_translator(translate);
  trimtab::bind_settings(module);
  trimtab::bind_planning(module);
  trimtab::bind_timeline(module);
  trimtab::bind_fitting(module);
  trimtab::bind_machine(module);
  trimtab::bind_files(module);
  trimtab::bind_training(module);
}
