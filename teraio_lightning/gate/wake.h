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

using Addresses = c10::List<int64_t>;

// The caller holds the lock. runtime/executor.py says what each reason asks for.
inline int64_t wake(Reason reason, const Facts* facts, int64_t flags = 0, Addresses records = Addresses(),
                    Addresses written = Addresses()) {
  static auto op = c10::Dispatcher::singleton().findSchemaOrThrow("teraio::wake", "");
  RunningPython python;
  InRuntime in_runtime;
  torch::jit::Stack stack{int64_t(reason), reinterpret_cast<int64_t>(facts), flags, records, written};
  op.callBoxed(stack);
  return stack.back().toInt();
}

}  // namespace teraio
