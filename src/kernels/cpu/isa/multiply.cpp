// A matmul on all threads. Each takes a tile of the result at a time and packs its own operands, so
// they meet only at the end. The order of an element's sum follows from the depth alone.

#include "kernels/cpu/isa/panels.h"

namespace trimtab::cpu::TRIMTAB_ISA {
namespace {

/// Fills an fp32 tile with the sum of those that are given.
void start(const Matrix& tile, const Matrix& addend, const Matrix& bias) {
  for_rows(addend ? addend : tile, [&]<class T>(T, int64_t i) {
    const T* in = addend ? addend.row<T>(i) : nullptr;
    const float* offsets = bias.row<float>(0);
    float* out = tile.row<float>(i);
    for_vectors(tile.cols, [=](int64_t j, auto lanes) {
      const Vec sum = in != nullptr ? load(in + j, lanes) : Vec(0);
      store(out + j, offsets != nullptr ? sum + load(offsets + j, lanes) : sum, lanes);
    });
  });
}

/// Part `index` of `total` things, cut at multiples of `unit`.
Cut cut_at(int64_t unit, int64_t total, int64_t parts, int64_t index) {
  const auto [first, count] = Cut::of(ceil_div(total, unit), parts, index);
  return {first * unit, std::min(count * unit, total - first * unit)};
}

class Tiles {
 public:
  explicit Tiles(const Gemm& gemm) : gemm_(gemm), depth_(block_depth(depth_of(gemm))) {
    using namespace cpu_tile;
    constexpr int64_t kLeastWidth = std::max<int64_t>(96, 2 * kPanel);
    constexpr int64_t kLeastHeight = 24;
    const int64_t threads = gemm.threads;
    across_ =
        ceil_div(gemm.out.cols, std::min(kWidth, kBlock / depth_ / kWidestPanel * kWidestPanel));
    down_ = ceil_div(gemm.out.rows, kHeight);
    // Threads get about as many each. Narrower tiles are better than lower ones, which each pack b
    // again.
    const auto even = [&] {
      return round_up(count(), threads) - count() <= threads / 10 || count() > 16 * threads;
    };
    while (!even() && gemm.out.cols / (across_ + 1) >= kLeastWidth) ++across_;
    while (!even() && gemm.out.rows / (down_ + 1) >= kLeastHeight) ++down_;
  }

  [[nodiscard]] int64_t count() const { return across_ * down_; }

  void multiply(int64_t index, int thread) const {
    const auto scratch = [&](const Scratch& part) { return part.share(thread, gemm_.threads); };
    const ops::GemmTiles<Scratch>& tiles = gemm_.scratch.tiles;
    const auto [m0, m] = cut_at(kStrip, gemm_.out.rows, down_, index / across_);
    const auto [n0, n] = cut_at(kPanel, gemm_.out.cols, across_, index % across_);
    const auto [transpose_a, transpose_b, alpha] = gemm_.attrs;
    const Matrix out = gemm_.out.block(m0, m, n0, n);
    const Matrix sum = out.dtype == DType::F32 ? out : scratch(tiles.out).matrix(m, n);
    const Matrix addend = gemm_.addend.block(m0, m, n0, n);
    const bool started = addend || gemm_.bias || depth_of(gemm_) == 0;
    if (started && (addend.data != sum.data || gemm_.bias))
      start(sum, addend, gemm_.bias.block(0, 1, n0, n));

    const bool copied = transpose_a || gemm_.a.dtype != DType::F32;
    const int64_t height = copied ? cpu_tile::kRows : m;
    for (int64_t k0 = 0; k0 < depth_of(gemm_); k0 += depth_) {
      const int64_t k = std::min(depth_, depth_of(gemm_) - k0);
      const Panels b =
          pack_panels(block_of(gemm_.b, transpose_b, k0, k, n0, n), transpose_b, scratch(tiles.b));
      for (int64_t i = 0; i < m; i += height) {
        const Matrix rows = sum.row_block(i, std::min(height, m - i));
        const Matrix a = block_of(gemm_.a, transpose_a, m0 + i, rows.rows, k0, k);
        multiply_panels(copied ? pack_strips(a, transpose_a, scratch(tiles.a)) : Strips::of(a), b,
                        rows, alpha, started || k0 > 0);
      }
    }
    if (sum.data != out.data) convert(sum, out);
  }

 private:
  /// One pass is best. If there have to be several, shallower blocks can be wider.
  static int64_t block_depth(int64_t depth) {
    constexpr int64_t kShallow = 384;
    if (depth <= cpu_tile::kDepth) return std::max<int64_t>(depth, 1);
    return round_up(ceil_div(depth, ceil_div(depth, kShallow)), 16);
  }

  const Gemm& gemm_;
  int64_t depth_;
  int64_t across_;
  int64_t down_;
};

}  // namespace

void multiply(const Gemm& gemm) {
  if (gemm.out.rows == 0 || gemm.out.cols == 0) return;
  const Tiles tiles(gemm);
  parallel_tasks(tiles.count(), gemm.threads,
                 [&](int64_t index, int thread) { tiles.multiply(index, thread); });
}

}  // namespace trimtab::cpu::TRIMTAB_ISA
