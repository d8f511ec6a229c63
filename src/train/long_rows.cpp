// Takes rows that exceed a micro-batch through the segments of compile/tiles.h. Each context group
// has one row at a time. All groups take as many rounds, with tiles of their own size, as they may
// meet in every segment.

#include <algorithm>

#include "train/session.h"

namespace trimtab {

class Session::LongRows {
 public:
  LongRows(Session& session, const TileSegments& segments, const RowFile& file, RandomKey key)
      : session_(session),
        ids_(segments),
        shape_(segments.shape),
        file_(file),
        key_(key),
        mesh_(session.job_.program.mesh),
        rank_(mesh_.index(Axis::Context, session.resources_.rank())) {}

  /// Together they are that share of the step.
  void run(RowList rows, double share) {
    std::ranges::stable_sort(rows, std::greater{}, [&](int64_t row) { return file_.length(row); });
    const auto groups = index_of(mesh_.size(Axis::Data) / shape_.ranks);
    const auto group = index_of(mesh_.index(Axis::Data, session_.resources_.rank()) / shape_.ranks);
    const auto wave = [&](std::size_t first) {
      return std::span(rows).subspan(first, std::min(groups, rows.size() - first));
    };
    int64_t tiles = 0;
    for (std::size_t first = 0; first < rows.size(); first += groups) {
      for (int which = 0; which < file_.sequences(); ++which)
        tiles += rounds_of(wave(first), which);
    }
    share_of_segment_ = share / static_cast<double>(tiles * std::ssize(ids_.of_each_tile()));
    session_.packed_ = nullptr;
    for (std::size_t first = 0; first < rows.size(); first += groups) {
      row_ = group < wave(first).size() ? std::optional(rows[first + group]) : std::nullopt;
      sequences_.clear();
      for (int which = 0; which < file_.sequences(); ++which)
        add_sequence(which, rounds_of(wave(first), which));
      run_row();
    }
  }

 private:
  struct Sequence {
    int which;
    int64_t length;
    int64_t rounds;
    int64_t tile;
    /// For each tile of every rank, the row's supervised tokens before it.
    std::vector<int64_t> supervised = {};
  };

  /// The layer whose input it is, or the head's for a gradient.
  using Boundary = std::optional<std::size_t>;
  struct Sweep {
    std::size_t segment;
    Boundary input = {};
    Boundary output = {};
    bool backward = false;  ///< It takes a gradient, and goes from the last round to the first.
  };

  [[nodiscard]] int64_t rounds_of(std::span<const int64_t> wave, int which) const {
    int64_t longest = 0;
    for (const int64_t row : wave) longest = std::max(longest, file_.length(row, which));
    return ceil_div(longest, shape_.round());
  }

  void add_sequence(int which, int64_t rounds) {
    const int64_t length = row_ ? file_.length(*row_, which) : 1;
    const int64_t tiles = rounds * shape_.ranks;
    Sequence& sequence = sequences_.emplace_back(Sequence{
        which, length, rounds,
        round_up(ceil_div(length, tiles), session_.job_.model.partition.token_multiple())});
    int64_t before = row_ && which > 0 ? file_.supervised(*row_, 0) : 0;
    for (int64_t i = 0; ids_.values && i < tiles; ++i) {
      sequence.supervised.push_back(before);
      session_.batch_.fill(
          file_, {.row = row_, .which = which, .first = i * sequence.tile, .size = sequence.tile},
          key_);
      before += session_.batch_.count(Input::Labels);
    }
  }

  void run_row() {
    const std::size_t top = ids_.layers.size();
    run(ids_.begin, {.halo = shape_.halo});
    sweep_all({.segment = ids_.embedding, .output = 0});
    for (std::size_t i = 0; i < top; ++i) sweep_all({ids_.layers[i].forward, i, i + 1});
    for (const Sequence& sequence : sequences_) {
      Sizes sizes;
      sizes.starts[index_of(Start::Sequence)] = sequence.which;
      if (ids_.balance) run(*ids_.balance, sizes);
    }
    if (ids_.values) weigh(*ids_.values);
    if (ids_.head) sweep_all({*ids_.head, top, ids_.training ? Boundary(top) : Boundary()});
    if (!ids_.training) return;
    for (std::size_t i = top; i-- > 0;) {
      const TileSegments::Layer& layer = ids_.layers[i];
      for (const Sequence& sequence : sequences_) {
        if (layer.refill) sweep({*layer.refill, i}, sequence);
        sweep({layer.backward, i, top, /*backward=*/true}, sequence);
      }
    }
    sweep_all({.segment = ids_.embedding_backward, .backward = true});
  }

  /// Each rank of the group learns all values of the row, and so has its weights. The first counts
  /// them.
  void weigh(std::size_t segment) {
    const auto count = index_of(row_ ? file_.supervised(*row_) : 0);
    for (std::vector<float>& numbers : of_tokens_) numbers.assign(count, 0);
    sweep_all({segment, ids_.layers.size()});
    if (!row_) return;
    auto& [values, hits, weights] = of_tokens_;
    if (const Communicator* group = session_.resources_.along(Axis::Context)) {
      for (std::vector<float>* numbers : {&values, &hits}) {
        std::vector<double> all(numbers->begin(), numbers->end());
        group->sum_on_host(all);
        numbers->assign(all.begin(), all.end());
      }
    }
    RowLosses& losses = *session_.losses_;
    losses.take_values({*row_}, values.data());
    if (!file_.is_scored()) losses.take_hits({*row_}, hits.data());
    if (ids_.training)
      losses.write_weights({*row_}, session_.scaler_ ? session_.scaler_->scale() : 1,
                           weights.data());
    if (rank_ != 0) losses.forget(*row_);
  }

  void sweep_all(const Sweep& what) {
    for (const Sequence& sequence : sequences_) sweep(what, sequence);
  }

  void sweep(const Sweep& what, const Sequence& sequence) {
    const auto round_at = [&](int64_t turn) {
      return what.backward ? sequence.rounds - 1 - turn : turn;
    };
    const auto slot = [&](Boundary boundary, int64_t turn) {
      if (!boundary || turn < 0 || turn >= sequence.rounds) return TileSegments::kSpareSlot;
      return ids_.slot(*boundary, sequence.which * shape_.rounds + round_at(turn));
    };
    // A turn before the first brings that in, and one after the last takes that out.
    for (int64_t turn = -1; turn <= sequence.rounds; ++turn) {
      const bool works = 0 <= turn && turn < sequence.rounds;
      Sizes sizes = works ? fill(sequence, round_at(turn), what.backward) : Sizes{};
      sizes.starts[index_of(Start::NextInput)] = slot(what.input, turn + 1);
      sizes.starts[index_of(Start::NextGradient)] =
          slot(what.backward ? Boundary(ids_.layers.size()) : Boundary(), turn + 1);
      sizes.starts[index_of(Start::LastOutput)] = slot(what.output, turn - 1);
      if (works || turn < 0 || what.output) run(works ? what.segment : ids_.move, sizes);
      if (works) session_.report(done_ += share_of_segment_, /*ranks_meet=*/true);
    }
  }

  /// Makes the rank's tile of that round the micro-batch.
  Sizes fill(const Sequence& sequence, int64_t round, bool backward) {
    const int64_t size = sequence.tile;
    const int64_t all = size * shape_.ranks;
    const int64_t start = round * all;
    const int64_t end = start + (rank_ + 1) * size;
    const int64_t window =
        shape_.window > 0 ? std::max<int64_t>(0, start - shape_.window + 1) : start;
    const auto counted = static_cast<float>(
        sequence.length * std::max<int64_t>(session_.job_.model.routed_layers, 1));
    const float share =
        sequence.length > 1 ? (backward ? session_.scalars_.row_scale : 1) / counted : 0;
    MicroBatch& batch = session_.batch_;
    batch.fill(file_,
               {row_, sequence.which, start, all, end - size, size, window, shape_.halo, share},
               key_);
    for (std::size_t i = 0; ids_.values && i < of_tokens_.size(); ++i) {
      const int64_t before = sequence.supervised[index_of(round * shape_.ranks + rank_)];
      session_.of_tile_[i] = of_tokens_[i].data() + std::min(before, std::ssize(of_tokens_[i]));
    }

    Sizes sizes{size,         batch.count(Input::Labels), 1,          all, end,
                end - window, start + all - window,       shape_.halo};
    const int64_t shared = sequence.which * shape_.tokens();
    for (const auto& [which, row] : {std::pair{Start::Round, start},
                                     {Start::Window, window},
                                     {Start::SharedSequence, shared},
                                     {Start::SharedRound, shared + start},
                                     {Start::RoundInWindow, start - window},
                                     {Start::OwnTile, rank_ * size},
                                     {Start::AfterHalo, shape_.halo},
                                     {Start::NextHalo, all},
                                     {Start::History, round * shape_.halo},
                                     {Start::NextHistory, (round + 1) * shape_.halo},
                                     {Start::State, round},
                                     {Start::NextState, round + 1},
                                     {Start::Sequence, sequence.which},
                                     {Start::Tile, sequence.which * shape_.rounds + round}})
      sizes.starts[index_of(which)] = row;
    return sizes;
  }

  void run(std::size_t segment, const Sizes& sizes) { session_.run(segment, sizes); }

  Session& session_;
  const TileSegments& ids_;
  const TileShape& shape_;
  const RowFile& file_;
  RandomKey key_;
  const DeviceMesh& mesh_;
  int64_t rank_;  ///< In the context group.
  double share_of_segment_ = 0;
  double done_ = 0;
  std::optional<int64_t> row_;  ///< None for a group that only keeps the others company.
  std::vector<Sequence> sequences_;
  std::array<std::vector<float>, 3> of_tokens_;  ///< As Session::of_tile_, for the whole row.
};

void Session::run_long_rows(const TileSegments& segments, const RowFile& file, RowList rows,
                            RandomKey key, double share) {
  LongRows(*this, segments, file, key).run(std::move(rows), share);
}

}  // namespace trimtab
