#include "runtime/own_cut.h"

#include <algorithm>

namespace trimtab {

void run_on_cut(Kernel kernel, const Call& call, Cut cut) {
  Op op{call.op.kind, {}, call.op.attrs};
  Call own{op, call.scalars, call.threads, call.matrices, call.scratch, call.stream};
  const auto narrow = [&](int64_t& first, std::initializer_list<std::size_t> tables) {
    for (const std::size_t table : tables)
      own.matrices[table].rows = std::min(own.matrices[table].rows, cut.count - first);
    first += cut.first;
  };
  if (auto* table = std::get_if<TableAttrs>(&op.attrs)) {
    narrow(table->first_index, {0});
  } else if (auto* head = std::get_if<HeadAttrs>(&op.attrs)) {
    narrow(head->first_word, {1, 3, 7, 9});  // weight, b, and their gradients
  } else {
    std::get<DropoutAttrs>(op.attrs).first_channel += static_cast<std::uint32_t>(cut.first);
  }
  kernel(own);
}

}  // namespace trimtab
