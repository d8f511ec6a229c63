#include "compile/job.h"

#include <utility>

#include "compile/parameter_store.h"
#include "memory/overlap_checker.h"
#include "memory/planner.h"
#include "model/decoder.h"
#include "program/verifier.h"

namespace trimtab {
namespace {

/// Emits the segments of each phase.
class Compiler {
 public:
  explicit Compiler(Job& job)
      : job_(job), builder_(job.settings.target), store_(builder_, job.model, job.settings) {}

  Program compile() && {
    load();
    train();
    evaluate();
    save();
    return std::move(builder_).finish();
  }

 private:
  /// A number that is summed over a step, cleared here.
  View accumulator(const char* name) {
    const View view = builder_.add_buffer({.name = name,
                                           .dtype = DType::F64,
                                           .width = 1,
                                           .purpose = Purpose::Scratch,
                                           .scope = Scope::Step});
    builder_.emit(OpKind::Zero, {view});
    return view;
  }

  Pass begin_pass(bool training) {
    return {builder_,
            store_,
            job_.model,
            job_.settings.compute_dtype,
            job_.settings.longest_row,
            training,
            feed_inputs(builder_, job_.model.architecture, job_.choices.micro_batch_tokens)};
  }

  void load() {
    job_.segments.load = builder_.begin_segment(Phase::Load, "weights");
    for (const ParameterGroup& group : store_.groups()) {
      for (const ParameterId id : group.members)
        builder_.emit(OpKind::Load, {store_.master(id)}, TransferAttrs{id});
      if (group.copy) builder_.emit(OpKind::Convert, {group.master, group.copy});
      if (!group.trainable) continue;
      builder_.emit(OpKind::Zero, {group.mean});
      builder_.emit(OpKind::Zero, {group.variance});
    }
  }

  void train() {
    std::vector<ParameterGroup> groups = store_.groups();
    std::erase_if(groups, [](const ParameterGroup& group) { return !group.trainable; });

    job_.segments.begin = builder_.begin_segment(Phase::Train, "begin");
    const View loss_sum = accumulator("loss_sum");
    const View squares = accumulator("gradient_squares");
    for (const ParameterGroup& group : groups) builder_.emit(OpKind::Zero, {group.gradient});

    job_.segments.micro_batch = builder_.begin_segment(Phase::Train, "micro_batch");
    forward_and_backward(loss_sum);

    job_.segments.reduce = builder_.begin_segment(Phase::Train, "reduce");
    for (const ParameterGroup& group : groups) {
      builder_.emit(OpKind::Sum, {group.gradient, squares}, SumAttrs{.squares = true});
    }
    builder_.emit(OpKind::Fetch, {loss_sum}, FetchAttrs{Result::LossSum});
    builder_.emit(OpKind::Fetch, {squares}, FetchAttrs{Result::GradientSquares});

    job_.segments.update = builder_.begin_segment(Phase::Train, "update");
    for (const ParameterGroup& group : groups) {
      AdamSettings adam = job_.settings.adam;
      if (!group.matrices) adam.weight_decay = 0;
      builder_.emit(OpKind::AdamW,
                    {group.master, group.gradient, group.mean, group.variance, group.copy}, adam);
    }
  }

  void forward_and_backward(const View& loss_sum) {
    Pass pass = begin_pass(/*training=*/true);
    const std::vector<DecoderLayer>& layers = job_.model.layers;
    std::vector<LayerActivations> saved;
    View x = embedding_forward(pass);
    for (const DecoderLayer& layer : layers)
      x = saved.emplace_back(layer_forward(pass, layer, x)).out.y;

    View dx = head_loss(pass, x, loss_sum);
    for (std::size_t i = layers.size(); i-- > 0;) {
      // The lowest layers are the ones recomputed: by their turn, those above have freed their
      // activations. Nothing then reads the first forward's, so they are released at once.
      if (std::cmp_less(i, job_.choices.recomputed_layers))
        saved[i] = layer_forward(pass, layers[i], saved[i].x);
      dx = layer_backward(pass, layers[i], saved[i], dx);
    }
    embedding_backward(pass, dx);
  }

  void evaluate() {
    job_.segments.eval_begin = builder_.begin_segment(Phase::Eval, "begin");
    const View loss_sum = accumulator("eval_loss_sum");

    job_.segments.eval_micro_batch = builder_.begin_segment(Phase::Eval, "micro_batch");
    Pass pass = begin_pass(/*training=*/false);
    View x = embedding_forward(pass);
    for (const DecoderLayer& layer : job_.model.layers) x = layer_forward(pass, layer, x).out.y;
    head_loss(pass, x, loss_sum);

    job_.segments.eval_reduce = builder_.begin_segment(Phase::Eval, "reduce");
    builder_.emit(OpKind::Fetch, {loss_sum}, FetchAttrs{Result::LossSum});
  }

  void save() {
    job_.segments.save = builder_.begin_segment(Phase::Save, "weights");
    for (ParameterId id = 0; index_of(id) < job_.model.parameters.size(); ++id) {
      if (job_.model.parameter(id).trainable)
        builder_.emit(OpKind::Store, {store_.master(id)}, TransferAttrs{id});
    }
  }

  Job& job_;
  Builder builder_;
  ParameterStore store_;
};

}  // namespace

Job compile_job(const JobSettings& settings, const Choices& choices) {
  Job job{settings, choices, build_model(settings.model), {}, {}, {}};
  job.program = Compiler(job).compile();
  verify(job.program);
  job.plan = plan_memory(job.program);
  check_overlaps(job.program, job.plan);
  return job;
}

}  // namespace trimtab
