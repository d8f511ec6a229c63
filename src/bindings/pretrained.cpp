// A model with its adapter, and saving one without a run.

#include "bindings/bindings.h"
#include "fit/choices.h"
#include "run/export.h"

namespace trimtab {
namespace {

template <class Struct, class Function>
void def_catchable(nb::class_<Struct>& type, const char* name, Function Struct::* member) {
  type.def_prop_rw(
      name, [member](const Struct& self) { return self.*member; },
      [member](Struct& self, Function function) { self.*member = catchable(std::move(function)); });
}

void bind_files(nb::module_& module) {
  auto model = nb::class_<ModelFiles>(module, "ModelFiles")
                   .def(nb::init<>())
                   .def_rw("name", &ModelFiles::name)
                   .def_rw("commit", &ModelFiles::commit)
                   .def_rw("folder", &ModelFiles::folder)
                   .def_rw("config", &ModelFiles::config)
                   .def_rw("generation", &ModelFiles::generation, nb::arg().none());
  def_catchable(model, "weights", &ModelFiles::weights);

  auto origin = nb::class_<Origin>(module, "Origin")
                    .def(nb::init<std::optional<std::string>, std::optional<std::string>>());
  def_catchable(origin, "open", &Origin::open);

  nb::class_<AdapterFiles>(module, "AdapterFiles")
      .def(nb::init<>())
      .def_rw("name", &AdapterFiles::name)
      .def_rw("folder", &AdapterFiles::folder)
      .def_rw("config", &AdapterFiles::config)
      .def_rw("weights", &AdapterFiles::weights)
      .def_rw("generation", &AdapterFiles::generation, nb::arg().none())
      .def_rw("settings", &AdapterFiles::settings)
      .def_rw("bases", &AdapterFiles::bases);
}

void bind_method(nb::module_& module) {
  auto rules = nb::class_<NameRules>(module, "NameRules").def_rw("intended", &NameRules::intended);
  def_catchable(rules, "first_matches", &NameRules::first_matches);

  nb::class_<LoraRequest>(module, "LoraRequest")
      .def_rw("settings", &LoraRequest::settings)
      .def_rw("given", &LoraRequest::given)
      .def_rw("rules", &LoraRequest::rules);
  nb::class_<AddedTokens>(module, "AddedTokens")
      .def_rw("ids", &AddedTokens::ids)
      .def_rw("size", &AddedTokens::size)
      .def_rw("without_ids", &AddedTokens::without_ids);
  nb::class_<Method>(module, "Method")
      .def(nb::init<>())
      .def_rw("frozen", &Method::frozen)
      .def_rw("use_peft", &Method::use_peft)
      .def_rw("lora", &Method::lora)
      .def_rw("load_in_4bit", &Method::load_in_4bit)
      .def_rw("nested_quant", &Method::nested_quant)
      .def_rw("fp4", &Method::fp4)
      .def_rw("dtype", &Method::dtype)
      .def_rw("noise", &Method::noise)
      .def_rw("balance", &Method::balance)
      .def_rw("dropout", &Method::dropout)
      .def_rw("scores", &Method::scores)
      .def_rw("tokens", &Method::tokens);
}

}  // namespace

void bind_pretrained(nb::module_& module) {
  bind_files(module);
  bind_method(module);

  nb::class_<Pretrained>(module, "Pretrained")
      .def(nb::init<ModelFiles, std::optional<AdapterFiles>, Method, std::optional<Origin>,
                    Console>(),
           kUnlocked)
      .def_prop_ro("vocabulary", &Pretrained::vocabulary)
      .def("require_fits_origin", &Pretrained::require_fits_origin, kUnlocked)
      .def("require_divisible", [](const Pretrained& model, int tensor_ranks, int ranks_per_node) {
        require_divisible(model.stored().architecture, tensor_ranks, ranks_per_node);
      });

  nb::class_<SaveSettings>(module, "SaveSettings")
      .def(nb::init<>())
      .def_rw("dtype", &SaveSettings::dtype)
      .def_rw("shard_bytes", &SaveSettings::shard_bytes)
      .def_rw("seed", &SaveSettings::seed)
      .def_rw("use_cache", &SaveSettings::use_cache)
      .def_rw("tokenizer", &SaveSettings::tokenizer)
      .def_rw("stop_ids", &SaveSettings::stop_ids)
      .def_rw("pad_id", &SaveSettings::pad_id)
      .def_rw("of_rows", &SaveSettings::of_rows);

  module.def("export_saved_run", export_saved_run, kUnlocked);
  module.def("export_merge", export_merge, kUnlocked);
  module.def("copy_result", copy_result, kUnlocked);
}

}  // namespace trimtab
