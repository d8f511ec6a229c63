#include "train/row_losses.h"

#include <algorithm>
#include <numeric>

namespace trimtab {

RowLosses::RowLosses(const Preference& objective, const ObjectiveSettings& settings,
                     const RowFile& file, const RowList& rows, int64_t batch_rows)
    : objective_(objective),
      file_(file),
      rows_(rows),
      batch_rows_(index_of(batch_rows)),
      discount_(settings.ld_alpha.value_or(1)),
      estimates_kl_(settings.estimates_kl()),
      batches_(index_of(ceil_div(std::ssize(rows), batch_rows))),
      own_(kNotes * rows.size()) {
  for (std::size_t place = 0; place < rows.size(); ++place) {
    places_[rows[place]] = place;
    const std::size_t batch = place / batch_rows_;
    batches_[batch].mean_tokens +=
        static_cast<double>(file.supervised(rows[place], 0)) / static_cast<double>(rows_in(batch));
  }
}

void RowLosses::for_tokens(int64_t row, const auto& body) const {
  const double sign = file_.is_scored() ? 1 : -1;  // the head gives negative log-probabilities
  const int64_t shorter =
      std::min(file_.supervised(row, 0), file_.supervised(row, file_.sequences() - 1));
  for (int which = 0; which < file_.sequences(); ++which) {
    const Note note = which == 0 && row < file_.size() ? First : Second;
    for (int64_t i = 0; i < file_.supervised(row, which); ++i)
      body(note, i < shorter ? sign : sign * discount_);
  }
}

void RowLosses::take_values(const RowList& packed, const float* values) {
  for (const int64_t row : packed) {
    double* notes = &own_[kNotes * place_of(row)];
    for_tokens(row, [&](Note which, double factor) {
      notes[which] += factor * *values;
      if (which == First) notes[Undiscounted] -= *values;
      ++values;
    });
  }
}

void RowLosses::take_hits(const RowList& packed, const float* hits) {
  for (const int64_t row : packed) {
    own_[kNotes * place_of(row) + Hits] = std::reduce(hits, hits + file_.supervised(row, 0), 0.0);
    hits += file_.supervised(row);
  }
}

Outcome RowLosses::outcome(std::size_t place, const std::vector<double>& notes) const {
  const int64_t row = rows_[place];
  const auto variable = [&](Note which) {
    return Dual::variable(notes[kNotes * place + which], which);
  };
  Outcome found{.values = {variable(First), variable(Second)},
                .undiscounted = variable(Undiscounted),
                .mark = file_.mark(row),
                .hits = notes[kNotes * place + Hits]};
  for (int which = 0; which < file_.sequences(); ++which)
    found.tokens[index_of(which)] = static_cast<double>(file_.supervised(row, which));
  if (!file_.reference().empty())
    std::ranges::copy(file_.reference().subspan(2 * index_of(row), 2), found.reference.begin());
  return found;
}

void RowLosses::write_weights(const RowList& packed, double scale, float* weights) const {
  for (const int64_t row : packed) {
    const std::size_t batch = place_of(row) / batch_rows_;
    const Dual loss = objective_.loss(outcome(place_of(row), own_), batches_[batch]) * scale /
                      static_cast<double>(batches_.size() * rows_in(batch));
    for_tokens(row, [&](Note which, double factor) {
      *weights++ = static_cast<float>(factor * loss.slopes[which] -
                                      (which == First ? loss.slopes[Undiscounted] : 0));
    });
  }
}

void RowLosses::forget(int64_t row) {
  const bool is_kl = row >= file_.size();
  for (const Note note : {First, Second, Undiscounted, Hits}) {
    if (!estimates_kl_ || is_kl == (note == Second)) own_[kNotes * place_of(row) + note] = 0;
  }
}

void RowLosses::share(const Sum& sum) {
  sum(all_ = own_);
  for (std::size_t batch = 0; estimates_kl_ && batch < batches_.size(); ++batch) {
    double total = 0;
    for (std::size_t i = 0; i < rows_in(batch); ++i)
      total += outcome(batch * batch_rows_ + i, all_).log_ratio(1).value;
    batches_[batch].kl = std::max(total / static_cast<double>(rows_in(batch)), 0.0);
  }
}

Means RowLosses::means(bool by_rows) const {
  Means means;
  std::vector<Outcome> rows;
  for (std::size_t batch = 0; batch < batches_.size(); ++batch) {
    rows.clear();
    for (std::size_t i = 0; i < rows_in(batch); ++i)
      rows.push_back(outcome(batch * batch_rows_ + i, all_));
    Metrics metrics = objective_.metrics(rows, batches_[batch]);
    metrics[kLoss] =
        mean_of(rows, [&](const Outcome& row) { return objective_.loss(row, batches_[batch]); });
    const double weight = by_rows ? static_cast<double>(rows.size()) : 1;
    for (const auto& [name, value] : metrics) means[name] += {value * weight, weight};
  }
  return means;
}

void RowLosses::write_reference(std::span<double> reference) const {
  for (std::size_t place = 0; place < rows_.size(); ++place)
    std::copy_n(&all_[kNotes * place], 2, &reference[2 * index_of(rows_[place])]);
}

}  // namespace trimtab
