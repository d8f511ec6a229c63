// A matmul on all threads. Each takes a tile of the result at a time and packs its own operands, so
// they meet only at the end. The order of an element's sum follows from the depth alone.

#include "kernels/cpu/isa/multiply.h"

#include "kernels/cpu/isa/panels.h"

namespace trimtab::cpu::TRIMTAB_ISA {
namespace {

/// Fills an fp32 tile with the sum of those that are given.
void start(const Matrix& tile, const Matrix& addend, const Matrix& bias) {
  for_rows(addend ? addend : tile, [&]<class T>(T, int64_t i) {
    const T* in = addend ? addend.row<T>(i) : nullptr;
    const int64_t stride = addend.stride;
    const float* offsets = bias.row<float>(0);
    float* out = tile.row<float>(i);
    for_vectors(tile.cols, [=](int64_t j, auto lanes) {
      const Vec sum = in != nullptr ? load_from_block(in + j, stride, lanes) : Vec(0);
      store(out + j, offsets != nullptr ? sum + load(offsets + j, lanes) : sum, lanes);
    });
  });
}

/// Part `index` of `total` things, cut at multiples of `unit`.
Cut cut_at(int64_t unit, int64_t total, int64_t parts, int64_t index) {
  const auto [first, count] = Cut::of(ceil_div(total, unit), parts, index);
  return {first * unit, std::min(count * unit, total - first * unit)};
}

/// A block of the right operand takes a little over half of the L2 cache.
int64_t block_words() {
  return std::clamp(l2_cache_bytes() * 9 / 16 / 4, cpu_tile::kBlock / 2, cpu_tile::kBlock);
}

class Tiles {
 public:
  Tiles(const Gemm& gemm, Bf16Method method, const Fusion& fusion)
      : gemm_(gemm), fusion_(fusion), method_(method) {
    using namespace cpu_tile;
    constexpr int64_t kLeastWidth = std::max<int64_t>(96, 2 * kPanel);
    constexpr int64_t kLeastHeight = 24;
    const int64_t threads = gemm.threads;
    const int64_t words = block_depth(ceil_div(depth_of(gemm), numbers_in_word(method)));
    depth_ = words * numbers_in_word(method);
    across_ = ceil_div(gemm.out.cols,
                       std::min(kWidth, block_words() / words / kWidestPanel * kWidestPanel));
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
    const auto own = [&](const Scratch& part) { return part.share(thread, gemm_.threads); };
    const ops::GemmTiles<Scratch>& tiles = gemm_.scratch.tiles;
    const Scratch staging = own(fusion_.staging);
    const auto [m0, m] = cut_at(kStrip, gemm_.out.rows, down_, index / across_);
    const auto [n0, n] = cut_at(kPanel, gemm_.out.cols, across_, index % across_);
    const int64_t total = depth_of(gemm_);
    const bool in_place = gemm_.out.dtype == DType::F32 && !fusion_.take_out;
    const bool started = gemm_.addend || gemm_.bias || total == 0;

    for (int64_t k0 = 0; k0 < std::max<int64_t>(total, 1); k0 += depth_) {
      const int64_t k = std::min(depth_, total - k0);
      const Panels b = right(k0, k, n0, n, own(tiles.b), staging);
      for (int64_t i = 0; i < m; i += cpu_tile::kRows) {
        const int64_t rows = std::min(cpu_tile::kRows, m - i);
        const Matrix out = gemm_.out.block(m0 + i, rows, n0, n);
        // Sums that one pass finishes all take the same place, which stays in the cache.
        const int64_t above = k == total ? 0 : i;
        const Matrix sum =
            in_place ? out : own(tiles.out).matrix(above + rows, n).row_block(above, rows);
        const Matrix addend = gemm_.addend.block(m0 + i, rows, n0, n);
        if (k0 == 0 && started && (addend.data != sum.data || gemm_.bias))
          start(sum, addend, gemm_.bias.block(0, 1, n0, n));
        if (k > 0) {
          multiply_panels(left(m0 + i, rows, k0, k, own(tiles.a), staging), b, sum,
                          gemm_.attrs.alpha, started || k0 > 0);
        }
        if (in_place || k0 + k < total) continue;
        fusion_.take_out ? fusion_.take_out(m0 + i, n0, sum) : convert(sum, out);
      }
    }
  }

 private:
  /// In words. One pass is best. If there have to be several, shallower blocks can be wider.
  static int64_t block_depth(int64_t depth) {
    constexpr int64_t kShallow = 384;
    if (depth <= cpu_tile::kDepth) return std::max<int64_t>(depth, 1);
    return round_up(ceil_div(depth, ceil_div(depth, kShallow)), 32);
  }

  [[nodiscard]] Strips left(int64_t m0, int64_t m, int64_t k0, int64_t k, const Scratch& room,
                            const Scratch& staging) const {
    const bool transposed = gemm_.attrs.transpose_a;
    if (fusion_.make_a) {
      const Matrix made = staging.matrix(m, k, gemm_.a.dtype);
      fusion_.make_a(m0, k0, made);
      return strips_of(made, /*transposed=*/false, method_, room);
    }
    // The rows of a transposed matrix would each take a cache line for a few numbers.
    return (transposed ? pack_strips : strips_of)(block_of(gemm_.a, transposed, m0, m, k0, k),
                                                  transposed, method_, room);
  }

  [[nodiscard]] Panels right(int64_t k0, int64_t k, int64_t n0, int64_t n, const Scratch& room,
                             const Scratch& staging) const {
    const bool transposed = gemm_.attrs.transpose_b;
    if (!fusion_.make_b)
      return pack_panels(block_of(gemm_.b, transposed, k0, k, n0, n), transposed, method_, room);
    using cpu_tile::kLines;
    const Panels panels = Panels::in(room, k, n, method_);
    const auto [first_line, lines, first, length] =
        transposed ? std::array{n0, n, k0, k} : std::array{k0, k, n0, n};
    for (int64_t i = 0; i < lines; i += kLines) {
      const Matrix made = staging.matrix(std::min(kLines, lines - i), length, gemm_.b.dtype);
      fusion_.make_b(first_line + i, first, made);
      pack_into(panels, transposed ? 0 : i, transposed ? i : 0, made, transposed);
    }
    return panels;
  }

  const Gemm& gemm_;
  const Fusion& fusion_;
  Bf16Method method_;
  int64_t depth_;
  int64_t across_;
  int64_t down_;
};

}  // namespace

void multiply(const Gemm& gemm, Bf16Method method, const Fusion& fusion) {
  if (gemm.out.rows == 0 || gemm.out.cols == 0 || multiply_thin(gemm, fusion)) return;
  const Tiles tiles(gemm, method_for(gemm.a.dtype, gemm.b.dtype, method), fusion);
  parallel_tasks(tiles.count(), gemm.threads,
                 [&](int64_t index, int thread) { tiles.multiply(index, thread); });
}

}  // namespace trimtab::cpu::TRIMTAB_ISA
