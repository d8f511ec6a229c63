#include "train/session.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <span>

#include "core/text.h"
#include "ops/kinds/host.h"
#include "train/divergence.h"
#include "trimtab/error.h"

namespace trimtab {
namespace {

/// The multiplications of a forward pass; those of the backward are in about the same proportions.
RowCost row_cost(const Architecture& a) {
  const MixerCost layers = a.cost();
  return {.per_token = static_cast<double>(layers.per_token),
          .per_pair = static_cast<double>(layers.per_pair),
          .per_supervised = static_cast<double>(a.vocabulary * a.hidden)};
}

int64_t total(const RowFile& file, const RowList& rows, int64_t (RowFile::*of)(int64_t) const) {
  int64_t sum = 0;
  for (const int64_t row : rows) sum += (file.*of)(row);
  return sum;
}

bool meets_along_data_axis(const Segment& segment) {
  return std::ranges::any_of(segment.ops, [](const Op& op) {
    return op.spec->runner == Runner::Ranks && crosses_rows(axis_of(op));
  });
}

ExpertLoad load_of(std::span<const float> tokens) {
  const double even =
      std::reduce(tokens.begin(), tokens.end(), 0.0) / static_cast<double>(tokens.size());
  const auto [least, most] = std::ranges::minmax(tokens);
  return even > 0 ? ExpertLoad{most / even, least / even} : ExpertLoad{};
}

KernelSet kernels_of(const Job& job, const Checks& checks) {
  KernelSet set = kernels_for(job.settings.target);
  for (const std::string& op : checks.unfused) set.unfuse(op);
  return set;
}

RankResources with_streams(RankResources resources, const Checks& checks) {
  if (checks.stream_order)
    resources.make_streams = std::bind_front(adversarial_streams, *checks.stream_order);
  return resources;
}

}  // namespace

Session::Session(const Job& job, const WeightSource& weights, const RunSettings& settings,
                 const RankResources& resources, const Checkpoint* resumed, const Checks& checks)
    : job_(job),
      settings_(settings),
      resources_(resources),
      meter_(job.settings.target.device),
      executor_(job.program, job.plan, kernels_of(job, checks), checks.poison,
                with_streams(resources, checks)),
      balancer_{job.program.mesh.size(Axis::Data), job.choices.micro_batch_tokens,
                row_cost(job.model.architecture)},
      batch_(job.choices.micro_batch_tokens, job.model.partition.token_multiple()),
      progress_(resumed == nullptr ? Progress{} : resumed->manifest().progress) {
  if (job.settings.compute_dtype == DType::F16)
    scaler_.emplace(settings.loss_scaling, progress_.scaler);
  load(weights, resumed);
}

double Session::run(std::size_t segment) {
  return run(segment, {batch_.count(Input::Ids), batch_.count(Input::SupervisedIndex),
                       batch_.count(Input::RowEnds), batch_.count(Input::Sources)});
}

double Session::run(std::size_t segment, const Sizes& sizes) {
  const Stopwatch watch;
  Profile* profile =
      job_.program.segments[segment].phase == Phase::Train ? profile_.get() : nullptr;
  if (profile != nullptr) profile->begin_segment(segment);
  executor_.run(segment, sizes, scalars_, [this](const Call& call) { serve(call); }, profile);
  if (profile != nullptr) {
    int64_t pairs = 0;
    for (const std::int32_t position : batch_[Input::Positions]) pairs += position + 1;
    profile->end_segment(
        {sizes.tokens, sizes.supervised, sizes.rows, pairs, sizes.sequence_tokens, sizes.keys});
  }
  return watch.seconds();
}

void Session::serve(const Call& call) {
  if (call.op.is<ops::Feed>()) {
    const auto feed = call.as<ops::Feed>();
    if (feed.attrs.input == Input::Weights && packed_ == nullptr) {
      std::copy_n(of_tile_[2], feed.out.rows, feed.out.row<float>(0));
    } else if (feed.attrs.input == Input::Weights) {
      losses_->write_weights(*packed_, scaler_ ? scaler_->scale() : 1, feed.out.row<float>(0));
    } else {
      std::ranges::copy(batch_[feed.attrs.input], feed.out.row<std::int32_t>(0));
    }
    return;
  }
  const auto fetch = call.as<ops::Fetch>();
  const Result result = fetch.attrs.result;
  if (result == Result::ExpertLoads) {
    expert_load_ = load_of({fetch.value.row<float>(0), index_of(fetch.value.cols)});
  } else if (result == Result::Logits) {
    on_logits_(fetch.value);
  } else if (result >= Result::TokenValues && packed_ == nullptr) {
    std::copy_n(fetch.value.row<float>(0), fetch.value.rows,
                of_tile_[result == Result::TokenValues ? 0 : 1]);
  } else if (result == Result::TokenValues) {
    losses_->take_values(*packed_, fetch.value.row<float>(0));
  } else if (result == Result::TokenHits) {
    losses_->take_hits(*packed_, fetch.value.row<float>(0));
  } else {
    sums_.at(index_of(result)) = *fetch.value.row<double>(0);
  }
}

Profile& Session::start_profile(std::size_t most_spans) {
  profile_ = std::make_unique<Profile>(job_.program, resources_.rank(), most_spans);
  return *profile_;
}

void Session::report(double done, bool ranks_meet) {
  if (!watch_) return;
  const bool stops = watch_(done, watched_.seconds());
  if (ranks_meet && on_any_rank(stops)) throw Interrupted();
}

double Session::run_rows(const TileSegments& tiles, std::size_t segment, std::size_t last_segment,
                         const RowFile& file, const RowList& rows, int64_t step) {
  if (file.longest() > job_.settings.longest_row) {
    throw InputError(cat("a row has ", file.longest(), " tokens, but the job was planned for ",
                         job_.settings.longest_row));
  }
  watched_ = {};
  const RandomKey key = RandomKey(settings_.seed, RandomUse::Dropout).with(step);
  RowList long_rows;
  RowList short_rows;
  std::array<double, 2> work{};
  for (const int64_t row : rows) {
    const bool is_long = file.length(row) > balancer_.capacity;
    (is_long ? long_rows : short_rows).push_back(row);
    work[is_long ? 0 : 1] += balancer_.cost.of(file, row);
  }
  const double before = long_rows.empty() ? 0 : work[0] / (work[0] + work[1]);
  if (!long_rows.empty()) run_long_rows(tiles, file, std::move(long_rows), key, before);

  const DeviceMesh& mesh = job_.program.mesh;
  const int index = mesh.index(Axis::Data, resources_.rank());
  const bool meet = meets_along_data_axis(job_.program.segments[segment]);
  std::vector<RowList> own;
  if (!short_rows.empty())
    own = meet ? balancer_.assign_in_rounds(file, short_rows, index)
               : balancer_.assign(file, short_rows, index);
  if (own.empty() && last_segment != segment) own.emplace_back();
  for (std::size_t i = 0; i < own.size(); ++i) {
    if (i > 0)
      report(std::lerp(before, 1, static_cast<double>(i) / static_cast<double>(own.size())),
             meet || mesh.size(Axis::Data) == 1);
    batch_.fill(file, own[i], key);
    packed_ = &own[i];
    run(i + 1 == own.size() ? last_segment : segment);
  }
  return watched_.seconds();
}

double Session::forward(const RowFile& file, const RowList& rows) {
  const std::size_t segment = job_.segments.eval_micro_batch;
  const double seconds = run(job_.segments.eval_begin, {});
  return seconds + run_rows(job_.segments.eval_tiles, segment, segment, file, rows, 0);
}

double Session::begin_rows(const RowFile& file, const RowList& rows, int64_t batch_rows) {
  const auto* preference = dynamic_cast<const Preference*>(job_.objective.get());
  if (preference == nullptr) return 0;
  const ObjectiveSettings& settings = job_.settings.objective;
  losses_ = std::make_unique<RowLosses>(*preference, settings, file, rows, batch_rows);
  if (!settings.estimates_kl()) return 0;
  RowList mismatched = rows;
  for (int64_t& row : mismatched) row = file.kl_row(row);
  const double seconds = forward(file, mismatched);
  share_losses();
  return seconds;
}

void Session::share_losses() {
  losses_->share([&](std::span<double> notes) {
    const Communicator* all = resources_.along(Axis::World);
    if (job_.program.mesh.index(Axis::Tensor, resources_.rank()) != 0) std::ranges::fill(notes, 0);
    if (all != nullptr) all->sum_on_host(notes);
  });
}

Means Session::end_rows(const RowFile& file, const RowList& rows, bool by_rows) {
  if (losses_) {
    share_losses();
    return losses_->means(by_rows);
  }
  const auto supervised = static_cast<double>(total(file, rows, &RowFile::supervised));
  return {{kLoss, {sums_[index_of(Result::LossSum)], supervised}},
          {"mean_token_accuracy", {sums_[index_of(Result::HitSum)], supervised}}};
}

StepResult Session::train_step(const RowFile& file, const RowList& rows, int64_t step,
                               double learning_rate) {
  StepResult result;
  const double waited = executor_.waiting_seconds();
  result.seconds.forward_backward = begin_rows(file, rows, job_.settings.objective.batch_rows);
  result.tokens = total(file, rows, &RowFile::length);
  const auto supervised =
      static_cast<double>(std::max<int64_t>(total(file, rows, &RowFile::supervised), 1));
  const auto sequences = static_cast<double>(file.sequences() * std::ssize(rows));
  if (scaler_) result.loss_scale = scaler_->scale();
  const double scale = result.loss_scale.value_or(1);
  scalars_ = {.loss_scale = losses_ ? 1 : static_cast<float>(scale / supervised),
              .learning_rate = learning_rate,
              .step = progress_.updates + 1,
              .row_scale = static_cast<float>(scale / sequences)};

  if (profile_) profile_->begin_step(step);
  const SegmentIds& segments = job_.segments;
  result.seconds.forward_backward += run(segments.begin);
  result.seconds.forward_backward +=
      run_rows(segments.tiles, segments.micro_batch, segments.last_micro_batch, file, rows, step);
  result.seconds.reduce = run(segments.reduce);
  result.metrics = end_rows(file, rows, /*by_rows=*/false);
  result.loss = result.metrics.extract(kLoss).mapped().value();
  result.expert_load = expert_load_;
  if (const float weight = job_.model.architecture.experts.balance.value_or(0); weight > 0) {
    result.aux_loss = sums_[index_of(Result::BalanceSum)] / sequences;
    result.loss += weight * *result.aux_loss;
  }
  const double norm = std::sqrt(sums_[index_of(Result::GradientSquares)]) / scale;

  if (std::isfinite(result.loss) && std::isfinite(norm)) {
    const double limit = settings_.max_grad_norm;
    const double clip = limit > 0 ? std::min(1.0, limit / (norm + 1e-6)) : 1;
    scalars_.gradient_scale = static_cast<float>(clip / scale);
    result.grad_norm = norm;
    result.seconds.update = run(segments.update);
    ++progress_.updates;
    if (scaler_) scaler_->passed();
  } else if (std::isfinite(result.loss) && scaler_) {
    scaler_->overflowed();
  } else {
    const std::string problem =
        cat("the ", std::isfinite(result.loss) ? "gradient" : "loss", " of step ", step,
            " is not finite, so the run stopped before that update; ",
            scaler_ ? "use bf16, whose range is wider, or " : "");
    if (step > 1) throw Diverged(problem);
    throw Error(problem + "check the model's weights for NaN and infinity");
  }
  progress_.step = step;
  result.seconds.waiting = executor_.waiting_seconds() - waited;
  meter_.record(Phase::Train);
  return result;
}

Means Session::evaluate(const RowFile& file, const RowList& rows) {
  begin_rows(file, rows, job_.settings.objective.eval_batch_rows);
  forward(file, rows);
  run(job_.segments.eval_reduce);
  meter_.record(Phase::Eval);
  return end_rows(file, rows, /*by_rows=*/true);
}

void Session::compute_reference(RowFile& file, const RowList& rows) {
  begin_rows(file, rows, std::ssize(rows));
  forward(file, rows);
  share_losses();
  losses_->write_reference(file.reference());
  meter_.record(Phase::Load);
}

std::vector<std::int32_t> Session::extend(const std::vector<Continuation>& parts, Chooser choose) {
  const Architecture& a = job_.model.architecture;
  const int ranks = job_.model.partition.tensor_ranks;
  batch_.fill(parts, job_.settings.cache);
  std::vector<double> chosen(index_of(batch_.count(Input::SupervisedIndex)));
  const auto take = [&](const Matrix& all) {
    for (int64_t i = 0; i < all.rows && resources_.rank() == 0; ++i) {
      const std::span logits(all.row<float>(i), index_of(a.vocabulary));
      for (int rank = 1; rank < ranks; ++rank) {  // without the padding between their words
        const auto [first, count] = Cut::of(a.vocabulary, ranks, rank);
        std::memmove(logits.data() + first, logits.data() + rank * (all.cols / ranks),
                     index_of(count) * sizeof(float));
      }
      if (const float cap = a.logit_softcap; cap > 0)
        std::ranges::transform(logits, logits.begin(),
                               [=](float x) { return cap * std::tanh(x / cap); });
      chosen[index_of(i)] = choose(index_of(i), logits);
    }
  };
  on_logits_ = take;
  run(job_.segments.generate);
  on_logits_ = nullptr;
  if (const Communicator* all = resources_.along(Axis::World); all != nullptr && !chosen.empty())
    all->sum_on_host(chosen);
  return {chosen.begin(), chosen.end()};
}

void Session::barrier() const {
  if (resources_.along(Axis::World) != nullptr) resources_.along(Axis::World)->barrier();
}

bool Session::on_any_rank(bool holds) const {
  return resources_.along(Axis::World) == nullptr ? holds
                                                  : resources_.along(Axis::World)->any(holds);
}

}  // namespace trimtab
