#include "compile/job.h"

#include <algorithm>
#include <utility>

#include "compile/state_ops.h"
#include "compile/transfers.h"
#include "compile/weight_schedule.h"
#include "core/text.h"
#include "memory/overlap_checker.h"
#include "memory/planner.h"
#include "memory/race_checker.h"
#include "model/cache.h"
#include "model/decoder.h"
#include "model/embedding.h"
#include "model/head.h"
#include "model/layer_inputs.h"
#include "model/router.h"
#include "ops/kinds/host.h"
#include "ops/kinds/zero.h"
#include "program/verifier.h"
#include "trimtab/error.h"

namespace trimtab {
namespace {

DeviceMesh mesh_of(const Job& job) {
  const Mesh& mesh = job.settings.distribution.mesh;
  return {mesh, job.model.architecture.kv_copies(mesh.tensor_ranks)};
}

/// A GPU needs an idle copy stream for it, and room for a second matrix, which a job that
/// recomputes has not.
bool decodes_ahead(const Job& job, const Program& program) {
  const Layout layout = layout_of(job.settings.distribution);
  return !program.host_reaches_device() && job.choices.recomputed_layers == 0 &&
         layout.weights.resident() && layout.gradients.arena == Arena::Device;
}

/// Emits the segments of each phase.
class Compiler {
 public:
  explicit Compiler(Job& job)
      : job_(job),
        builder_(job.settings.target, mesh_of(job), job.settings.simulates_gpu),
        store_(builder_, job.model, job.settings, job.optimizer->slots()),
        state_(builder_, store_, *job.optimizer),
        weights_(builder_, job.model, store_, job.settings.compute_dtype,
                 decodes_ahead(job, builder_.program())) {}

  [[nodiscard]] Program state() const { return builder_.program(); }

  Program compile() && {
    job_.segments.load = builder_.begin_segment(Phase::Load, "weights");
    state_.load();
    if (!job_.settings.model.frozen) train();
    evaluate();
    if (job_.settings.cache.slots > 0) generate();
    job_.segments.save = builder_.begin_segment(Phase::Save, "weights");
    state_.save_weights();
    job_.segments.save_optimizer = builder_.begin_segment(Phase::Save, "optimizer");
    state_.save_slots();
    return std::move(builder_).finish();
  }

 private:
  /// Numbers that are summed over a step and the ranks, cleared here.
  View accumulators(const char* name, int64_t count, DType dtype = DType::F64) {
    const View view = builder_.add_buffer({.name = name,
                                           .dtype = dtype,
                                           .width = count,
                                           .purpose = Purpose::Scratch,
                                           .scope = Scope::Step});
    builder_.emit<ops::Zero>({.out = view});
    return view;
  }

  /// Summed over all ranks, where the host can read them.
  View summed(const View& sums) {
    builder_.all_reduce(sums, Axis::World);
    const View near = stand_in(builder_, sums, builder_.program().io_arena());
    copy(builder_, sums, near, Stream::Compute);
    return near;
  }

  /// The sums are the first results, in their order.
  void fetch_results(const View& sums) {
    const View near = summed(sums);
    for (int64_t i = 0; i < near.cols; ++i)
      builder_.emit<ops::Fetch>({.value = near.piece(i, 1, 1)}, {static_cast<Result>(i)});
  }

  static View result_in(const View& sums, Result result) {
    return sums.piece(static_cast<int64_t>(result), 1, 1);
  }
  static LossSums loss_sums(const View& sums) {
    return {result_in(sums, Result::LossSum), result_in(sums, Result::HitSum)};
  }

  Pass begin_pass(bool training) {
    return {builder_,
            weights_,
            job_.model,
            job_.settings.compute_dtype,
            std::min(job_.settings.longest_sequence(), job_.choices.micro_batch_tokens),
            training,
            feed_inputs(
                builder_,
                round_up(job_.choices.micro_batch_tokens, job_.model.partition.token_multiple()),
                job_.settings.objective.of_pairs())};
  }

  void train() {
    job_.segments.begin = builder_.begin_segment(Phase::Train, "begin");
    const int64_t experts = job_.model.routed_layers * job_.model.architecture.experts.count;
    const View sums = accumulators("sums", kSums);
    const View loads = experts > 0 ? accumulators("expert_loads", experts, DType::F32) : View{};
    state_.clear_gradients();
    job_.segments.tiles = emit_tiles(builder_, weights_, job_, /*training=*/true,
                                     {loss_sums(sums), result_in(sums, Result::BalanceSum), loads});

    job_.segments.micro_batch = builder_.begin_segment(Phase::Train, "micro_batch");
    forward_and_backward(sums, loads, /*reducing=*/false);

    job_.segments.last_micro_batch = job_.segments.micro_batch;
    if (builder_.program().mesh.size(Axis::Data) > 1 &&
        layout_of(job_.settings.distribution).gradients.resident()) {
      job_.segments.last_micro_batch = builder_.begin_segment(Phase::Train, "last_micro_batch");
      forward_and_backward(sums, loads, /*reducing=*/true);
    }

    job_.segments.reduce = builder_.begin_segment(Phase::Train, "reduce");
    state_.reduce_resident_gradients(0);
    state_.reduce_partial_gradients();
    state_.sum_squares(result_in(sums, Result::GradientSquares));
    fetch_results(sums);
    if (loads) builder_.emit<ops::Fetch>({.value = summed(loads)}, {Result::ExpertLoads});

    job_.segments.update = builder_.begin_segment(Phase::Train, "update");
    state_.update();
  }

  /// With `reducing`, each layer's gradient is summed over the ranks while the next one computes.
  void forward_and_backward(const View& sums, const View& loads, bool reducing) {
    Pass pass = begin_pass(/*training=*/true);
    begin_routing(pass, loads);
    const std::vector<DecoderLayer>& layers = job_.model.layers;
    // The lowest layers are the ones recomputed: by their turn, those above have freed their
    // activations. Nothing then reads the first forward's, so they are released at once.
    const auto recomputed = [&](std::size_t i) {
      return std::cmp_less(i, job_.choices.recomputed_layers);
    };
    std::vector<View> inputs;
    std::vector<LayerActivations> saved;
    View x = embedding_forward(pass);
    const auto through_layer_inputs = layer_inputs_forward(pass, x);
    for (std::size_t i = 0; i < layers.size(); ++i) {
      weights_.end_layer();
      // The top layer's input would have to come back before it had left.
      const bool offloaded =
          job_.settings.distribution.offload_activations && recomputed(i) && i + 1 < layers.size();
      inputs.push_back(
          offloaded ? buffer_like(builder_, x, activations_of(job_.settings.distribution)) : x);
      copy(builder_, x, inputs.back(), Stream::Copy);
      x = saved.emplace_back(layer_forward(pass, layers[i], x)).y;
    }
    weights_.end_layer();

    end_routing(pass, result_in(sums, Result::BalanceSum));
    View dx = job_.objective->emit_loss(pass, x, loss_sums(sums));
    for (std::size_t i = layers.size(); i-- > 0;) {
      if (reducing) state_.reduce_resident_gradients(layers[i].block + 1);
      weights_.end_layer();
      if (recomputed(i))
        saved[i] = layer_forward(pass, layers[i], fetch(builder_, inputs[i], Arena::Device));
      dx = layer_backward(pass, layers[i], saved[i], dx);
    }
    weights_.end_layer();
    embedding_backward(pass, through_layer_inputs(dx));
    weights_.end_layer();
  }

  /// Returns the residual stream after the last layer.
  View forward(Pass& pass) {
    View x = embedding_forward(pass);
    layer_inputs_forward(pass, x);
    for (const DecoderLayer& layer : job_.model.layers) {
      weights_.end_layer();
      x = layer_forward(pass, layer, x).y;
    }
    weights_.end_layer();
    return x;
  }

  void generate() {
    job_.segments.generate_begin = builder_.begin_segment(Phase::Generate, "begin");
    job_.segments.generate = builder_.begin_segment(Phase::Generate, "tokens");
    const CacheSize size = job_.settings.cache;
    const int multiple = job_.model.partition.token_multiple();
    Pass pass{builder_,           weights_, job_.model, job_.settings.compute_dtype, size.length,
              /*training=*/false, {}};
    feed_cache_inputs(pass, size, round_up(job_.generated_tokens(), multiple));
    fetch_result(builder_, whole_logits(pass, forward(pass)), Result::Logits);
    weights_.end_layer();
  }

  void evaluate() {
    job_.segments.eval_begin = builder_.begin_segment(Phase::Eval, "begin");
    const View sums = accumulators("eval_sums", kSums);
    job_.segments.eval_tiles =
        emit_tiles(builder_, weights_, job_, /*training=*/false, {loss_sums(sums)});

    job_.segments.eval_micro_batch = builder_.begin_segment(Phase::Eval, "micro_batch");
    Pass pass = begin_pass(/*training=*/false);
    job_.objective->emit_loss(pass, forward(pass), loss_sums(sums));
    weights_.end_layer();

    job_.segments.eval_reduce = builder_.begin_segment(Phase::Eval, "reduce");
    fetch_results(sums);
  }

  Job& job_;
  Builder builder_;
  ParameterStore store_;
  StateOps state_;
  WeightSchedule weights_;
};

/// The most elements in a slice of experts, unless a layer would then have very many.
constexpr int64_t kExpertSlice = 128 * 1024 * 1024;

/// Experts that are not resident come in slices, each while the one before it is used. Those that
/// are quantised on loading are sliced too, as that holds a slice's scales on the host.
int64_t expert_slices(const JobSettings& settings, const Architecture& a) {
  const Distribution& distribution = settings.distribution;
  const Layout layout = layout_of(distribution, /*of_experts=*/true);
  const bool quantised = settings.model.quantisation != Quantisation::None;
  if (layout.weights.resident() && layout.gradients.resident() && !quantised) return 1;
  const int64_t own = a.layer_weights() / DeviceMesh{distribution.mesh}.expert_parts();
  return std::max(distribution.vocabulary_slices.value_or(1),
                  std::min<int64_t>(ceil_div(2 * own / 3, kExpertSlice), quantised ? 32 : 8));
}

/// Slices cost a second pass over the head, so they are used only where it is not resident, and
/// are no smaller than a layer, nor than a size that any device has room for.
int64_t vocabulary_slices(const JobSettings& settings, const Architecture& a) {
  constexpr int64_t kSmallSlice = 32 * 1024 * 1024;
  if (settings.distribution.vocabulary_slices) return *settings.distribution.vocabulary_slices;
  const Layout layout = layout_of(settings.distribution);
  const bool head_trains = (settings.model.lora.empty() || !settings.model.saved_modules.empty()) &&
                           !settings.model.frozen;
  if (layout.weights.resident() && (layout.gradients.resident() || !head_trains)) return 1;
  const int64_t ranks = settings.distribution.mesh.tensor_ranks;
  const int64_t layer =
      a.experts.count > 0 ? std::min(a.layer_weights(), kExpertSlice * ranks) : a.layer_weights();
  return ceil_div(a.vocabulary * a.hidden, std::max(layer, kSmallSlice * ranks));
}

Job without_program(const JobSettings& settings, const Choices& choices) {
  const Distribution& distribution = settings.distribution;
  layout_of(distribution);  // refuses a mesh that cannot be
  const Architecture a = read_architecture(settings.model.config);
  const Partition partition{distribution.mesh.tensor_ranks, distribution.sequence_parallel,
                            vocabulary_slices(settings, a), distribution.mesh.expert_ranks,
                            expert_slices(settings, a)};
  Job job{.settings = settings,
          .choices = choices,
          .model = build_model(settings.model, partition),
          .objective = objective_of(settings.objective),
          .optimizer = adamw(settings.adam)};
  const int64_t most = job.model.architecture.positions;
  if (most > 0) job.settings.cache.length = std::min(settings.cache.length, most);
  if (0 < most && most < settings.longest_sequence()) {
    throw InputError(cat("a row has ", settings.longest_sequence(),
                         " tokens, but the model has learned ", most,
                         " positions; set max_length to that or less"));
  }
  return job;
}

}  // namespace

int64_t Job::generated_tokens() const {
  const int64_t usual = settings.target.device == Device::Cpu ? 256 : 2048;
  const auto [slots, length] = settings.cache;
  return std::clamp(std::min(usual, settings.micro_batch_tokens.value_or(usual)), slots,
                    slots * length);
}

Job draft_state(const JobSettings& settings, bool tiles) {
  Job job = without_program(settings, {settings.longest_row});
  job.program = Compiler(job).state();
  if (tiles && !settings.model.frozen) {
    const Architecture& a = job.model.architecture;
    const int ranks =
        settings.distribution.mesh.context_ranks * job.model.partition.token_multiple();
    job.program.buffers.push_back({.dtype = settings.compute_dtype,
                                   .width = settings.longest_row / ranks * a.hidden * a.layers,
                                   .scope = Scope::Run,
                                   .arena = activations_of(settings.distribution)});
  }
  return job;
}

Job draft_job(const JobSettings& settings, const Choices& choices) {
  Job job = without_program(settings, choices);
  job.program = Compiler(job).compile();
  return job;
}

Job compile_job(const JobSettings& settings, const Choices& choices) {
  Job job = draft_job(settings, choices);
  verify(job.program);
  job.plan = plan_memory(job.program);
  check_overlaps(job.program, job.plan);
  check_races(job.program, job.plan);
  return job;
}

}  // namespace trimtab
