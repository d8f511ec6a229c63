#pragma once

#include "ops/definition.h"
#include "ops/kinds/matmul.h"

namespace trimtab {

struct HeadAttrs {
  float lora_scale = 0;
  int64_t first_word = 0;  ///< Of the slice of the vocabulary that the weight covers.
  float softcap = 0;       ///< If positive, a logit z becomes softcap tanh(z / softcap).
};

namespace ops {

/// An op on the logits x weight' + lora_scale u b', which exist for a chunk of rows at a time.
struct OnLogits : Definition {
  using Attrs = HeadAttrs;
  template <class T>
  struct Parts {
    GemmTiles<T> tiles = {};
    T logits = part<T>("logits");
    T dlogits = part<T>("logits");  ///< A GPU rounds them to x's dtype, for its tensor cores.
    T slopes = part<T>("slopes");   ///< The aten set's, of the soft cap, for a few rows.
  };

  template <class T>
  struct Gradients {
    T dx = {};
    T dweight = {};
    T du = {};
    T db = {};

    [[nodiscard]] bool any() const { return dx || dweight || du || db; }
  };

  /// Those that the op has operands for.
  static auto gradients_of(const auto& op) {
    using Found = Gradients<decltype(op.x)>;
    if constexpr (requires { op.dx; }) {
      return Found{op.dx, op.dweight, op.du, op.db};
    } else {
      return Found{};
    }
  }

  static void expect_inputs(const auto& op) {
    const Extent vocabulary{op.weight.rows.capacity};
    require(static_cast<bool>(op.u) == static_cast<bool>(op.b), "u and b come together",
            {{"u.cols", op.u.cols}, {"b.cols", op.b.cols}});
    expect_real("x", op.x);
    expect_real("weight", op.weight, vocabulary, op.x.cols);
    expect("u", op.u, op.x.dtype, op.x.rows, op.u.cols);
    expect_real("b", op.b, vocabulary, op.u.cols);
    expect("labels", op.labels, DType::I32, op.x.rows, 1);
  }

  /// `dtype` is that of dx and du.
  static void expect_gradients(const auto& op, DType dtype) {
    require(op.u || (!op.du && !op.db), "du and db come only with u and b",
            {{"du.cols", op.du.cols}, {"db.cols", op.db.cols}});
    expect("dx", op.dx, dtype, op.x.rows, op.x.cols);
    expect("dweight", op.dweight, DType::F32, op.weight.rows, op.x.cols);
    expect("du", op.du, dtype, op.x.rows, op.u.cols);
    expect("db", op.db, DType::F32, op.weight.rows, op.u.cols);
  }

  static Parts<int64_t> scratch(const auto& op, const Target& target) {
    using std::min;
    const Gradients<View> wanted = gradients_of(op);
    const int64_t tokens = op.x.rows.capacity;
    const int64_t vocabulary = op.weight.rows.capacity;
    int64_t rows = min(tokens, tile::logit_rows(vocabulary, target.device));
    // Without an fp32 gradient of the head to read and write for each chunk, smaller ones keep a
    // GPU busy. These logits would be the peak of a LoRA job.
    if (!wanted.dweight && vocabulary > 65536) rows = min<int64_t>(rows, 512);
    // The cpu set loses little on smaller chunks yet, so there they shrink with the capacity.
    if (!wanted.dweight && target.device == Device::Cpu && target.kernels == Kernels::Cpu)
      rows = min(rows, std::max<int64_t>(128, tokens / 4));
    // The cpu set may narrow them too, but in place.
    const DType dlogits =
        target.device == Device::Cuda || !is_aten(target) ? op.x.dtype : DType::F32;
    Parts<int64_t> parts{.logits = rows * tile::logit_stride(vocabulary)};
    if (target.device == Device::Cuda && dlogits != DType::F32 && wanted.any())
      parts.dlogits = parts.logits / 2;
    if (is_aten(target) && op.attrs.softcap > 0 && wanted.any())
      parts.slopes =
          std::clamp<int64_t>(block_elements(target.device) / vocabulary, 1, rows) * vocabulary;
    // A rank whose cut is a word shorter may get more rows into the same space.
    if (op.cut != 0) rows = min(tokens, parts.logits / tile::logit_stride(vocabulary - 1));
    const auto room = [&](const Product& product) { make_room(parts.tiles, product, target); };
    const auto add = [&](const View& in, const View& matrix, const View& din, const View& dmatrix) {
      if (in) room({rows, vocabulary, in.cols, in.dtype, matrix.dtype, DType::F32});
      if (din) room({rows, in.cols, vocabulary, dlogits, matrix.dtype, din.dtype});
      if (dmatrix)
        room({vocabulary, in.cols, rows, dlogits, in.dtype, DType::F32, /*transpose_a=*/true});
    };
    add(op.x, op.weight, wanted.dx, wanted.dweight);
    add(op.u, op.b, wanted.du, wanted.db);
    return parts;
  }

  static double flops(const auto& op, const Batch& batch) {
    const Gradients<View> wanted = gradients_of(op);
    const auto products = [](const View& din, const View& dmatrix) {
      return 1 + (din ? 1 : 0) + (dmatrix ? 1 : 0);
    };
    const int64_t width = op.x.cols * products(wanted.dx, wanted.dweight) +
                          op.u.cols * products(wanted.du, wanted.db);
    return 2 * batch.rows_of(op.x) * static_cast<double>(op.weight.rows.capacity * width);
  }

  static AtenPasses aten_passes(const auto& op) {
    View logits = op.x;
    logits.cols = op.weight.rows.capacity;
    return {7, logits};
  }

  static void take_cut(auto& operands, Attrs& attrs, Cut cut) {
    const auto unpad = [&](auto& table) {
      table.rows = std::min(table.rows, cut.count - attrs.first_word);
    };
    unpad(operands.weight);
    unpad(operands.b);
    if constexpr (requires { operands.dweight; }) {
      unpad(operands.dweight);
      unpad(operands.db);
    }
    attrs.first_word += cut.first;
  }
};

/// Each row's cross-entropy, and the gradients of the losses' sum times the step's loss scale. A
/// hit is 1 where no logit is above the label's, and else 0.
struct HeadLoss : OnLogits {
  static constexpr std::string_view kName = "head_loss";
  template <class T>
  struct Operands {
    T x = operand<T>("x", Read);
    T weight = operand<T>("weight", Read);
    T u = operand<T>("u", Read, kOptional);
    T b = operand<T>("b", Read, kOptional);
    T labels = operand<T>("labels", Read);
    T losses = operand<T>("losses", Write);
    T hits = operand<T>("hits", Write, kOptional);
    T dx = operand<T>("dx", Write, kOptional);
    T dweight = operand<T>("dweight", Update, kOptional);
    T du = operand<T>("du", Write, kOptional);
    T db = operand<T>("db", Update, kOptional);
  };

  static void check(const auto& op) {
    expect_inputs(op);
    expect("losses", op.losses, DType::F32, op.x.rows, 1);
    expect_like("hits", op.hits, op.losses);
    expect_gradients(op, op.x.dtype);
  }
};

/// The first step for a head that is present a slice at a time. Of each slice's logits: the
/// logarithm of their sum of exponentials; the label's logit if it is among them, else 0; and the
/// highest.
struct HeadStatistics : OnLogits {
  static constexpr int64_t kWidth = 3;
  static constexpr std::string_view kName = "head_statistics";
  template <class T>
  struct Operands {
    T x = operand<T>("x", Read);
    T weight = operand<T>("weight", Read);
    T u = operand<T>("u", Read, kOptional);
    T b = operand<T>("b", Read, kOptional);
    T labels = operand<T>("labels", Read);
    T statistics = operand<T>("statistics", Write);
  };

  static void check(const auto& op) {
    expect_inputs(op);
    expect("statistics", op.statistics, DType::F32, op.x.rows, kWidth);
  }
};

/// Joins those of all slices, which lie side by side.
struct HeadCombine : Definition {
  static constexpr std::string_view kName = "head_combine";
  template <class T>
  struct Operands {
    T statistics = operand<T>("statistics", Read);
    T logsumexp = operand<T>("logsumexp", Write);
    T losses = operand<T>("losses", Write);
    T hits = operand<T>("hits", Write, kOptional);
  };
  template <class T>
  using Parts = Blocks<T>;

  static void check(const auto& op) {
    expect("statistics", op.statistics, DType::F32, op.statistics.rows,
           round_up(op.statistics.cols, HeadStatistics::kWidth));
    expect("logsumexp", op.logsumexp, DType::F32, op.statistics.rows, 1);
    expect_like("losses", op.losses, op.logsumexp);
    expect_like("hits", op.hits, op.logsumexp);
  }
  static Parts<int64_t> scratch(const auto& op, const Target& target) {
    return row_blocks(1, op.statistics, target);
  }
};

/// Computes a slice's logits again, and adds its share to each gradient, all in fp32. Each row's
/// loss counts as much as its weight says.
struct HeadBackward : OnLogits {
  static constexpr std::string_view kName = "head_backward";
  template <class T>
  struct Operands {
    T x = operand<T>("x", Read);
    T weight = operand<T>("weight", Read);
    T u = operand<T>("u", Read, kOptional);
    T b = operand<T>("b", Read, kOptional);
    T labels = operand<T>("labels", Read);
    T logsumexp = operand<T>("logsumexp", Read);
    T weights = operand<T>("weights", Read, kOptional);
    T dx = operand<T>("dx", Update, kOptional);
    T dweight = operand<T>("dweight", Update, kOptional);
    T du = operand<T>("du", Update, kOptional);
    T db = operand<T>("db", Update, kOptional);
  };

  static void check(const auto& op) {
    expect_inputs(op);
    expect("logsumexp", op.logsumexp, DType::F32, op.x.rows, 1);
    expect_like("weights", op.weights, op.logsumexp);
    expect_gradients(op, DType::F32);
  }
};

}  // namespace ops
}  // namespace trimtab
