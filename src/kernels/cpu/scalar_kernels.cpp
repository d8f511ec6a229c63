// The cpu set's ops on a few numbers for each token, which gain nothing from a build for each
// instruction set.

#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "kernels/cpu/parallel.h"
#include "kernels/kernel_set.h"
#include "ops/kinds/heads.h"
#include "ops/kinds/routing.h"

namespace trimtab::cpu {
namespace {

using PerExpert = std::array<float, RouteAttrs::kMostExperts>;

void for_tokens(const Matrix& like, const auto& body) {
  parallel_ranges(like.rows, 8 * like.cols, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) body(i);
  });
}

void with_type(DType dtype, const auto& body) {
  if (dtype == DType::F32) {
    body(float{});
  } else if (dtype == DType::BF16) {
    body(c10::BFloat16{});
  } else {
    body(c10::Half{});
  }
}

template <class A, class B>
float dot(const A* a, const B* b, int64_t count) {
  double sum = 0;
  for (int64_t j = 0; j < count; ++j) sum += static_cast<float>(a[j]) * static_cast<float>(b[j]);
  return static_cast<float>(sum);
}

/// Marks the highest of the values with a 1 among zeros. Of equal ones it takes the first.
void mark_highest(const float* values, int64_t count, int64_t wanted, float* marks) {
  std::fill_n(marks, count, 0.0F);
  for (int64_t found = 0; found < wanted; ++found) {
    int64_t best = -1;
    for (int64_t j = 0; j < count; ++j) {
      if (marks[j] == 0 && (best < 0 || values[j] > values[best])) best = j;
    }
    marks[best] = 1;
  }
}

void keep_best_groups(const RouteAttrs& attrs, int64_t size, PerExpert& merits) {
  PerExpert of_groups{};
  PerExpert marks{};
  for (int64_t g = 0; g < attrs.groups; ++g) {
    mark_highest(merits.data() + g * size, size, 2, marks.data());
    of_groups[index_of(g)] = dot(merits.data() + g * size, marks.data(), size);
  }
  mark_highest(of_groups.data(), attrs.groups, attrs.top_groups, marks.data());
  for (int64_t g = 0; g < attrs.groups; ++g) {
    if (marks[index_of(g)] == 0) std::fill_n(merits.data() + g * size, size, -INFINITY);
  }
}

void route(const CallOf<ops::Route>& call) {
  const RouteAttrs& attrs = call.attrs;
  const int64_t experts = call.logits.cols;
  for_tokens(call.logits, [&](int64_t i) {
    const float* logits = call.logits.row<float>(i);
    float* scores = call.scores.row<float>(i);
    float* chosen = call.chosen.row<float>(i);
    const float top = attrs.sigmoid ? 0 : *std::max_element(logits, logits + experts);
    for (int64_t e = 0; e < experts; ++e) {
      scores[e] = attrs.sigmoid ? 1 / (1 + std::exp(std::min(-logits[e], 64.0F)))
                                : std::exp(std::max(logits[e] - top, -64.0F));
    }
    const double all = attrs.sigmoid ? 1 : std::accumulate(scores, scores + experts, 0.0);
    PerExpert merits;  // NOLINT(cppcoreguidelines-pro-type-member-init)
    for (int64_t e = 0; e < experts; ++e) {
      scores[e] /= static_cast<float>(all);
      merits[index_of(e)] = scores[e] + (call.bias ? call.bias.row<float>(0)[e] : 0);
    }
    if (attrs.top_groups < attrs.groups) keep_best_groups(attrs, experts / attrs.groups, merits);
    mark_highest(merits.data(), experts, attrs.top_k, chosen);
    const float factor =
        attrs.scale / (attrs.normalised ? dot(scores, chosen, experts) + 1e-20F : 1);
    for (int64_t e = 0; e < experts; ++e)
      call.weights.row<float>(i)[e] = chosen[e] == 0 ? 0 : scores[e] * factor;
  });
}

void route_backward(const CallOf<ops::RouteBackward>& call) {
  const RouteAttrs& attrs = call.attrs;
  const int64_t experts = call.weights.cols;
  for_tokens(call.weights, [&](int64_t i) {
    const float* weights = call.weights.row<float>(i);
    const float* scores = call.scores.row<float>(i);
    const float* dweights = call.dweights.row<float>(i);
    const float* dscores = call.dscores ? call.dscores.row<float>(i) : nullptr;
    const float along = dot(weights, dweights, experts);
    const float of_balance = dscores != nullptr ? dot(scores, dscores, experts) : 0;
    for (int64_t e = 0; e < experts; ++e) {
      float d = weights[e] * (dweights[e] - (attrs.normalised ? along / attrs.scale : 0));
      if (attrs.sigmoid) d *= 1 - scores[e];
      if (!attrs.sigmoid && !attrs.normalised) d -= scores[e] * along;
      if (dscores != nullptr) d += scores[e] * (dscores[e] - of_balance);
      call.dlogits.row<float>(i)[e] = d;
    }
  });
}

void balance(const CallOf<ops::Balance>& call) {
  const int64_t experts = call.chosen.cols;
  const float weight = call.attrs.coefficient * call.scalars.row_scale;
  for (int64_t row = 0, first = 0; row < call.row_ends.rows; ++row) {
    const int64_t end = *call.row_ends.row<std::int32_t>(row);
    const auto count = static_cast<float>((end - first) * call.attrs.layers);
    const float factor = end - first > 1 ? static_cast<float>(experts) / (count * count) : 0;
    PerExpert slopes{};
    for (int64_t i = first; i < end; ++i) {
      std::transform(slopes.begin(), slopes.begin() + experts, call.chosen.row<float>(i),
                     slopes.begin(), std::plus{});
    }
    for (; first < end; ++first) {
      *call.losses.row<float>(first) =
          factor * dot(slopes.data(), call.scores.row<float>(first), experts);
      for (int64_t e = 0; e < experts; ++e)
        call.dscores.row<float>(first)[e] = slopes[index_of(e)] * factor * weight;
    }
  }
}

void add_heads(const CallOf<ops::AddHeads>& call) {
  const auto [heads, channels, from, to] = call.attrs;
  const int64_t summed = to.head_step == 0 ? heads : 1;
  with_type(call.in.dtype, [&]<class T>(T) {
    for_tokens(call.in, [&](int64_t i) {
      for (int64_t head = 0; head < heads; head += summed) {
        const T* in = call.in.row<T>(i) + head * from.head_step + from.first;
        T* out = call.out.row<T>(i) + head * to.head_step + to.first;
        for (int64_t j = 0; j < channels; ++j) {
          auto sum = static_cast<float>(out[j * to.step]);
          for (int64_t h = 0; h < summed; ++h)
            sum += static_cast<float>(in[h * from.head_step + j * from.step]);
          out[j * to.step] = sum;
        }
      }
    });
  });
}

void sinks(const CallOf<ops::Sinks>& call) {
  const int64_t dim = call.out.cols / call.sinks.cols;
  with_type(call.out.dtype, [&]<class T>(T) {
    for_tokens(call.out, [&](int64_t i) {
      for (int64_t head = 0; head < call.sinks.cols; ++head) {
        float& total = call.logsumexp.row<float>(i)[head];
        const float above = call.sinks.row<float>(0)[head] - total;
        const float kept = 1 / (1 + std::exp(std::min(above, 64.0F)));
        total += std::max(above, 0.0F) + std::log1p(std::exp(-std::abs(above)));
        T* out = call.out.row<T>(i) + head * dim;
        for (int64_t j = 0; j < dim; ++j) out[j] = static_cast<float>(out[j]) * kept;
      }
    });
  });
}

void sinks_gradient(const CallOf<ops::SinksGradient>& call) {
  const int64_t dim = call.out.cols / call.sinks.cols;
  with_type(call.out.dtype, [&]<class T>(T) {
    parallel_ranges(call.sinks.cols, call.out.rows * dim, [&](int64_t begin, int64_t end) {
      for (int64_t head = begin; head < end; ++head) {
        double sum = 0;
        for (int64_t i = 0; i < call.out.rows; ++i) {
          sum += std::exp(call.sinks.row<float>(0)[head] - call.logsumexp.row<float>(i)[head]) *
                 dot(call.out.row<T>(i) + head * dim, call.dout.row<T>(i) + head * dim, dim);
        }
        call.dsinks.row<float>(0)[head] -= static_cast<float>(sum);
      }
    });
  });
}

}  // namespace

void add_scalar_kernels(KernelSet& set) {  // NOLINT(misc-use-internal-linkage): in isa/vector.h
  set.add<ops::Route>(route);
  set.add<ops::RouteBackward>(route_backward);
  set.add<ops::Balance>(balance);
  set.add<ops::AddHeads>(add_heads);
  set.add<ops::Sinks>(sinks);
  set.add<ops::SinksGradient>(sinks_gradient);
}

}  // namespace trimtab::cpu
