// The shim as one unit, since parsing libtorch's headers takes longer than compiling any of these files. So a name in an
// anonymous namespace must be unique among them.

#include "c10d.cpp"
#include "devices.cpp"
#include "generators.cpp"
#include "keys.cpp"
#include "observer.cpp"
#include "runtime.cpp"
#include "saved.cpp"
#include "script.cpp"
#include "shim.cpp"
#include "graph.cpp"  // It uses a type of shim.cpp.
#include "split.cpp"  // It uses a function of graph.cpp.
#include "store.cpp"
#include "unboxed.cpp"
#include "views.cpp"
#include "wrapper.cpp"
#include "writers.cpp"
