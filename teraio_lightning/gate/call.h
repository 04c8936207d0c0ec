// One call of an operator, from its operands to its results. This is the hot path: an operator that
// has its inputs and its room, and for which the plan has no action, never reaches Python.
#pragma once

#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <chrono>
#include <cstring>

#include "registry.h"
#include "wake.h"

namespace torch::autograd {
TORCH_API int get_current_graph_task_id();  // its header would double the time to build
}

namespace teraio {

// Operators on other threads get their tensors and their room, but are no part of the step's trace.
inline bool is_training_thread() {
  return thread.trains || torch::autograd::get_current_graph_task_id() != -1;
}

// Visits the storages under a tensor, a sparse tensor or a list of them.
template <class Visit>
void for_each_storage(const c10::IValue& value, Visit&& visit) {
  if (value.isList())
    for (const auto& item : value.toListRef()) for_each_storage(item, visit);
  if (!value.isTensor()) return;
  const at::Tensor& tensor = value.toTensor();
  if (!tensor.defined() || tensor.unsafeGetTensorImpl()->is_wrapped_number()) return;
  if (tensor.has_storage()) return visit(tensor.storage().unsafeGetStorageImpl());
  InRuntime in_runtime;
  std::vector<at::Tensor> parts;
  if (auto kind = tensor.layout(); kind == at::kSparse) {
    parts = {tensor._indices(), tensor._values()};
  } else if (kind == at::kSparseCsr || kind == at::kSparseBsr) {
    parts = {tensor.crow_indices(), tensor.col_indices(), tensor.values()};
  } else if (kind == at::kSparseCsc || kind == at::kSparseBsc) {
    parts = {tensor.ccol_indices(), tensor.row_indices(), tensor.values()};
  }
  for (const auto& part : parts) visit(part.storage().unsafeGetStorageImpl());
}

// Adds up the time outside operators. Python cannot, since waking it takes longer than that time itself.
class Stopwatch {
  using Clock = std::chrono::steady_clock;
  static inline Clock::time_point left_;

 public:
  explicit Stopwatch(bool runs) : runs_(runs) {
    if (runs_)
      shared->host_nanoseconds += (Clock::now() - left_) / std::chrono::nanoseconds(1), left_ = Clock::now();
  }
  ~Stopwatch() {
    if (runs_) left_ = Clock::now();
  }

 private:
  bool runs_;
};

class Call {
 public:
  static inline thread_local Call* current = nullptr;

  Call(const c10::FunctionSchema& schema, const Facts& facts, torch::jit::Stack& stack)
      : schema_(schema), facts_(facts), stack_(stack), first_(stack.size() - schema.arguments().size()) {}

  ~Call() {
    if (!holding_) return;  // or else the kernel has thrown
    Lock lock;
    release();
  }

  template <class Kernel>
  void run(Kernel&& kernel) {
    Stopwatch stopwatch(shared->recording && !thread.lock_depth && is_training_thread());
    std::optional<Scope> scope;
    {
      Lock lock;
      if (!shared->enabled) return kernel();  // the session ended while this thread waited
      find_operands();
      shared->operators += flags_ & kTraced && !thread.answering;
      if (python_may_answer() && wake(kAnswer, &facts_, flags_, addresses(inputs_)) & kAnswered) return;
      if (!is_ready()) flags_ |= wake(kAcquire, &facts_, flags_, addresses(inputs_), addresses(written_));
      position_ = flags_ & kTraced && shared->expected ? shared->position : -1;
      if (facts_.library) {  // its kernel is any code at all, so the gate goes on watching inside it
        commit();
        scope.emplace();
        for (const Ref& entry : inputs_) scope->pin(*entry);
      } else {
        hold();
      }
    }
    if (facts_.library) {
      kernel();
    } else if (!(flags_ & kAnswered)) {
      launch(kernel);
    }
    Lock lock;
    if (!shared->enabled) return;
    release();
    track_results();
    if (!facts_.library) commit();
  }

  // What Python may ask for while it is awake: the arguments, or in kCommit the results.
  c10::IValue values() const {
    c10::impl::GenericList list(c10::AnyType::get());
    for (size_t at = first_; at < stack_.size(); ++at) list.push_back(stack_[at]);
    return list;
  }

  void answer(const c10::IValue& results) {
    stack_.resize(first_);
    for (const auto& result : results.toTupleRef().elements()) {
      if (!result.isTuple()) {
        stack_.push_back(result.isNone() ? at::Tensor() : result);
        continue;
      }
      c10::List<at::Tensor> list;
      for (const auto& item : result.toTupleRef().elements()) list.push_back(item.toTensor());
      stack_.emplace_back(list);
    }
  }

 private:
  using Refs = c10::SmallVector<Ref, 4>;

  static Addresses addresses(const Refs& entries) {
    Addresses list;
    for (const Ref& entry : entries)
      list.push_back(reinterpret_cast<int64_t>(static_cast<Record*>(entry.get())));
    return list;
  }

  static bool names_host(const c10::IValue& argument, bool is_written) {
    if (argument.isDevice()) return argument.toDevice().is_cpu();
    bool found = false;
    if (is_written)
      for_each_storage(argument, [&](c10::StorageImpl* storage) { found |= storage->device().is_cpu(); });
    return found;
  }

  void find_operands() {
    flags_ = (is_training_thread() && thread.mode == kUser ? kTraced : 0) | (Scope::current ? kScoped : 0);
    if (thread.mode == kReplay) flags_ = kReplayed;
    using Key = c10::DispatchKey;
    if (!c10::impl::tls_is_dispatch_key_excluded(shared->device_kind == kCuda ? Key::AutocastCUDA
                                                                              : Key::AutocastCPU))
      flags_ |= kAutocast;
    for (size_t at = 0; first_ + at < stack_.size(); ++at) {
      const c10::IValue& value = stack_[first_ + at];
      bool writes = facts_.written >> std::min<size_t>(at, 63) & 1;
      if (facts_.copies && shared->unverified && names_host(value, writes)) flags_ |= kToHost;
      if (value.isStorage()) foreign_.push_back(value.toStorage().unsafeGetStorageImpl());
      if (facts_.shape_only) continue;
      for_each_storage(value, [&](c10::StorageImpl* storage) {
        Entry* entry = registry.find(storage);
        if (!entry) return flags_ |= kUntracked, foreign_.push_back(storage);
        inputs_.push_back(Ref::reclaim_copy(entry)), given_ += entry->size;
        if (writes) written_.push_back(inputs_.back());
      });
    }
  }

  // Python splits a large `foreach` operator into parts, and reuses autocast's copies of weights.
  bool python_may_answer() const {
    if (thread.answering || inputs_.empty()) return false;
    if (facts_.per_tensor) return given_ > shared->slice_size && shared->resident >= shared->plentiful;
    return facts_.is_cast && shared->casting && (flags_ & ~kAutocast) == kTraced && inputs_[0]->is_weight &&
           inputs_[0]->offloadable;
  }

  // The entry of the plan's table that this call matches, having moved the cursor past it.
  const Expected* match() {
    if (!shared->expected || !(flags_ & kTraced) || shared->cursor >= shared->length) return nullptr;
    const Expected& expected = shared->expected[shared->cursor];
    if (expected.number != facts_.number || expected.inputs != int64_t(inputs_.size())) return nullptr;
    const int64_t* slot = shared->slots + expected.first_slot;
    for (const Ref& entry : inputs_)
      if (entry->slot != *slot++) return nullptr;
    shared->position = shared->cursor++, shared->now = shared->base + shared->position, flags_ |= kMatched;
    return &expected;
  }

  bool is_ready() {
    const Expected* expected = match();
    if (facts_.wakes || shared->recording || shared->troubled || shared->passed >= 0 || flags_ & kToHost)
      return false;
    for (const Ref& entry : inputs_)
      if (entry->state != kResident) return false;
    for (const Ref& entry : written_)
      if (entry->watched) return false;
    if (shared->device_kind == kCuda) {
      c10::Device device(c10::kCUDA, shared->device_index);
      if (c10::impl::getDeviceGuardImpl(c10::kCUDA)->getStream(device).id() != shared->main_stream)
        return false;
    }
    if (flags_ & kReplayed) return has_room(shared->replay_room);
    if (!expected) return shared->resident < shared->plentiful;
    if (expected->wakes || given_ > expected->given || shared->now >= shared->wake_at) return false;
    return has_room(expected->growth + expected->workspace);
  }

  static bool has_room(int64_t room) {
    if (room > shared->until_check) return false;  // malloc may have to return its free pages first
    auto fits = [&] {
      return shared->resident + room <= shared->limit &&
             (!shared->compacting || room <= std::max(shared->largest_free, kLargestSmallBlock));
    };
    return fits() || (registry.sweep(false), fits());
  }

  // Keeps the operands where they are while the lock is released.
  void hold() {
    ++shared->clock, shared->launched += facts_.builtin, holding_ = true;
    for (const Ref& entry : written_) ++entry->version;
    for (const Ref& entry : inputs_) {
      entry->last_use = shared->clock;
      if (!entry->users++ && (entry->offloadable || entry->watched)) set_armed(entry->impl(), false);
    }
  }

  void release() {
    bool held = std::exchange(holding_, false);
    shared->launched -= held && facts_.builtin;
    for (const Ref& entry : inputs_) {
      entry->users -= held;
      if (!entry->buried && !entry->weak.expired()) registry.refresh(*entry), registry.arm(*entry);
    }
  }

  // On a GPU the allocator is capped at the budget, and may refuse. Python then frees more, or raises.
  template <class Kernel>
  void launch(Kernel&& kernel) {
    Assigned<Mode> muted(thread.mode, kMuted);
    if (shared->device_kind != kCuda) return kernel();
    c10::SmallVector<c10::IValue, 8> arguments(stack_.begin() + first_, stack_.end());
    while (true) {
      try {
        return kernel();
      } catch (const std::exception& error) {  // a kernel written in Python throws no c10::OutOfMemoryError
        if (!std::strstr(error.what(), "CUDA out of memory")) throw;
      }
      stack_.resize(first_);
      stack_.insert(stack_.end(), arguments.begin(), arguments.end());
      Lock lock;
      release();
      flags_ |= wake(kRefused, &facts_, flags_, addresses(inputs_), addresses(written_));
      hold();
    }
  }

  // Storages from before the session, and those over other people's memory, stay their owner's business.
  void track_results() {
    for (size_t at = first_; at < stack_.size(); ++at) {
      for_each_storage(stack_[at], [&](c10::StorageImpl* storage) {
        c10::Device device = storage->device();
        bool here = shared->device_kind == kCpu ? device.is_cpu()
                                                : device.is_cuda() && device.index() == shared->device_index;
        bool has_memory = address_of(storage) || !storage->sym_nbytes().maybe_as_int().value_or(1);
        if (!here || !has_memory || !(storage->resizable() || shared->simulated) || registry.find(storage))
          return;
        if (std::find(foreign_.begin(), foreign_.end(), storage) != foreign_.end()) return;
        outputs_.push_back(Ref::reclaim_copy(registry.track(storage)));
        if (flags_ & kScoped) Scope::current->pin(*outputs_.back());
      });
    }
  }

  void commit() {
    if (position_ >= 0 && position_ < shared->length) {
      const Expected& expected = shared->expected[position_];
      for (int64_t at = 0; at < std::min<int64_t>(expected.outputs, outputs_.size()); ++at) {
        int64_t slot = outputs_[at]->slot = shared->slots[expected.first_slot + expected.inputs + at];
        Record* previous = std::exchange(shared->bound[slot], outputs_[at].get());
        if (previous && previous->slot == slot) previous->slot = -1;
      }
      if (expected.evicts) shared->passed = position_;
    }
    if (registry.sweep_is_due() || shared->resident > shared->limit) {
      registry.sweep(true);
      shared->peak = std::max(shared->peak, shared->resident);
    }
    if (flags_ & kWantsCommit || shared->until_check < 0 || shared->resident > shared->limit)
      wake(kCommit, &facts_, flags_, addresses(outputs_));
  }

  const c10::FunctionSchema& schema_;
  const Facts& facts_;
  torch::jit::Stack& stack_;
  size_t first_;  // of the arguments, and later of the results, on the stack
  Assigned<Call*> entered_{current, this};
  Refs inputs_, written_, outputs_;
  c10::SmallVector<c10::StorageImpl*, 2> foreign_;  // given to the operator, but not among its inputs
  int64_t flags_ = 0, given_ = 0, position_ = -1;
  bool holding_ = false;
};

}  // namespace teraio
