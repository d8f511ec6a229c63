// Runs a block's threads as fibers. A warp goes as far as it can before the next one starts, and
// every other block runs its threads backwards, so that a missing barrier changes results.

#include <cuda_runtime.h>
#include <ucontext.h>

#include <algorithm>
#include <memory>
#include <vector>

namespace trimtab::emulation {
namespace {

constexpr unsigned kWarp = 32;
constexpr std::size_t kStackBytes = std::size_t{64} * 1024;

enum class Stop : std::uint8_t { Start, Warp, Block, End };

struct Place {
  Stop stop = Stop::Start;
  int line = 0;

  bool operator==(const Place&) const = default;
};

/// For the compiler's own setjmp and longjmp. swapcontext makes a system call at each switch, as
/// does libc's longjmp under AddressSanitizer, and a fortified one refuses to go to another stack.
using Context = void* [5];

/// The jump may not be in the function that it leads to.
[[noreturn, gnu::noinline]] void jump(Context& to) { __builtin_longjmp(to, 1); }

struct Fiber {
  std::unique_ptr<char[]> stack = std::make_unique_for_overwrite<char[]>(kStackBytes);
  Context start;
  Context paused;
  Place place;
};

std::vector<Fiber> fibers;
Fiber* running = nullptr;
Context scheduler;
const std::function<void()>* kernel = nullptr;
cudaError_t fault = cudaSuccess;
WarpValues brought;
WarpValues met;

[[noreturn]] void fail(cudaError_t error) {
  fault = error;
  jump(scheduler);
}

void pause(Place place) {
  running->place = place;
  if (__builtin_setjmp(running->paused) == 0) jump(scheduler);
}

/// Never returns, so its frame is there for each thread that starts on this fiber.
void fiber_main() {
  if (__builtin_setjmp(running->start) != 0) (*kernel)();
  running->place = {Stop::End};
  jump(scheduler);
}

[[gnu::noinline]] void add_fiber() {
  running = &fibers.emplace_back();
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {running->stack.get(), 0, kStackBytes};
  makecontext(&context, fiber_main, 0);
  if (__builtin_setjmp(scheduler) == 0) setcontext(&context);
}

[[gnu::noinline]] void resume(unsigned thread) {
  threadIdx = {thread, 0, 0};
  running = &fibers[thread];
  if (__builtin_setjmp(scheduler) == 0)
    jump(running->place.stop == Stop::Start ? running->start : running->paused);
}

bool together(unsigned first, unsigned count) {
  const auto begin = fibers.begin() + first;
  return std::all_of(begin, begin + count, [&](const Fiber& f) { return f.place == begin->place; });
}

/// Up to the block's next barrier, or the end.
void run_warp(unsigned first, bool backwards) {
  do {
    for (unsigned lane = 0; lane < kWarp && fault == cudaSuccess; ++lane)
      resume(first + (backwards ? kWarp - 1 - lane : lane));
    if (fault == cudaSuccess && !together(first, kWarp))
      fault = "not all threads of a warp reach a shuffle, ballot or barrier";
    met = brought;
  } while (fault == cudaSuccess && fibers[first].place.stop == Stop::Warp);
}

void run_block(unsigned threads, bool backwards) {
  for (unsigned thread = 0; thread < threads; ++thread) fibers[thread].place = {};
  while (fault == cudaSuccess && fibers[0].place.stop != Stop::End) {
    for (unsigned first = 0; first < threads && fault == cudaSuccess; first += kWarp)
      run_warp(backwards ? threads - kWarp - first : first, backwards);
    if (fault == cudaSuccess && !together(0, threads))
      fault = "not all threads of a block reach a barrier";
  }
}

}  // namespace

cudaError_t run_grid(const cudaLaunchConfig_t& config, const std::function<void()>& thread) {
  gridDim = config.gridDim;
  blockDim = config.blockDim;
  if (gridDim.x == 0 || gridDim.y == 0 || gridDim.y > 65535 || blockDim.x == 0 || blockDim.x > 1024)
    return "invalid configuration argument";
  if (gridDim.z != 1 || blockDim.y != 1 || blockDim.z != 1 || blockDim.x % kWarp != 0)
    return "only planes of blocks, each one row of whole warps, are emulated";
  while (fibers.size() < blockDim.x) add_fiber();
  kernel = &thread;
  fault = cudaSuccess;
  // From the last to the first: CUDA promises no order.
  for (std::uint64_t block = std::uint64_t{gridDim.x} * gridDim.y; block-- > 0;) {
    blockIdx = {static_cast<unsigned>(block % gridDim.x), static_cast<unsigned>(block / gridDim.x),
                0};
    run_block(blockDim.x, block % 2 == 1);
  }
  running = nullptr;
  return fault;
}

void meet_block(int line) { pause({Stop::Block, line}); }

const WarpValues& meet_warp(unsigned mask, std::uint64_t value, int line) {
  if (mask != 0xFFFFFFFFU) fail("only whole warps are emulated");
  brought[threadIdx.x % kWarp] = value;
  pause({Stop::Warp, line});
  return met;
}

/// What -fsanitize=alignment calls, in place of the sanitizer's library.
// NOLINTNEXTLINE(bugprone-reserved-identifier, misc-use-internal-linkage)
extern "C" void __ubsan_handle_type_mismatch_v1(void* /*site*/, void* /*address*/) {
  if (running == nullptr) std::abort();
  fail("misaligned address");
}

}  // namespace trimtab::emulation
