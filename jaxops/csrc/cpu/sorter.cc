// The ordering loops for one instruction set, which JAXOPS_ISA names.
#include "sorter.h"

const jaxops::OrderLoops jaxops::JAXOPS_ISA::kOrderLoops{find_runs, sort_for};
