// The loops for any processor, in 16-byte vectors: SSE2 on x86, NEON on Arm.
#include "reducers.h"

const jaxops::Loops jaxops::kBaselineLoops{reducer_for, broadcast_for, dot_for};
