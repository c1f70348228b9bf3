// A call of cross-entropy. Plain data only, as in call.h.
#pragma once

#include "calls/call.h"

namespace normfuse {

// Either direction. All but the logits and their gradient are contiguous.
struct CrossEntropy {
  Index width, rows;
  Index sizes[3];  // the leading dimensions, whose product is `rows`
  Index ignore_index;
  float label_smoothing, scale, softcap;  // a softcap of 0 is none
  Strided input, dinput;                  // which may be the same memory
  bool stream;                            // write dinput past the caches
  const Index* target;                    // each is a column or ignore_index
  const float* dy;
  float* y;
  float* normalizer;  // peak and total, for each row
};

}  // namespace normfuse
