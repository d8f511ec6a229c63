#include "train/session.h"

#include <algorithm>
#include <cmath>

#include "core/text.h"
#include "trimtab/error.h"

namespace trimtab {
namespace {

bool has_infinite_half(const Matrix& piece) {
  constexpr unsigned kExponent = 0x7C00;
  const std::uint16_t* bits = piece.row<std::uint16_t>(0);
  return std::any_of(bits, bits + piece.cols,
                     [](unsigned half) { return (half & kExponent) == kExponent; });
}

}  // namespace

Session::Session(const Job& job, const WeightSource& weights, const RunSettings& settings)
    : job_(job),
      settings_(settings),
      executor_(job.program, job.plan, kernels_for(job.settings.target), settings.poison),
      batch_(job.choices.micro_batch_tokens) {
  executor_.run(job.segments.load, {}, scalars_, [&](const Call& call) {
    weights.load(call, parameter_of(call), executor_.kernels(), settings.seed);
  });
  meter_.record(Phase::Load);
}

const Parameter& Session::parameter_of(const Call& call) const {
  const Parameter& parameter = job_.model.parameter(call.attrs<TransferAttrs>().parameter);
  if (call.op.operands[0].span() != parameter.size()) {
    throw InvalidProgram(cat("the view of ", parameter.name, " is not of its size"));
  }
  return parameter;
}

void Session::run(std::size_t segment) {
  const Sizes sizes{std::ssize(batch_[Input::Ids]), std::ssize(batch_[Input::Labels]),
                    std::ssize(batch_[Input::RowEnds])};
  executor_.run(segment, sizes, scalars_, [this](const Call& call) {
    if (call.op.kind == OpKind::Feed) {
      std::ranges::copy(batch_[call.attrs<FeedAttrs>().input],
                        call.matrices[0].row<std::int32_t>(0));
    } else {
      results_[index_of(call.attrs<FetchAttrs>().result)] = *call.matrices[0].row<double>(0);
    }
  });
}

void Session::run_micro_batches(std::size_t segment, const RowFile& file, const RowList& rows,
                                int64_t step) {
  if (file.longest() > job_.settings.longest_row) {
    throw InputError(cat("a row has ", file.longest(), " tokens, but the job was planned for ",
                         job_.settings.longest_row));
  }
  const RandomKey key = RandomKey(settings_.seed, RandomUse::Dropout).with(step);
  for (const RowList& packed :
       split_into_micro_batches(file, rows, job_.choices.micro_batch_tokens)) {
    batch_.fill(file, packed, key);
    run(segment);
  }
}

StepResult Session::train_step(const RowFile& file, const RowList& rows, int64_t step,
                               double learning_rate) {
  StepResult result;
  int64_t supervised = 0;
  for (const int64_t row : rows) {
    result.tokens += file.length(row);
    supervised += file.supervised(row);
  }
  const auto denominator = static_cast<double>(std::max<int64_t>(supervised, 1));
  scalars_ = {.loss_scale = static_cast<float>(1 / denominator),
              .learning_rate = learning_rate,
              .step = step};

  run(job_.segments.begin);
  run_micro_batches(job_.segments.micro_batch, file, rows, step);
  run(job_.segments.reduce);
  result.loss = results_[index_of(Result::LossSum)] / denominator;
  result.grad_norm = std::sqrt(results_[index_of(Result::GradientSquares)]);
  if (!std::isfinite(result.loss) || !std::isfinite(result.grad_norm)) {
    throw Error(cat("the ", std::isfinite(result.loss) ? "gradient" : "loss", " of step ", step,
                    " is not finite, so the run stopped before that update; ",
                    step == 1 ? "check the model's weights for NaN and infinity"
                              : "try a lower learning_rate"));
  }
  if (settings_.max_grad_norm > 0) {
    scalars_.gradient_scale =
        static_cast<float>(std::min(1.0, settings_.max_grad_norm / (result.grad_norm + 1e-6)));
  }
  run(job_.segments.update);
  meter_.record(Phase::Train);
  return result;
}

double Session::loss_sum(const RowFile& file, const RowList& rows) {
  run(job_.segments.eval_begin);
  run_micro_batches(job_.segments.eval_micro_batch, file, rows, 0);
  run(job_.segments.eval_reduce);
  meter_.record(Phase::Eval);
  return results_[index_of(Result::LossSum)];
}

void Session::save(const std::string& path, DType dtype) {
  std::vector<SafetensorsWriter::Tensor> tensors;
  for (const Parameter& parameter : job_.model.parameters) {
    if (parameter.trainable) tensors.push_back({parameter.name, parameter.shape});
  }
  const SafetensorsWriter writer(path, tensors, dtype);
  executor_.run(job_.segments.save, {}, scalars_, [&](const Call& call) {
    const Parameter& parameter = parameter_of(call);
    const Scratch& staging = call.scratch[0];
    for (int64_t first = 0; first < parameter.size(); first += staging.floats) {
      const Matrix piece =
          staging.matrix(1, std::min(staging.floats, parameter.size() - first), dtype);
      executor_.kernels().convert(call.matrices[0].block(0, 1, first, piece.cols), piece);
      if (dtype == DType::F16 && has_infinite_half(piece)) {
        throw Error(cat(parameter.name,
                        " has grown beyond the range of float16, so it cannot be saved as that; "
                        "lower learning_rate, or set save_dtype to float32"));
      }
      writer.write(parameter.name, first, piece.cols, piece.data);
    }
  });
  writer.sync();
  meter_.record(Phase::Save);
}

}  // namespace trimtab
