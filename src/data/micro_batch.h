#pragma once

#include <array>
#include <optional>

#include "core/random.h"
#include "data/packer.h"
#include "data/row_file.h"
#include "model/settings.h"
#include "ops/kinds/host.h"

namespace trimtab {

/// Some tokens of a sequence in generation, whose earlier ones are in its slot of the cache.
struct Continuation {
  int64_t slot;
  std::span<const std::int32_t> sequence;  ///< All that is known of it.
  int64_t first;
  int64_t count;
};

/// A rank's part of a round of a long row. Padding follows the sequence's end.
struct Tile {
  std::optional<int64_t> row;  ///< Without one, it is all padding.
  int which = 0;
  int64_t round_start = 0;  ///< A position.
  int64_t round_size = 0;
  int64_t first = 0;  ///< The position of its own first token.
  int64_t size = 0;
  int64_t window_start = 0;
  int64_t halo = 0;
  float share = 0;  ///< Of each token that is no padding.
};

/// Rows laid end to end, as the arrays that a program is fed.
///
/// | input           | one entry per    | holds                                       |
/// |-----------------|------------------|---------------------------------------------|
/// | Ids             | token            | its id                                      |
/// | Positions       | token            | its place in its own row                    |
/// | Keys            | token            | two words that its dropout masks follow from|
/// | Lengths         | token            | that of its whole sequence                  |
/// | RowEnds         | row              | the index after its last token              |
/// | SupervisedIndex | supervised token | its index among all tokens                  |
/// | SupervisedKeys  | supervised token | its Keys                                    |
/// | Labels          | supervised token | the id that it is to predict                |
///
/// A pair is two rows there, of which the second lacks the prefix that they share. The other arrays
/// count in whole sequences, laid end to end too:
///
/// | Places            | token               | its index among the tokens of sequences |
/// | SequenceEnds      | row                 | the index there after its last token    |
/// | Sources           | token of a sequence | its index among the tokens              |
/// | SequencePositions | token of a sequence | its place in that                       |
///
/// In generation, Places and Sources are rows of the cache, Slots names each token's slot there,
/// and the last token that is known of a sequence is the supervised one.
///
/// A tile is one row, and its round one sequence. KeyEnds and WindowEnds count its keys, Shares
/// holds floats, and ExtendedPositions say how far a token of the halo or the round can reach back
/// in those.
class MicroBatch {
 public:
  /// Reserves room for `capacity` tokens, so that filling never allocates. Rows of one
  /// unsupervised token pad it to a `multiple` of tokens.
  explicit MicroBatch(int64_t capacity, int64_t multiple = 1);

  /// A token's key joins `step_key` with its row's number and its position, and so does not depend
  /// on how the step's rows were packed.
  void fill(const RowFile& file, const RowList& rows, RandomKey step_key);
  void fill(const std::vector<Continuation>& parts, CacheSize cache);
  void fill(const RowFile& file, const Tile& tile, RandomKey step_key);

  [[nodiscard]] const std::vector<std::int32_t>& operator[](Input input) const {
    return arrays_[static_cast<std::size_t>(input)];
  }
  /// Of an input with one word for each entry.
  [[nodiscard]] int64_t count(Input input) const { return std::ssize((*this)[input]); }

 private:
  void append_sequence(const RowFile& file, int64_t row, int which, RandomKey row_key);
  void append_token(std::int32_t id, int64_t position, int64_t length, RandomKey key);
  void end_row();
  void append(Input input, int64_t value);
  void append(Input input, RandomKey key);

  int64_t multiple_;
  std::array<std::vector<std::int32_t>, kInputs> arrays_;
  std::vector<std::int32_t> row_;
};

/// Splits rows into as few micro-batches of `capacity` tokens as it can.
std::vector<RowList> split_into_micro_batches(const RowFile& file, const RowList& rows,
                                              int64_t capacity);

}  // namespace trimtab
