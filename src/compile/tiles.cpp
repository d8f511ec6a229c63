#include "compile/tiles.h"

#include "compile/job.h"
#include "compile/transfers.h"
#include "compile/weight_schedule.h"
#include "core/text.h"
#include "model/decoder.h"
#include "model/embedding.h"
#include "model/head.h"
#include "model/layer_inputs.h"
#include "model/long_row.h"
#include "model/router.h"
#include "ops/kinds/experts.h"
#include "ops/kinds/matmul.h"
#include "ops/kinds/sum.h"

namespace trimtab {
namespace {

TileShape shape_of(const Job& job) {
  TileShape shape{
      .tile = round_up(job.choices.micro_batch_tokens, job.model.partition.token_multiple()),
      .ranks = job.settings.distribution.mesh.context_ranks,
      .sequences = job.settings.objective.of_pairs() ? 2 : 1};
  shape.rounds = ceil_div(job.settings.longest_sequence(), shape.round());
  return shape;
}

class Emitter {
 public:
  Emitter(Builder& builder, WeightSchedule& weights, const Job& job, bool training,
          const TileSums& sums)
      : builder_(builder),
        weights_(weights),
        job_(job),
        sums_(sums),
        home_(activations_of(job.settings.distribution)),
        ids_{.shape = shape_of(job), .training = training},
        row_(builder, ids_.shape, home_ != Arena::Device) {
    const int shares = job.model.partition.token_multiple();
    stream_ = {ids_.shape.tile / shares, shares > 1 ? Symbol::TokenShare : Symbol::Tokens};
    const auto table = [&](const char* name, Extent rows, Arena arena) {
      return row_.table(name, job.settings.compute_dtype, rows,
                        stream_.capacity * job.model.architecture.hidden, /*cleared=*/false, arena);
    };
    streams_ = table("layer_inputs",
                     {ids_.slot(job.model.layers.size(), ids_.tiles()), Symbol::Stored}, home_);
    input_ = table("next_input", {1}, Arena::Device);
    output_ = table("last_output", {1}, Arena::Device);
    if (training) gradient_ = table("next_gradient", {1}, Arena::Device);
  }

  TileSegments emit() && {
    const std::vector<DecoderLayer>& layers = job_.model.layers;
    ids_.move = begin_segment("move");
    move(/*inputs=*/true, ids_.training);
    ids_.embedding = segment("embedding", [&](Pass& pass) { embedding(pass); });
    for (std::size_t i = 0; i < layers.size(); ++i)
      ids_.layers.push_back(
          {segment(cat("forward.", i), [&](Pass& pass) { forward(pass, layers[i]); })});
    if (balances()) balance();
    head();
    for (std::size_t i = layers.size(); ids_.training && i-- > 0;) {
      const std::size_t refill = segment(cat("refill.", i), [&](Pass& pass) {
        layer_forward(pass, layers[i], begin_layer(pass));
      });
      if (row_.carries()) ids_.layers[i].refill = refill;
      ids_.layers[i].backward = segment(
          cat("backward.", i), [&](Pass& pass) { backward(pass, layers[i]); }, /*fills=*/false);
    }
    if (ids_.training)
      ids_.embedding_backward =
          segment("embedding_backward", [&](Pass& pass) { back_to_words(pass); });
    ids_.begin = begin_segment("begin");
    row_.emit_clearing();
    ids_.shape = row_.shape();
    return std::move(ids_);
  }

 private:
  std::size_t begin_segment(const std::string& name) {
    return builder_.begin_segment(ids_.training ? Phase::Train : Phase::Eval, kTilePrefix + name);
  }

  std::size_t segment(const std::string& name, const auto& body, bool fills = true) {
    const std::size_t id = begin_segment(name);
    Pass pass{builder_,
              weights_,
              job_.model,
              job_.settings.compute_dtype,
              job_.settings.longest_sequence(),
              ids_.training,
              {}};
    row_.begin(pass, fills);
    body(pass);
    weights_.end_layer();
    weights_.end_layer();  // for gradients that arrive on the host a layer later
    return id;
  }

  void move(bool inputs, bool gradients) {
    if (inputs) copy(builder_, streams_.at(Start::NextInput, {1}), input_, Stream::Copy);
    if (gradients) copy(builder_, streams_.at(Start::NextGradient, {1}), gradient_, Stream::Copy);
    copy(builder_, output_, streams_.at(Start::LastOutput, {1}), Stream::Copy);
  }

  /// Between a flat buffer with room for a whole tile, and the tokens that this one has.
  View from_flat(const View& flat, Extent rows) {
    const View x = builder_.activation(builder_.program().buffer(flat.buffer).name + ".tile",
                                       flat.dtype, rows, flat.cols / rows.capacity);
    builder_.emit<ops::ResizeRows>({.in = flat.piece(0, rows.capacity, x.cols), .out = x});
    return x;
  }
  void to_flat(const View& x, const View& flat) {
    builder_.emit<ops::ResizeRows>({.in = x, .out = flat.piece(0, x.rows.capacity, x.cols)});
  }

  /// The tile's row in a table of what each layer takes from the embeddings, or of its gradient.
  View of_layers(const Pass& pass, const char* name) {
    const Architecture& a = job_.model.architecture;
    return row_
        .table(name, pass.dtype, {ids_.tiles(), Symbol::Stored},
               ids_.shape.tile * a.layers * a.layer_input_width, /*cleared=*/false, home_)
        .at(Start::Tile, {1});
  }
  View load(const Pass& pass, const char* name) {
    const View home = of_layers(pass, name);
    const View near = buffer_like(builder_, home, Arena::Device);
    prefetch(builder_, home, near, Stream::Copy);
    return from_flat(near, pass.inputs.ids.rows);
  }
  void store(const Pass& pass, const char* name, const View& x) {
    const View home = of_layers(pass, name);
    const View near = buffer_like(builder_, home, Arena::Device);
    to_flat(x, near);
    copy(builder_, near, home, Stream::Copy);
  }

  void embedding(Pass& pass) {
    move(/*inputs=*/false, /*gradients=*/false);
    const View x = embedding_forward(pass);
    layer_inputs_forward(pass, x);
    if (const View value = pass.layer_inputs.value) {
      store(pass, kPerLayer, value);
      if (ids_.training)
        store(pass, kPerLayerGradient, pass.filled(pass.beside(value, ".gradient")));
    }
    to_flat(x, output_);
  }

  /// Returns its input.
  View begin_layer(Pass& pass, bool gradients = false) {
    const View x = from_flat(input_, stream_);
    move(/*inputs=*/true, gradients);
    if (job_.model.layer_inputs) pass.layer_inputs = {load(pass, kPerLayer)};
    return x;
  }

  [[nodiscard]] bool balances() const {
    return sums_.loads && job_.model.architecture.experts.balance.value_or(0) > 0;
  }
  /// Over the sequence's tokens and routed layers, of what ops::Balance takes.
  View mean_of(const char* name) {
    return row_
        .table(name, DType::F32, {ids_.shape.sequences, Symbol::Stored},
               job_.model.architecture.experts.count, /*cleared=*/true)
        .at(Start::Sequence, {1});
  }

  void forward(Pass& pass, const DecoderLayer& layer) {
    const View x = begin_layer(pass);
    begin_routing(pass, sums_.loads);
    to_flat(layer_forward(pass, layer, x).y, output_);
    if (!balances()) return;
    for (const auto& [terms, mean] : {std::pair{pass.routing.chosen, mean_of("chosen")},
                                      {pass.routing.scores, mean_of("scores")}})
      builder_.emit<ops::Matmul>({.a = row_.shares(), .b = terms, .addend = mean, .out = mean},
                                 {.transpose_a = true});
  }

  /// Each rank of a context group has its own term of the scores, and so of the loss.
  void balance() {
    ids_.balance = begin_segment("balance");
    const View chosen = mean_of("chosen");
    const View loss = builder_.activation("balancing_loss", DType::F32, {1}, 1);
    builder_.all_reduce(chosen, Axis::Context);
    builder_.emit<ops::Matmul>({.a = chosen, .b = mean_of("scores"), .out = loss},
                               {.transpose_b = true, .alpha = static_cast<float>(chosen.cols)});
    builder_.emit<ops::Sum>({.in = loss, .total = sums_.balance}, {},
                            {.copies = job_.model.partition.tensor_ranks});
  }

  void head() {
    const bool weighs = job_.settings.objective.kind != ObjectiveKind::Sft;
    if (weighs) {
      ids_.values = segment("values", [&](Pass& pass) {
        const HeadResult head = head_forward(pass, begin_layer(pass), /*weighed=*/true);
        fetch_result(builder_, head.values, Result::TokenValues);
        if (head.hits) fetch_result(builder_, head.hits, Result::TokenHits);
      });
    }
    if (weighs && !ids_.training) return;
    ids_.head = segment("head", [&](Pass& pass) {
      const View x = begin_layer(pass);
      const View dx = weighs ? head_forward(pass, x, /*weighed=*/true)
                                   .backward(feed_weights(builder_, pass.inputs.labels.rows))
                             : job_.objective->emit_loss(pass, x, sums_.loss);
      if (dx) to_flat(dx, output_);
    });
  }

  void backward(Pass& pass, const DecoderLayer& layer) {
    const View dy = from_flat(gradient_, stream_);
    const View x = begin_layer(pass, /*gradients=*/true);
    if (balances()) {
      const View chosen = mean_of("chosen");
      const float weight = job_.model.architecture.experts.balance.value_or(0) /
                           static_cast<float>(job_.model.partition.tensor_ranks);
      pass.routing.dscores =
          builder_.activation("routers.dscores", DType::F32, pass.inputs.ids.rows, chosen.cols);
      builder_.emit<ops::Matmul>({.a = row_.shares(), .b = chosen, .out = pass.routing.dscores},
                                 {.alpha = weight * static_cast<float>(chosen.cols)});
    }
    if (job_.model.layer_inputs) pass.layer_inputs.gradient = load(pass, kPerLayerGradient);
    to_flat(layer_backward(pass, layer, layer_forward(pass, layer, x), dy), output_);
    if (job_.model.layer_inputs) store(pass, kPerLayerGradient, pass.layer_inputs.gradient);
  }

  void back_to_words(Pass& pass) {
    const View dy = from_flat(gradient_, stream_);
    move(/*inputs=*/false, /*gradients=*/true);
    const auto through_layer_inputs = layer_inputs_forward(pass, embedding_forward(pass));
    if (job_.model.layer_inputs) pass.layer_inputs.gradient = load(pass, kPerLayerGradient);
    embedding_backward(pass, through_layer_inputs(dy));
  }

  static constexpr const char* kPerLayer = "per_layer_inputs";
  static constexpr const char* kPerLayerGradient = "per_layer_inputs.gradient";

  Builder& builder_;
  WeightSchedule& weights_;
  const Job& job_;
  TileSums sums_;
  Arena home_;
  TileSegments ids_;
  LongRow row_;
  Extent stream_;  ///< The rank's rows of a tile of the residual stream.
  View streams_;
  View input_;
  View gradient_;
  View output_;
};

}  // namespace

std::vector<std::size_t> TileSegments::of_each_tile() const {
  std::vector<std::size_t> all{embedding};
  const auto add = [&](std::optional<std::size_t> segment) {
    if (segment) all.push_back(*segment);
  };
  for (const Layer& layer : layers) {
    add(layer.forward);
    add(layer.refill);
    if (training) add(layer.backward);
  }
  add(values);
  add(head);
  if (training) add(embedding_backward);
  return all;
}

TileSegments emit_tiles(Builder& builder, WeightSchedule& weights, const Job& job, bool training,
                        const TileSums& sums) {
  return job.has_long_rows() ? Emitter(builder, weights, job, training, sums).emit()
                             : TileSegments{};
}

}  // namespace trimtab
