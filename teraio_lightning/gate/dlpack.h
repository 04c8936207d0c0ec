// DLPack's C interface exports tensors through a table of functions, as TVM-FFI does, with no Python call
// that could be patched. So intercept/dlpack.py puts these functions into that table.
#pragma once

#include "threads.h"

namespace teraio {

struct Exporter {
  int (*stock)(PyObject* tensor, void* result);
  PyObject* guard;  // given the tensor, it returns the one to export
};
inline Exporter exporters[2];

template <int kIndex>
int export_guarded(PyObject* tensor, void* result) {
  PyObject* exported = PyObject_CallFunctionObjArgs(exporters[kIndex].guard, tensor, nullptr);
  int status = exported ? exporters[kIndex].stock(exported, result) : -1;
  Py_DecRef(exported);
  return status;
}

}  // namespace teraio
