// The files of check/ops are compiled here, all at once, because each needs ATen's slow headers.

#include "kernels/check/catalog.h"

#include "core/text.h"
#include "kernels/check/ops/activation.h"
#include "kernels/check/ops/adamw.h"
#include "kernels/check/ops/add.h"
#include "kernels/check/ops/attention.h"
#include "kernels/check/ops/byte_state.h"
#include "kernels/check/ops/cache.h"
#include "kernels/check/ops/column_sum.h"
#include "kernels/check/ops/convert.h"
#include "kernels/check/ops/convolution.h"
#include "kernels/check/ops/delta_rule.h"
#include "kernels/check/ops/dequantize.h"
#include "kernels/check/ops/dora.h"
#include "kernels/check/ops/dropout.h"
#include "kernels/check/ops/experts.h"
#include "kernels/check/ops/head.h"
#include "kernels/check/ops/heads.h"
#include "kernels/check/ops/lora.h"
#include "kernels/check/ops/matmul.h"
#include "kernels/check/ops/norm.h"
#include "kernels/check/ops/packed_matmul.h"
#include "kernels/check/ops/residual.h"
#include "kernels/check/ops/rope.h"
#include "kernels/check/ops/routing.h"
#include "kernels/check/ops/rows.h"
#include "kernels/check/ops/scale.h"
#include "kernels/check/ops/sum.h"
#include "kernels/check/ops/transpose_heads.h"
#include "kernels/check/ops/zero.h"
#include "trimtab/error.h"

namespace trimtab {

const std::vector<OpChecks>& catalog() {
  using namespace checks;
  static const std::vector<OpChecks> all{zero_checks(),
                                         convert_checks(),
                                         dequantize_checks(),
                                         add_checks(),
                                         rows_checks(),
                                         matmul_checks(),
                                         packed_matmul_checks(),
                                         lora_checks(),
                                         column_sum_checks(),
                                         dropout_checks(),
                                         residual_checks(),
                                         norm_checks(),
                                         transpose_heads_checks(),
                                         rope_checks(),
                                         attention_checks(),
                                         activation_checks(),
                                         scale_checks(),
                                         convolution_checks(),
                                         delta_rule_checks(),
                                         heads_checks(),
                                         routing_checks(),
                                         expert_checks(),
                                         head_checks(),
                                         sum_checks(),
                                         byte_state_checks(),
                                         dora_checks(),
                                         cache_checks(),
                                         adamw_checks()};
  return all;
}

const OpFormula& formula_of(std::string_view op) {
  for (const OpChecks& entry : catalog()) {
    const auto found = std::ranges::find(entry.formulas, op, &OpFormula::op);
    if (found != entry.formulas.end()) return *found;
  }
  throw InvalidProgram(cat(op, " has no formula"));
}

}  // namespace trimtab
