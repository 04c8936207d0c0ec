// Calls the Python runtime, through the operator `teraio::wake`. Going through the dispatcher lets
// PyTorch take the GIL, and carry Python's exceptions through C++ and across autograd's threads.
#pragma once

#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>

#include "collector.h"

namespace teraio {

// While this exists, the thread runs the runtime's own code. Its operators reach their kernels
// directly: past the gate, autograd, autocast, torch.func and the user's modes.
class InRuntime {
  using Functions = at::impl::PythonTorchFunctionTLS;
  using Modes = c10::impl::TorchDispatchModeTLS;

 public:
  InRuntime() {
    if (Modes::any_modes_set()) modes_ = Modes::get_state(), Modes::set_state({});
    Functions::set_disabled_state(at::impl::ALL_DISABLED);
  }

  ~InRuntime() {
    Functions::set_disabled_state(functions_);
    if (modes_) Modes::set_state(*modes_);
  }

 private:
  c10::impl::ForceDispatchKeyGuard keys_{
      c10::default_included_set,
      c10::default_excluded_set | c10::autograd_dispatch_keyset_with_ADInplaceOrView};
  Assigned<Mode> mode_{thread.mode, kMuted};
  at::impl::TorchFunctionDisabledState functions_ = Functions::get_disabled_state();
  std::optional<Modes> modes_;
};

// The caller holds the lock. runtime/executor.py lists every `reason` with the function that handles it.
// That function may call the gate again, and may throw, so all records must be in order at this point.
inline int64_t wake(const char* reason, c10::ArrayRef<Record*> records = {}, c10::IntArrayRef numbers = {}) {
  static auto op = c10::Dispatcher::singleton().findSchemaOrThrow("teraio::wake", "");
  RunningPython python;
  InRuntime in_runtime;
  c10::IntArrayRef keys(reinterpret_cast<const int64_t*>(records.data()), records.size());
  torch::jit::Stack stack{reason, keys, numbers};
  op.callBoxed(stack);
  return stack.back().toInt();
}

}  // namespace teraio
