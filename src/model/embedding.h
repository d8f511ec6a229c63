#pragma once

#include "model/pass.h"

namespace trimtab {

/// Of the micro-batch's tokens and their positions: the start of the residual stream.
View embedding_forward(Pass& pass);
void embedding_backward(Pass& pass, const View& dy);

}  // namespace trimtab
