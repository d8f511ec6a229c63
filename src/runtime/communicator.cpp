#include "runtime/communicator.h"

#include <ATen/ops/zeros.h>

#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>

#include "core/text.h"
#include "kernels/aten/tensors.h"
#include "trimtab/error.h"

namespace trimtab {
namespace {

using WorkPtr = c10::intrusive_ptr<c10d::Work>;

/// Turns the library's error, which ends in pages of advice and frames, into one of the engine's.
template <class Body>
void guarded(const char* name, const Body& body) {
  try {
    body();
  } catch (const std::exception& error) {
    std::string_view reason = error.what();
    reason = reason.substr(0, std::min(reason.find('\n'), reason.find(". ")));
    if (reason.starts_with('[')) reason.remove_prefix(reason.find("] ") + 2);
    throw CommunicationError(cat(name, " failed: ", reason));
  }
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
      group_->backend->_allgather_base(all, own)->wait();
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
      group_->backend->_reduce_scatter_base(own, all)->wait();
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
    group_->backend->allreduce(tensors)->wait();
  });
}

void Communicator::barrier() const {
  guarded("waiting for the other ranks", [&] { group_->backend->barrier()->wait(); });
}

bool Communicator::any(bool holds) const {
  const at::Tensor count = at::zeros({1}, at::TensorOptions(group_->device)).add_(holds ? 1 : 0);
  all_reduce({count.data_ptr(), DType::F32, 1, 1, 1});
  return count.item<float>() > 0;
}

void Communicator::warm_up() const {
  constexpr int64_t kPart = 64;
  const at::Tensor memory = at::zeros({ranks() + 1, kPart}, at::TensorOptions(group_->device));
  const Matrix whole{memory.data_ptr(), DType::F32, 1, ranks() * kPart, ranks() * kPart};
  const Matrix own = whole.block(0, 1, rank() * kPart, kPart);
  reduce_scatter(whole, own, {memory[ranks()].data_ptr<float>(), kPart});
  all_gather(own, whole);
  all_reduce(whole);
  barrier();
}

}  // namespace trimtab
