#include "memory/timeline.h"

#include "bindings/bindings.h"
#include "compile/job.h"

namespace trimtab {
namespace {

std::map<std::string_view, std::vector<int64_t>> by_purpose(const Stretch& stretch) {
  std::map<std::string_view, std::vector<int64_t>> series;
  for (const PurposeBytes& point : stretch.contents) {
    for (std::size_t i = 0; i < kPurposes; ++i)
      series[name_of(static_cast<Purpose>(i))].push_back(point[i]);
  }
  return series;
}

}  // namespace

void bind_timeline(nanobind::module_& module) {
  nanobind::class_<Stretch>(module, "Stretch")
      .def_ro("segment", &Stretch::segment)
      .def_ro("name", &Stretch::name)
      .def_ro("ops", &Stretch::ops)
      .def_ro("first_ops", &Stretch::first_ops)
      .def_prop_ro("bytes", by_purpose);

  module.def("step_timeline",
             [](const Job& job, int64_t points) { return step_timeline(job.program, points); });
}

}  // namespace trimtab
