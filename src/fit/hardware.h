#pragma once

namespace trimtab {

/// What the cost model knows of a machine: the rates that one rank reaches, per second. The
/// defaults are those of a few cores of a CPU.
struct Hardware {
  double flops = 1e11;           ///< Of large matmuls in the compute dtype.
  double matmul_bytes = 5e9;     ///< At which a thin matmul gets through its operands.
  double memory_bytes = 2e10;    ///< The same for every other kernel.
  double launch_seconds = 2e-6;  ///< What an op takes however small it is.
  double copy_bytes = 1e10;      ///< Between the device and the host.
  double host_bytes = 2e10;      ///< Of kernels that a GPU leaves to the host.
  double peer_bytes = 2e9;       ///< Sent to another rank of the node.
  double hop_seconds = 7e-4;     ///< Of a collective, for each rank that it passes.
  // The ranks of a node share these two.
  double network_bytes = 1.25e9;
  double disk_bytes = 2e9;
};

}  // namespace trimtab
