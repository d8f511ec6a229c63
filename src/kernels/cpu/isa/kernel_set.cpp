// The cpu set's table, and its ops on whole buffers: copies, sums and the optimizer.

#include <cmath>
#include <cstring>

#include "kernels/cpu/isa/vector.h"
#include "ops/kinds/adamw.h"
#include "ops/kinds/add.h"
#include "ops/kinds/column_sum.h"
#include "ops/kinds/convert.h"
#include "ops/kinds/rows.h"
#include "ops/kinds/sum.h"
#include "ops/kinds/zero.h"

namespace trimtab::cpu::TRIMTAB_ISA {
namespace {

template <class From, class To>
void convert_row(const From* in, To* out, int64_t count) {
  for_vectors(count, [=](int64_t j, auto lanes) { store(out + j, load(in + j, lanes), lanes); });
}

/// Calls `body` for each piece of a row in parallel: by rows, or by columns for a flat buffer.
template <class Body>
void for_pieces(const Matrix& like, const Body& body) {
  if (like.rows == 1) {
    parallel_ranges(like.cols, 1, [&](int64_t begin, int64_t end) { body(0, begin, end - begin); });
    return;
  }
  parallel_ranges(like.rows, like.cols, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) body(i, 0, like.cols);
  });
}

void zero(const CallOf<ops::Zero>& call) {
  const Matrix& out = call.out;
  for_pieces(out, [&](int64_t i, int64_t first, int64_t count) {
    std::memset(out.block(i, 1, first, count).data, 0,
                static_cast<std::size_t>(count * size_of(out.dtype)));
  });
}

template <class From, class To>
void add_row(const From* in, To* total, int64_t count) {
  for_vectors(count, [=](int64_t j, auto lanes) {
    store(total + j, load(total + j, lanes) + load(in + j, lanes), lanes);
  });
}

void gather_rows(const CallOf<ops::GatherRows>& call) {
  const int64_t first_index = call.attrs.first_index;
  with_type(call.table.dtype, [&]<class From>(From) {
    for_rows(call.out, [&]<class To>(To, int64_t i) {
      const int64_t source = *call.index.row<std::int32_t>(i) - first_index;
      if (!call.addend) std::fill_n(call.out.row<To>(i), call.out.cols, To(0));
      if (call.addend && call.addend.data != call.out.data)
        std::copy_n(call.addend.row<To>(i), call.out.cols, call.out.row<To>(i));
      if (source >= 0 && source < call.table.rows)
        add_row(call.table.row<From>(source), call.out.row<To>(i), call.out.cols);
    });
  });
}

void scatter_add_rows(const CallOf<ops::ScatterAddRows>& call) {
  const TableAttrs attrs = call.attrs;
  with_type(call.table.dtype, [&]<class To>(To) {
    for_column_ranges(call.in, [&]<class From>(From, int64_t first, int64_t count) {
      for (int64_t i = 0; i < call.in.rows; ++i) {
        const int64_t word = *call.index.row<std::int32_t>(i);
        const int64_t target = word - attrs.first_index;
        if (word != attrs.skipped_index && target >= 0 && target < call.table.rows)
          add_row(call.in.row<From>(i) + first, call.table.row<To>(target) + first, count);
      }
    });
  });
}

void add_rows(const Matrix& in, const Matrix& total) {
  for_column_ranges(in, [&]<class T>(T, int64_t first, int64_t count) {
    for (int64_t i = 0; i < in.rows; ++i)
      add_row(in.row<T>(i) + first, total.row<float>(0) + first, count);
  });
}

void accumulate(const CallOf<ops::Accumulate>& call) {
  for_rows(call.in, [&]<class T>(T, int64_t i) {
    add_row(call.in.row<T>(i), call.total.row<float>(i), call.in.cols);
  });
}

/// Short runs are summed in fp32 vectors, and those sums in doubles.
double sum_range(const float* data, int64_t count, bool squares) {
  constexpr int64_t kRun = 512;
  double total = 0;
  for (int64_t first = 0; first < count; first += kRun) {
    Vec run(0);
    for_vectors(std::min(kRun, count - first), [&](int64_t j, auto lanes) {
      const Vec x = load(data + first + j, lanes);
      run = run + (squares ? x * x : x);
    });
    total += sum_lanes(run);
  }
  return total;
}

void sum(const CallOf<ops::Sum>& call) {
  // The parts are fixed, so the result does not depend on the number of threads.
  constexpr int64_t kParts = 128;
  const int64_t size = call.in.rows * call.in.cols;
  const bool squares = call.attrs.squares;
  double parts[kParts] = {};
  parallel_ranges(kParts, size / kParts, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const int64_t first = size * i / kParts;
      parts[i] = sum_range(call.in.row<float>(0) + first, size * (i + 1) / kParts - first, squares);
    }
  });
  for (const double part : parts) *call.total.row<double>(0) += part;
}

void adamw(const CallOf<ops::AdamW>& call) {
  const auto& adam = call.attrs;
  const double rate = call.scalars.learning_rate;
  const auto step = static_cast<double>(call.scalars.step);
  const auto constant = [](double value) { return Vec(static_cast<float>(value)); };
  const Vec clip(call.scalars.gradient_scale);
  const Vec decay = constant(adam.decoupled ? 1 - rate * adam.weight_decay : 1);
  const Vec pull = constant(adam.decoupled ? 0 : adam.weight_decay);
  const Vec mean_rate = constant(1 - adam.beta1);
  const Vec variance_kept = constant(adam.beta2);
  const Vec variance_rate = constant(1 - adam.beta2);
  const Vec unbias = constant(1 / std::sqrt(1 - std::pow(adam.beta2, step)));
  const Vec epsilon = constant(adam.epsilon);
  const Vec step_size = constant(rate / (1 - std::pow(adam.beta1, step)));

  with_type(call.copy.dtype, [&]<class T>(T) {
    // Whole vectors to each thread: where the tails fall could otherwise change the rounding.
    for_column_ranges(call.weight, [&](auto /*type*/, int64_t first, int64_t count) {
      float* w = call.weight.row<float>(0) + first;
      const float* g = call.gradient.row<float>(0) + first;
      float* m = call.mean.row<float>(0) + first;
      float* v = call.variance.row<float>(0) + first;
      T* narrow = call.copy ? call.copy.row<T>(0) + first : nullptr;
      for_vectors(count, [=](int64_t j, auto lanes) {
        const Vec clipped = load(g + j, lanes) * clip + load(w + j, lanes) * pull;
        const Vec old_mean = load(m + j, lanes);
        const Vec new_mean = old_mean + mean_rate * (clipped - old_mean);
        const Vec new_variance =
            load(v + j, lanes) * variance_kept + variance_rate * clipped * clipped;
        const Vec updated = load(w + j, lanes) * decay -
                            step_size * new_mean / (new_variance.sqrt() * unbias + epsilon);
        store(m + j, new_mean, lanes);
        store(v + j, new_variance, lanes);
        store(w + j, updated, lanes);
        if (narrow != nullptr) store(narrow + j, updated, lanes);
      });
    });
  });
}

}  // namespace

void convert(const Matrix& in, const Matrix& out) {
  with_type(in.dtype, [&]<class From>(From) {
    with_type(out.dtype, [&]<class To>(To) {
      for_pieces(in, [&](int64_t i, int64_t first, int64_t count) {
        convert_row(in.row<From>(i) + first, out.row<To>(i) + first, count);
      });
    });
  });
}

// NOLINTNEXTLINE(misc-use-internal-linkage): declared for each instruction set by the caller
KernelSet kernel_set(Bf16Method method) {
#define TRIMTAB_NAME(suffix) "cpu (" C10_STRINGIZE(TRIMTAB_ISA) suffix ")"
  constexpr std::array kNames{TRIMTAB_NAME(""), TRIMTAB_NAME(", emulated bf16"),
                              TRIMTAB_NAME(", bf16"), TRIMTAB_NAME(", bf16 tiles")};
#undef TRIMTAB_NAME
  KernelSet set{kNames[index_of(method)]};
  set.bf16 = method;
  set.add<ops::Zero>(zero);
  set.add<ops::Convert>([](const CallOf<ops::Convert>& call) { convert(call.in, call.out); });
  set.add<ops::Add>([](const CallOf<ops::Add>& call) { add_rows(call.in, call.total); });
  set.add<ops::Accumulate>(accumulate);
  set.add<ops::GatherRows>(gather_rows);
  set.add<ops::ScatterAddRows>(scatter_add_rows);
  set.add<ops::ColumnSum>(
      [](const CallOf<ops::ColumnSum>& call) { add_rows(call.in, call.total); });
  set.add<ops::Sum>(sum);
  set.add<ops::AdamW>(adamw);
  add_byte_state_kernels(set);
  add_dora_kernels(set);
  add_cache_kernels(set);
  add_convolution_kernels(set);
  add_delta_rule_kernels(set);
  add_dequantize_kernels(set);
  add_dropout_kernels(set);
  add_expert_kernels(set);
  add_scalar_kernels(set);
  add_matmul_kernels(set);
  add_attention_kernels(set);
  add_layer_kernels(set);
  add_norm_kernels(set);
  return set;
}

}  // namespace trimtab::cpu::TRIMTAB_ISA
