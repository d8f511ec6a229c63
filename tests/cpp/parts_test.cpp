// Families, mixers, the optimizer and the mesh, through their interfaces.

#include <doctest/doctest.h>

#include <algorithm>

#include "model/families/transformer.h"
#include "model/family.h"
#include "ops/kinds/activation.h"
#include "ops/kinds/attention.h"
#include "support.h"

namespace trimtab::test {
namespace {

/// Three layers: an MLP alone, attention alone, and attention with two MLPs side by side.
Architecture describe_mixed(const ConfigReader& config) {
  Transformer t = read_llama(config);
  Architecture a = t.assemble();
  t.mlp.names = {"side.gate", "side.up", "side.down"};
  t.mlp.intermediate = 3;
  a.layer_specs[0].erase(a.layer_specs[0].begin());
  a.layer_specs[1].pop_back();
  a.layer_specs[2].push_back({"side_norm", std::make_shared<MlpSpec>(t.mlp), /*parallel=*/true});
  return a;
}

const RegisteredFamily kMixed({"mixed", "MixedForCausalLM", describe_mixed});

JobSettings mixed_job() {
  JobSettings settings = small_job();
  settings.model.config = R"({"model_type": "mixed", "vocab_size": 1000, "hidden_size": 96,
    "intermediate_size": 200, "num_hidden_layers": 3, "num_attention_heads": 6,
    "num_key_value_heads": 2})";
  return settings;
}

TEST_CASE("layers that differ compile on any layout") {
  for (const Distribution& distribution :
       {Distribution{},
        Distribution{.mesh = {4, 4, 2}, .zero_stage = 3, .sequence_parallel = true}}) {
    JobSettings settings = mixed_job();
    settings.distribution = distribution;
    const Job job = compile_job(settings, {256, 2});
    const std::vector<Op>& ops = job.program.segments[job.segments.micro_batch].ops;
    CHECK(std::ranges::count_if(ops, is<ops::AttentionBackward>) == 2);
    CHECK(std::ranges::count_if(ops, is<ops::ActivateBackward>) == 3);
  }
}

TEST_CASE("a model's cost and its possible cuts follow from all of its mixers") {
  const Model model = build_model(mixed_job().model);
  const Architecture& a = model.architecture;
  int64_t weights = 0;
  for (const Parameter& parameter : model.parameters) {
    if (parameter.is_matrix() && parameter.name.starts_with("model.layers."))
      weights += parameter.size();
  }
  CHECK(a.cost().weights == weights);
  CHECK(a.layer_weights() == 96 * (2 * (6 + 2) * 16 + 3 * 200 + 3 * 3));
  CHECK(a.divides_among(2));
  CHECK_FALSE(a.divides_among(6));  // attention would, but the narrow MLP has too few channels
}

TEST_CASE("the plan holds the state that the optimizer declares") {
  const Job job = compile_job(small_job(), {256, 0});
  int64_t trained = 0;
  for (const Parameter& parameter : job.model.parameters) trained += parameter.size();
  int64_t planned = 0;
  for (const Buffer& buffer : job.program.buffers)
    planned += buffer.purpose == Purpose::Optimizer ? buffer.bytes() : 0;
  CHECK(job.optimizer->slots().size() == 2);
  CHECK(planned == 8 * trained);
}

TEST_CASE("a rank has a place along each axis of the mesh") {
  const DeviceMesh mesh{{.ranks = 24, .ranks_per_node = 8, .tensor_ranks = 4}, /*kv_copies=*/2};
  struct Expected {
    Axis axis;
    int size;
    int in_node;
    int index;
  };
  for (const auto& [axis, size, in_node, index] : {Expected{Axis::Data, 6, 2, 4},
                                                   {Axis::Tensor, 4, 4, 3},
                                                   {Axis::KeyValue, 2, 2, 1},
                                                   {Axis::World, 24, 8, 19}}) {
    CHECK(mesh.size(axis) == size);
    CHECK(mesh.size_in_node(axis) == in_node);
    CHECK(mesh.index(axis, 19) == index);
    CHECK(mesh.index(axis, 19 - mesh.stride(axis)) == index - 1);
  }
  CHECK(mesh.node_of(19) == 2);
}

}  // namespace
}  // namespace trimtab::test
