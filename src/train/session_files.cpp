// The session's load and save phases.

#include "checkpoint/parts.h"
#include "core/text.h"
#include "train/session.h"
#include "trimtab/error.h"

namespace trimtab {
namespace {

/// A chunk is what passes through the staging buffer at once.
constexpr int64_t kChunkBytes = tile::kStaging * size_of(DType::F32);

std::vector<TensorSpec> trained_tensors(const Model& model) {
  std::vector<TensorSpec> tensors;
  for (const Parameter& parameter : model.parameters) {
    if (parameter.trainable && parameter.first_row == 0)
      tensors.push_back({parameter.name, parameter.shape});
  }
  return tensors;
}

}  // namespace

void Session::load(const WeightSource& weights, const Checkpoint* checkpoint) {
  if (checkpoint != nullptr) {
    for (const TensorSpec& tensor : trained_tensors(job_.model))
      checkpoint->require(tensor.name, tensor.shape);
  }
  // A rank that finds damage reads no more, but goes on to the barriers that the others wait at.
  std::string damage;
  executor_.run(job_.segments.load, {}, scalars_, [&](const Call& call) {
    try {
      if (damage.empty()) load_part(call, weights, checkpoint);
    } catch (const DamagedCheckpoint& error) {
      damage = error.what();
    }
  });
  if (on_any_rank(!damage.empty())) throw DamagedCheckpoint(damage);
  meter_.record(Phase::Load);
}

void Session::load_part(const Call& call, const WeightSource& weights,
                        const Checkpoint* checkpoint) const {
  const KernelSet& kernels = executor_.kernels();
  const Role role = call.attrs<TransferAttrs>().role;
  const Scratch& staging = call.scratch[0];
  Matrix zeros = call.matrices[0];
  if (role == Role::Weights || checkpoint != nullptr) {
    zeros = for_staged_pieces(
        call, job_.model, seat_.rank(),
        [&](const Parameter& parameter, int64_t first, const Matrix& out) {
          if (checkpoint != nullptr && parameter.trainable) {
            checkpoint->read(role, parameter.name, first, out.cols, staging.data);
            kernels.convert(staging.matrix(1, out.cols), out);
          } else {
            kernels.convert(weights.read(parameter, first, out.cols, staging, settings_.seed), out);
          }
        });
  }
  kernels[OpKind::Zero]({Op{OpKind::Zero, {}}, {}, 1, {zeros}});
}

void Session::save_model(const std::string& folder, const ModelFormat& format) {
  ModelWriter writer(folder, trained_tensors(job_.model), format);
  if (seat_.rank() == 0) writer.create();
  barrier();
  executor_.run(job_.segments.save, {}, scalars_, [&](const Call& call) {
    for_staged_pieces(call, job_.model, seat_.rank(),
                      [&](const Parameter& parameter, int64_t first, const Matrix& values) {
                        writer.write(parameter.name, first, values, call.scratch[0],
                                     executor_.kernels());
                      });
  });
  writer.sync();
  barrier();
  meter_.record(Phase::Save);
}

void Session::save_checkpoint(const std::string& folder, const std::string& run) {
  const int ranks = job_.program.mesh.ranks;
  const std::array segments{job_.segments.save, job_.segments.save_optimizer};
  std::vector<Piece> pieces;
  for (const std::size_t segment : segments) {
    for (const Op& op : job_.program.segments[segment].ops) {
      if (op.kind != OpKind::Store) continue;
      for (const Run& held : runs_of(op, job_.model, seat_.rank()))
        pieces.push_back({state_name(std::get<TransferAttrs>(op.attrs).role, held.parameter->name),
                          held.first, held.count});
    }
  }
  ShardWriter writer(cat(folder, "/", shard_name(seat_.rank(), ranks)), pieces, kChunkBytes);
  for (const std::size_t segment : segments) {
    executor_.run(segment, {}, scalars_, [&](const Call& call) {
      for_staged_pieces(
          call, job_.model, seat_.rank(),
          [&](const Parameter& /*parameter*/, int64_t /*first*/, const Matrix& values) {
            const Matrix staged = call.scratch[0].matrix(1, values.cols);
            executor_.kernels().convert(values, staged);
            writer.append(staged.data, staged.cols * size_of(staged.dtype));
          });
    });
  }
  writer.finish();
  barrier();
  if (seat_.rank() == 0) {
    Manifest manifest{kChunkBytes, progress_};
    for (const TensorSpec& tensor : trained_tensors(job_.model))
      manifest.tensors[tensor.name] = tensor.shape;
    seal_checkpoint(folder, ranks, std::move(manifest), run);
  }
  meter_.record(Phase::Save);
}

}  // namespace trimtab
