// Puts a kernel under every operator that can touch a tensor's elements.
//
// The kernel sits on the BackendSelect dispatch key. That key is on in every thread, and lies below
// autograd, autocast, tensor subclasses and Python's modes. So the gate sees plain tensors on their
// way to the backend's kernel, and changes nothing about how they are computed.
#pragma once

#include <map>

#include "call.h"
#include "effects.h"

namespace teraio {

inline bool is_watching() { return thread.mode <= kReplay && status->enabled && !at::in_parallel_region(); }

inline void on_pointer(c10::StorageImpl* storage) {
  if (!is_watching()) {
    if (thread.lock_depth) thread.disarmed.push_back(storage);
    return;
  }
  {
    Lock lock;
    if (Record* record = registry.find(storage)) wake("pointer", record);
  }
  thread.disarmed.push_back(storage);
}

inline void add_new_operators();
inline std::atomic<bool> has_new_operators;

struct Kernel final : c10::OperatorKernel {
  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
    auto next = [&] {
      if (factory) return factory->callBoxed(op, keys, stack);
      op.redispatchBoxed(
          keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect),
          stack);
    };
    if (!is_watching() || !op.hasSchema()) return next();
    bool is_ours = concerns_session(op, keys, *stack),
         is_noted = orders->notes_effects && thread.mode == kUser;
    if (!is_ours && !is_noted) return next();
    if (is_ours && (has_new_operators || !facts.number)) {
      Lock lock;
      add_new_operators();
      if (!facts.number) wake("describe", {}, reinterpret_cast<int64_t>(&facts));
    }
    if (is_noted) effects.before(facts, torch::jit::last(*stack, op.schema().arguments().size()), is_ours);
    is_ours ? Call(op, facts, *stack).run(next) : next();
    if (is_noted && effects.region) effects.after(torch::jit::last(*stack, op.schema().returns().size()));
  }

  static bool concerns_session(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                               torch::jit::Stack& stack) {
    if (orders->device_kind == kCpu)
      return keys.has_backend(c10::BackendComponent::CPUBit) ||
             !keys.has_backend(c10::BackendComponent::MetaBit);
    if (orders->device_kind == kCuda && keys.has_backend(c10::BackendComponent::CUDABit)) return true;
    for (const auto& value : torch::jit::last(stack, op.schema().arguments().size())) {
      bool is_tensor = value.isTensor() && value.toTensor().defined();
      c10::Device device = is_tensor          ? value.toTensor().device()
                           : value.isDevice() ? value.toDevice()
                                              : c10::kCPU;
      if (!device.is_cuda()) continue;
      if (orders->device_kind == kUndecided) {
        Lock lock;
        if (orders->device_kind == kUndecided) wake("first_use", {}, int64_t(device.index()));
      }
      return true;
    }
    return false;
  }

  std::string name;
  Facts facts{};
  std::optional<c10::SafeKernelFunction> factory;  // PyTorch's own kernel on this key, if there is one
  std::optional<c10::RegistrationHandleRAII> registration;
};

// Never freed: another thread may still be inside a kernel that has just been unregistered.
inline auto& kernels = *new std::map<std::string, std::pair<Kernel*, c10::KernelFunction>>;

// Views touch no element, and an operator that is made of others arrives as those.
inline bool needs_gate(const c10::OperatorHandle& op) {
  using c10::DispatchKey;
  const std::string& name = op.schema().name();
  if (name.starts_with("teraio::") || name.starts_with("profiler::")) return false;
  if (name.starts_with("aten::")) {
    for (const char* view : {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "is_same_size"})
      if (name.substr(6) == view) return false;
    for (const auto& result : op.schema().returns())
      if (result.alias_info() && !result.alias_info()->isWrite() && !op.schema().is_mutable()) return false;
  }
  for (auto key : {DispatchKey::CPU, DispatchKey::CUDA, DispatchKey::CompositeExplicitAutograd})
    if (op.hasKernelForDispatchKey(key)) return true;
  return !op.hasKernelForDispatchKey(DispatchKey::CompositeImplicitAutograd);
}

inline void add_kernel(const c10::OperatorHandle& op) {
  std::string name = c10::toString(op.operator_name());
  auto& [kernel, function] = kernels[name];
  if (!kernel) {
    auto made = std::make_unique<Kernel>();
    kernel = made.get(), kernel->name = name;
    function = c10::KernelFunction::makeFromBoxedKernel(c10::BoxedKernel::makeFromFunctor(std::move(made)));
  }
  kernel->facts.name = kernel->name.c_str(), kernel->facts.number = 0;
  // Python says more when the operator first runs on the session's device.
  kernel->facts.collective = name.find("c10d") != name.npos;
  for (size_t at = 0; at < std::min<size_t>(op.schema().arguments().size(), 64); ++at)
    kernel->facts.written |= int64_t(op.schema().is_mutable({c10::SchemaArgType::input, at})) << at;
  if (kernel->registration) return;
  kernel->factory.reset();
  if (op.hasKernelForDispatchKey(c10::DispatchKey::BackendSelect))
    kernel->factory.emplace(op.getComputedKernelForDispatchKey(c10::DispatchKey::BackendSelect));
  kernel->registration = c10::Dispatcher::singleton().registerImpl(
      op.operator_name(), c10::DispatchKey::BackendSelect, function, std::nullopt, nullptr, "teraio's gate");
}

// Hears of every operator, also of those that libraries define later. The dispatcher is locked at that
// moment, so they get their kernels when the next operator passes the gate.
struct Listener final : c10::OpRegistrationListener {
  static inline std::mutex mutex;
  static inline auto& names = *new std::vector<c10::OperatorName>;

  void onOperatorRegistered(const c10::OperatorHandle& op) override {
    std::lock_guard lock(mutex);
    names.push_back(op.operator_name()), has_new_operators = true;
  }
  void onOperatorDeregistered(const c10::OperatorHandle&) override {}
};

inline void add_new_operators() {
  struct : c10::WarningHandler {
    void process(const c10::Warning&) override {}  // that the factories' kernels are overridden
  } quiet;
  c10::WarningUtils::WarningHandlerGuard guard(&quiet);
  std::vector<c10::OperatorName> names;
  {
    std::lock_guard lock(Listener::mutex);
    names.swap(Listener::names), has_new_operators = false;
  }
  for (const auto& name : names)
    if (auto op = c10::Dispatcher::singleton().findSchema(name); op && needs_gate(*op)) add_kernel(*op);
}

}  // namespace teraio
