#pragma once

#include "model/pass.h"

namespace trimtab {

/// Of the micro-batch's tokens and their positions: the start of the residual stream.
View embedding_forward(Pass& pass);
void embedding_backward(Pass& pass, const View& dy);

/// The rank's term of the rows that the tokens have in a table, without its trained tokens.
View look_up_words(Pass& pass, const WordTable& table);
void look_up_words_backward(Pass& pass, const WordTable& table, const View& dy);

}  // namespace trimtab
