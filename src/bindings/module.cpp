#include "bindings/bindings.h"
#include "train/errors.h"
#include "train/team.h"
#include "trimtab/error.h"

namespace trimtab {
namespace {

nb::object error_class(const char* name) {
  return nb::module_::import_("trimtab.errors").attr(name);
}

/// Raises the class of that name in trimtab.errors, so that Python has one family of errors.
void raise(const char* name, const std::exception& error) {
  const nb::object type = error_class(name);
  const nb::object raised = type(to_python(error.what()));
  raised.attr("of_all_ranks") = dynamic_cast<const OfAllRanks*>(&error) != nullptr;
  PyErr_SetObject(type.ptr(), raised.ptr());
}

void translate(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    as_engines_errors([&] { std::rethrow_exception(thrown); });
  } catch (const DamagedCheckpoint& error) {
    raise("DamagedCheckpointError", error);
  } catch (const InputError& error) {
    raise("InputError", error);
  } catch (const OutOfMemory& error) {
    raise("DoesNotFitError", error);
  } catch (const CommunicationError& error) {
    raise("CommunicationError", error);
  } catch (const Error& error) {
    raise("TrimtabError", error);
  }
}

}  // namespace

void rethrow_for_engine(const nb::python_error& error) {
  const nb::gil_scoped_acquire locked;
  if (!error.matches(error_class("InputError"))) throw;
  throw InputError(from_python(nb::str(error.value())).get<std::string>());
}

}  // namespace trimtab

NB_MODULE(_engine, module) {
  // A run that ends in an error leaves objects in its traceback; that is no leak to report.
  nanobind::set_leak_warnings(false);
  nanobind::register_exception_translator(trimtab::translate);
  trimtab::bind_settings(module);
  trimtab::bind_machine(module);
  trimtab::bind_pretrained(module);
  trimtab::bind_planning(module);
  trimtab::bind_run(module);
}
