#pragma once

#include <string_view>
#include <vector>

#include "kernels/call.h"
#include "kernels/cpu/processor.h"

namespace trimtab {

template <class Kind>
using KernelOf = void (*)(const CallOf<Kind>&);

/// An implementation of every arithmetic op that is compiled for it.
class KernelSet {
 public:
  /// A KernelOf some kind, with what calls it.
  struct Kernel {
    using Function = void (*)();

    std::string_view op;
    void (*dispatch)(Function, const Call&);
    Function function;
    /// What a fused kernel took the place of. It needs no other workspace, and so no new plan.
    Function fallback = nullptr;
  };

  explicit KernelSet(std::string_view label) : name(label) {}

  /// Replaces any kernel that the kind has.
  template <class Kind>
  void add(KernelOf<Kind> kernel) {
    put({Kind::kName, dispatch<Kind>, reinterpret_cast<Kernel::Function>(kernel)});
  }

  /// The same, but keeps the one before as its fallback.
  template <class Kind>
  void fuse(KernelOf<Kind> kernel) {
    put({Kind::kName, dispatch<Kind>, reinterpret_cast<Kernel::Function>(kernel),
         of(Kind::kName).function});
  }

  /// Puts a fused kernel's fallback back. Returns whether the op had one.
  bool unfuse(std::string_view op);

  [[nodiscard]] bool has(std::string_view op) const;
  /// Throws InvalidProgram if the op has no kernel.
  [[nodiscard]] const Kernel& of(std::string_view op) const;
  [[nodiscard]] std::size_t size() const { return kernels_.size(); }

  void run(const Call& call) const;

  /// To call outside any program.
  template <class Kind>
  [[nodiscard]] KernelOf<Kind> get() const {
    return reinterpret_cast<KernelOf<Kind>>(of(Kind::kName).function);
  }
  /// Copies between matrices of one shape, rounding if `out` is narrower.
  void convert(const Matrix& in, const Matrix& out) const;
  void zero(const Matrix& out) const;

  std::string_view name;
  Bf16Method bf16 = Bf16Method::Widen;  ///< Of a cpu set.

 private:
  template <class Kind>
  static void dispatch(Kernel::Function function, const Call& call) {
    const auto kernel = reinterpret_cast<KernelOf<Kind>>(function);
    if constexpr (ops::TakesCut<Kind>) {
      auto attrs = call.op.attrs_as<AttrsOf<Kind>>();
      CallOf<Kind> own = call.as<Kind>(attrs);
      if (call.op.cut != 0) Kind::take_cut(own, attrs, call.cut);
      kernel(own);
    } else {
      kernel(call.as<Kind>());
    }
  }

  void put(const Kernel& kernel);

  std::vector<Kernel> kernels_;
};

KernelSet aten_kernels();
/// What torch draws first after `manual_seed`.
std::vector<float> first_normals_of_torch(std::uint64_t seed, int64_t count, double deviation);

/// The aten set for a program that is planned for a GPU. GPUs before sm_80 have no `flash`.
KernelSet aten_gpu_kernels(bool flash);

/// Whether this build holds the cuda set.
bool has_cuda_kernels();

/// The builds of the cpu set that this processor can run, and the widest with each Bf16Method. The
/// fastest comes first. ATen detects the width, so ATEN_CPU_CAPABILITY lowers it.
std::vector<KernelSet> cpu_kernel_sets();

/// The set that the target names, for the thread's current GPU if it names a GPU. The aten set
/// stands in for a cuda set that is not built, or that the GPU is too old for. Sets the libraries'
/// thread count to the target's.
KernelSet kernels_for(const Target& target);

/// Makes the calling thread run kernels alone, and leave the cores to the compute stream.
void run_kernels_serially();

}  // namespace trimtab
