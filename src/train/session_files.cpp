// The session's load and save phases.

#include "checkpoint/stager.h"
#include "core/text.h"
#include "ops/kinds/host.h"
#include "train/session.h"
#include "trimtab/error.h"

namespace trimtab {
namespace {

/// The elements of a chunk. A staging buffer's worth of whole rows then takes about one chunk from
/// each rank of a tensor group, so that reading them back reads little else.
int64_t chunk_size(const DeviceMesh& mesh) { return tile::kStaging / mesh.size(Axis::Tensor); }

std::vector<TensorSpec> trained_tensors(const Model& model) {
  std::vector<TensorSpec> tensors;
  for (const Parameter* parameter : model.tensors()) {
    if (parameter->trainable) tensors.push_back({parameter->name, parameter->shape});
  }
  return tensors;
}

}  // namespace

void Session::load(const WeightSource& weights, const Checkpoint* checkpoint) {
  if (checkpoint != nullptr) {
    for (const TensorSpec& tensor : trained_tensors(job_.model))
      checkpoint->require(tensor.name, tensor.shape);
    if (!job_.settings.model.frozen) {
      for (const Slot& slot : job_.optimizer->slots()) checkpoint->require_slot(slot.name);
    }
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
  const auto load = call.as<ops::Load>();
  const std::string& slot = load.attrs.slot;
  const Scratch& staging = load.scratch.staging;
  Stager stager(load.out, staging, executor_.host_kernels());
  if (slot == kWeightsSlot || checkpoint != nullptr) {
    for (const Slab& slab : slabs_of(call.op, job_.model, job_.program.mesh, resources_.rank())) {
      slab.for_pieces(staging.floats, [&](const Slab& piece) {
        if (checkpoint != nullptr && piece.parameter->trainable) {
          checkpoint->read(slot, piece.parameter->name, piece.range, staging.data);
          stager.put(piece, staging.matrix(1, piece.range.count));
        } else if (piece.parameter->packed) {
          const int box = box_of(*piece.parameter, job_.program.mesh, resources_.rank());
          stager.put(piece, weights.read_packed(*piece.parameter, box, piece.range, staging,
                                                settings_.seed, job_.settings.source_dtype));
        } else {
          stager.put(piece, weights.read(*piece.parameter, piece.range, staging, settings_.seed,
                                         job_.settings.source_dtype));
        }
      });
    }
  }
  stager.zero_the_rest();
}

void Session::store(std::size_t segment, int64_t piece_size, const Sink& sink) {
  executor_.run(segment, {}, scalars_, [&](const Call& call) {
    const auto store = call.as<ops::Store>();
    const Stager stager(store.in, store.scratch.staging, executor_.host_kernels());
    for (const Slab& slab : slabs_of(call.op, job_.model, job_.program.mesh, resources_.rank()))
      slab.for_pieces(piece_size, [&](const Slab& piece) { sink(piece, stager.take(piece)); });
  });
}

void Session::save_model(const std::string& folder, const ModelFormat& format) {
  const DeviceMesh& mesh = job_.program.mesh;
  ModelWriter writer(folder, trained_tensors(job_.model), format);
  if (resources_.rank() == 0) writer.create();
  barrier();
  // Nodes take turns: NFS clients write back whole pages, and promise only that what one has
  // closed is seen by the next to open it.
  for (int node = 0; node < mesh.nodes(); ++node) {
    if (node == mesh.node_of(resources_.rank())) {
      store(job_.segments.save, tile::kStaging, [&](const Slab& piece, const Matrix& values) {
        writer.write(piece.parameter->name, piece.range, values.row<float>(0));
      });
      writer.finish();
    }
    barrier();
  }
  meter_.record(Phase::Save);
}

void Session::save_checkpoint(const std::string& folder, const std::string& run) {
  const DeviceMesh& mesh = job_.program.mesh;
  const int64_t chunk_bytes = chunk_size(mesh) * size_of(DType::F32);
  const std::array segments{job_.segments.save, job_.segments.save_optimizer};
  std::vector<Piece> pieces;
  for (const std::size_t segment : segments) {
    for (const Op& op : job_.program.segments[segment].ops) {
      if (!op.is<ops::Store>()) continue;
      const std::string& slot = op.attrs_as<TransferAttrs>().slot;
      for (const Slab& held : slabs_of(op, job_.model, job_.program.mesh, resources_.rank()))
        pieces.push_back({state_name(slot, held.parameter->name), held.range});
    }
  }
  ShardWriter writer(cat(folder, "/", shard_name(resources_.rank(), mesh.ranks)), pieces,
                     chunk_bytes);
  for (const std::size_t segment : segments) {
    store(segment, chunk_size(mesh), [&](const Slab& /*piece*/, const Matrix& values) {
      writer.append(values.data, values.cols * size_of(values.dtype));
    });
  }
  writer.finish();
  barrier();
  if (resources_.rank() == 0) {
    Manifest manifest{chunk_bytes, progress_};
    for (const TensorSpec& tensor : trained_tensors(job_.model))
      manifest.tensors[tensor.name] = tensor.shape;
    seal_checkpoint(folder, mesh.ranks, std::move(manifest), run);
  }
  meter_.record(Phase::Save);
}

}  // namespace trimtab
