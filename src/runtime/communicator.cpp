#include "runtime/communicator.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/zeros.h>

#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>

#include "core/text.h"
#include "kernels/aten/tensors.h"
#include "runtime/library_errors.h"
#include "trimtab/error.h"

namespace trimtab {
namespace {

using WorkPtr = c10::intrusive_ptr<c10d::Work>;

/// Turns the library's error into one of the engine's.
template <class Body>
void guarded(const char* name, const Body& body) {
  try {
    body();
  } catch (const std::exception& error) {
    refuse_full_gpu(error.what());
    throw CommunicationError(cat(name, " failed: ", cause_of(error.what())));
  }
}

/// NCCL then runs a collective on ATen's current stream, and returns nothing to wait for.
template <class Options>
Options on_current_stream() {
  Options options;
  options.asyncOp = false;
  return options;
}

/// Older versions of ProcessGroupNCCL use a stream of their own and return a work, whose `wait`
/// orders the current stream after it. The newer behaviour was read only in excerpts, so both work.
void finish(const WorkPtr& work) {
  if (work) work->wait();
}

void copy_unless_same(const at::Tensor& from, const at::Tensor& to) {
  if (from.data_ptr() != to.data_ptr()) to.copy_(from);
}

}  // namespace

struct Communicator::Group {
  c10::intrusive_ptr<c10d::Backend> backend;
  at::DeviceType device;
  std::chrono::milliseconds timeout;
  bool native;
  int rank = backend->getRank();
  int ranks = backend->getSize();

  [[nodiscard]] at::Tensor flat(const Matrix& matrix) const {
    return at::from_blob(matrix.data, {matrix.rows * matrix.cols},
                         at::TensorOptions(aten::scalar_type(matrix.dtype)).device(device));
  }

  /// The part of the rank that is `distance` further round the ring.
  [[nodiscard]] at::Tensor part(const at::Tensor& whole, int distance) const {
    const int64_t size = whole.numel() / ranks;
    return whole.narrow(0, (rank + distance + ranks) % ranks * size, size);
  }

  /// Sends to the rank that is `distance` ahead, and receives from the one as far behind.
  void exchange(const at::Tensor& sent, const at::Tensor& received, int distance) const {
    std::vector<at::Tensor> in{received};
    std::vector<at::Tensor> out{sent};
    const WorkPtr receiving = backend->recv(in, (rank - distance + ranks) % ranks, /*tag=*/0);
    const WorkPtr sending = backend->send(out, (rank + distance) % ranks, /*tag=*/0);
    receiving->wait(timeout);
    sending->wait(timeout);
  }
};

Communicator::Communicator(const std::string& group_name, Device device, double timeout_seconds,
                           bool native) {
  const at::DeviceType type = device == Device::Cuda ? at::kCUDA : at::kCPU;
  group_ =
      std::make_unique<Group>(Group{c10d::resolve_process_group(group_name)->getBackend(type), type,
                                    std::chrono::milliseconds(std::llround(timeout_seconds * 1000)),
                                    native || device == Device::Cuda});
}

Communicator::~Communicator() = default;

int Communicator::rank() const { return group_->rank; }
int Communicator::ranks() const { return group_->ranks; }

void Communicator::all_gather(const Matrix& part, const Matrix& whole) const {
  if (whole.rows == 0) return;
  guarded("gathering from the ranks", [&] {
    at::Tensor all = group_->flat(whole);
    at::Tensor own = group_->flat(part);
    if (group_->native) {
      finish(
          group_->backend->_allgather_base(all, own, on_current_stream<c10d::AllgatherOptions>()));
      return;
    }
    copy_unless_same(own, group_->part(all, 0));
    for (int distance = 1; distance < ranks(); ++distance)
      group_->exchange(own, group_->part(all, -distance), distance);
  });
}

void Communicator::reduce_scatter(const Matrix& whole, const Matrix& part,
                                  const Scratch& received) const {
  if (whole.rows == 0) return;
  guarded("summing over the ranks", [&] {
    at::Tensor all = group_->flat(whole);
    at::Tensor own = group_->flat(part);
    if (group_->native) {
      finish(group_->backend->_reduce_scatter_base(
          own, all, on_current_stream<c10d::ReduceScatterOptions>()));
      return;
    }
    copy_unless_same(group_->part(all, 0), own);
    for (int64_t first = 0; first < own.numel(); first += received.floats) {
      const int64_t count = std::min(received.floats, own.numel() - first);
      const at::Tensor arrived = group_->flat(received.matrix(1, count, whole.dtype));
      for (int distance = 1; distance < ranks(); ++distance) {
        group_->exchange(group_->part(all, distance).narrow(0, first, count), arrived, distance);
        own.narrow(0, first, count).add_(arrived);
      }
    }
  });
}

void Communicator::all_reduce(const Matrix& sum) const {
  if (sum.rows == 0) return;
  guarded("summing over the ranks", [&] {
    std::vector<at::Tensor> tensors{group_->flat(sum)};
    finish(group_->backend->allreduce(tensors, on_current_stream<c10d::AllreduceOptions>()));
  });
}

void Communicator::sum_on_host(std::span<double> values) const {
  constexpr int64_t kPiece = 8192;
  for (int64_t first = 0; first < std::ssize(values); first += kPiece) {
    const int64_t count = std::min(kPiece, std::ssize(values) - first);
    const at::Tensor here = aten::tensor({values.data() + first, DType::F64, 1, count, count});
    const at::Tensor there = here.to(group_->device);
    all_reduce({there.data_ptr(), DType::F64, 1, count, count});
    here.copy_(there);
  }
}

void Communicator::barrier() const { static_cast<void>(any(false)); }

bool Communicator::any(bool holds) const {
  const at::Tensor count = at::zeros({1}, at::TensorOptions(group_->device)).add_(holds ? 1 : 0);
  all_reduce({count.data_ptr(), DType::F32, 1, 1, 1});
  return count.item<float>() > 0;
}

std::vector<std::string> Communicator::check(DType dtype, int64_t part) const {
  // Whole numbers of which any sum is exact in every dtype: two ranks' patterns, and else zeros.
  const at::TensorOptions options(aten::scalar_type(dtype));
  const at::Tensor place = at::arange(ranks() * part);
  const auto term_of = [&](int rank) {
    return place.add(rank).remainder(7 + rank % 5).to(options);
  };
  const bool adds = rank() == 0 || rank() == ranks() - 1;
  const at::Tensor term = adds ? term_of(rank()) : at::zeros({ranks() * part}, options);
  const at::Tensor sum = ranks() == 1 ? term : term_of(0).add(term_of(ranks() - 1));
  const auto on_device = [&](const at::Tensor& values) {
    return values.to(at::TensorOptions(group_->device).dtype(options.dtype()),
                     /*non_blocking=*/false, /*copy=*/true);
  };
  const auto matrix = [&](const at::Tensor& values) {
    return Matrix{values.data_ptr(), dtype, 1, values.numel(), values.numel()};
  };
  std::vector<std::string> wrong;
  const auto expect = [&](const char* name, const at::Tensor& actual, const at::Tensor& expected) {
    if (any(!actual.cpu().equal(expected))) wrong.emplace_back(name);
  };

  const at::Tensor received = at::zeros({part}, at::TensorOptions(group_->device));
  for (const bool in_place : {true, false}) {
    const at::Tensor whole = on_device(term);
    const at::Tensor own = in_place ? group_->part(whole, 0) : on_device(group_->part(term, 0));
    reduce_scatter(matrix(whole), matrix(own), {received.data_ptr<float>(), part});
    expect(in_place ? "reduce_scatter" : "scatter_tokens", own, group_->part(sum, 0));
    own.copy_(group_->part(sum, 0));
    all_gather(matrix(own), matrix(whole));
    expect(in_place ? "all_gather" : "gather_tokens", whole, sum);
  }
  const at::Tensor whole = on_device(term);
  all_reduce(matrix(whole));
  expect("all_reduce", whole, sum);
  return wrong;
}

}  // namespace trimtab
