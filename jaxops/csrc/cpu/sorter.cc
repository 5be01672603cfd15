// The ordering loops for one instruction set, which JAXOPS_ISA names.
#include "sorter.h"

namespace jaxops {

const OrderLoops JAXOPS_ISA::kOrderLoops{jaxops::find_runs, jaxops::sort_for};

}  // namespace jaxops
