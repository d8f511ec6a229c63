// Between Python's values and the engine's JSON.

#include "bindings/bindings.h"

namespace trimtab {
namespace {

std::string text_of(nb::handle value) {
  const auto bytes = nb::cast<nb::bytes>(value.attr("encode")("utf-8", "backslashreplace"));
  return {bytes.c_str(), bytes.size()};
}

nb::object str_of(const std::string& text) {
  return nb::steal(PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "replace"));
}

}  // namespace

// NOLINTBEGIN(misc-no-recursion): Python's own parsers have limited the depth
Json from_python(nb::handle value) {
  if (value.is_none()) return {};
  if (nb::isinstance<nb::bool_>(value)) return nb::cast<bool>(value);
  if (nb::isinstance<nb::str>(value)) return text_of(value);
  if (nb::isinstance<nb::int_>(value)) {
    if (std::int64_t number = 0; nb::try_cast(value, number)) return number;
    if (std::uint64_t number = 0; nb::try_cast(value, number)) return number;
  }
  if (nb::isinstance<nb::int_>(value) || nb::isinstance<nb::float_>(value))
    return nb::cast<double>(value);
  if (nb::isinstance<nb::dict>(value)) {
    Json object = Json::object();
    object.get_ref<Json::object_t&>().reserve(nb::len(value));
    for (const auto [key, part] : nb::borrow<nb::dict>(value))
      append(object, text_of(nb::str(key)), from_python(part));
    return object;
  }
  Json list = Json::array();
  for (const nb::handle part : value) list.push_back(from_python(part));
  return list;
}

nb::object to_python(const Json& value) {
  if (value.is_object()) {
    nb::dict object;
    for (const auto& [key, part] : value.items()) object[str_of(key)] = to_python(part);
    return object;
  }
  if (value.is_array()) {
    nb::list list;
    for (const Json& part : value) list.append(to_python(part));
    return list;
  }
  if (value.is_string()) return str_of(value.get_ref<const std::string&>());
  if (value.is_boolean()) return nb::bool_(value.get<bool>());
  if (value.is_number_unsigned()) return nb::int_(value.get<std::uint64_t>());
  if (value.is_number_integer()) return nb::int_(value.get<std::int64_t>());
  if (value.is_number()) return nb::float_(value.get<double>());
  return nb::none();
}
// NOLINTEND(misc-no-recursion)

}  // namespace trimtab
