// One call of an operator, from its operands to its results. This is the hot path: an operator that
// follows the plan, or that needs none, never reaches Python.
#pragma once

#include "acquire.h"

namespace teraio {

// Operators on other threads get their tensors and their room, but are no part of the step's trace.
inline bool is_training_thread() {
  return thread.trains || torch::autograd::get_current_graph_task_id() != -1;
}

class Call {
 public:
  static inline thread_local Call* current = nullptr;

  Call(const c10::OperatorHandle& op, const Facts& facts, torch::jit::Stack& stack)
      : op_(op), facts_(facts), stack_(stack), first_(stack.size() - op.schema().arguments().size()) {}

  ~Call() {
    if (holding_) {  // so the kernel has thrown
      Lock lock;
      release([] {});
    }
    if (is_timed_) left_ = host_seconds();
  }

  template <class Kernel>
  void run(Kernel&& kernel) {
    // Python cannot add up the time between operators, since waking it takes longer than that time itself.
    if (is_timed_) status->host_nanoseconds += (host_seconds() - left_) * 1e9;
    std::optional<Scope> scope;
    {
      Lock lock;
      if (!status->enabled) return kernel();  // the session ended while this thread waited
      find_operands();
      if (is_answered()) return;
      prepare();
      if (facts_.library) {  // its kernel is any code at all, so the gate goes on watching inside it
        scope.emplace();
        for (const Ref& entry : inputs_) scope->pin(*entry);
        commit();
      } else {
        hold();
        if (kept_ >= 0) recipe_ = recipes.capture(op_, arguments_, facts_, flags_, kept_);
      }
    }
    facts_.library ? kernel() : launch(kernel);
    Lock lock;
    release([&] { status->enabled ? track_results() : void(); });
    if (status->enabled && !facts_.library) commit();
  }

  bool is_launched() const { return holding_ && facts_.builtin; }

  // For Python, which runtime/call.py reads.
  std::vector<int64_t> describe() const {
    std::vector<int64_t> values{reinterpret_cast<int64_t>(&facts_), flags_, scratch_.peak,
                                std::ssize(inputs_), std::ssize(written_)};
    for (auto* entries : {&inputs_, &written_, &outputs_})
      for (const Ref& entry : *entries)
        values.push_back(reinterpret_cast<int64_t>(static_cast<Record*>(entry.get())));
    return values;
  }

  c10::IValue values(bool results) const {
    c10::impl::GenericList list(c10::AnyType::get());
    for (const auto& value : results ? this->results() : c10::ArrayRef<c10::IValue>(arguments_))
      list.push_back(value);
    return list;
  }

  void add_written(Entry& entry) {  // that the schema does not show
    if (std::ranges::find(inputs_, entry.ref()) == inputs_.end()) inputs_.push_back(entry.ref());
    written_.push_back(entry.ref());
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
  static inline double left_ = 0;  // when the last timed operator returned

  c10::ArrayRef<c10::IValue> results() const { return c10::ArrayRef(stack_).slice(first_); }

  static bool names_host(const c10::IValue& argument, bool is_written) {
    if (argument.isDevice()) return argument.toDevice().is_cpu();
    bool found = false;
    if (is_written)
      for_each_storage(argument, [&](c10::StorageImpl* storage) { found |= storage->device().is_cpu(); });
    return found;
  }

  void find_operands() {
    using Key = c10::DispatchKey;
    if (thread.mode == kUser) flags_ = (is_training_thread() ? kTraced : 0) | (Scope::current ? kScoped : 0);
    if (!c10::impl::tls_is_dispatch_key_excluded(orders->device_kind == kCuda ? Key::AutocastCUDA
                                                                              : Key::AutocastCPU))
      flags_ |= kAutocast;
    status->operators += flags_ & kTraced && !thread.splitting;
    arguments_.assign(stack_.begin() + first_, stack_.end());  // which the kernel takes off the stack
    for (size_t at = 0; at < arguments_.size(); ++at) {
      const c10::IValue& value = arguments_[at];
      bool writes = teraio::writes(facts_, at);
      if (facts_.copies && orders->unverified && names_host(value, writes)) flags_ |= kToHost;
      if (value.isStorage()) foreign_.push_back(value.toStorage().unsafeGetStorageImpl());
      if (facts_.shape_only) continue;
      for_each_storage(value, [&](c10::StorageImpl* storage) {
        Entry* entry = registry.find(storage);
        if (!entry) return flags_ |= kUntracked, foreign_.push_back(storage);
        inputs_.push_back(entry->ref()), given_ += entry->size;
        if (writes) written_.push_back(inputs_.back());
      });
    }
  }

  // Python splits a large `foreach` operator into parts, and a weight's cast may be at hand.
  bool is_answered() {
    if (thread.splitting || inputs_.empty()) return false;
    if (facts_.per_tensor)
      return given_ > orders->slice_size && arguments_[0].isList() && arguments_[0].toListRef().size() > 1 &&
             status->resident >= orders->plentiful && wake("split");
    casts_a_weight_ = facts_.is_cast && orders->casting && (flags_ & ~kAutocast) == kTraced &&
                      inputs_[0]->is_weight && Casts::narrows(arguments_, *inputs_[0]);
    at::Tensor cast = casts_a_weight_ ? casts.reuse(arguments_, *inputs_[0]) : at::Tensor();
    return cast.defined() && (stack_.resize(first_), stack_.emplace_back(cast), true);
  }

  bool needs_python() const {
    return facts_.wakes || orders->recording || orders->troubled || orders->in_pool || orders->simulated ||
           flags_ & kToHost || !link.is_on_main_stream();
  }

  void prepare() {
    bool is_planned = flags_ & kTraced && plan.is_followed();
    if (is_planned && plan.match(facts_.number, inputs_)) flags_ |= kMatched;
    bool is_alone = !needs_python() && (!is_planned || flags_ & kMatched);
    if (is_alone) acquire(inputs_, written_, flags_, false);
    if (!is_alone || orders->troubled) flags_ |= wake("acquire");
    if (const Expected* expected = is_planned ? plan.running() : nullptr)
      position_ = status->position, kept_ = expected->kept;
  }

  // Keeps the operands where they are while the lock is released.
  void hold() {
    for (const Ref& entry : inputs_)
      TORCH_INTERNAL_ASSERT(entry->state == kResident || entry->buried, "teraio has left an operand away");
    status->launched += facts_.builtin, holding_ = true;
    for (const Ref& entry : inputs_)
      if (!entry->users++ && (entry->offloadable || entry->relied_on)) set_armed(entry->impl(), false);
  }

  template <class Track>
  void release(Track&& track_results) {
    bool held = std::exchange(holding_, false);
    status->launched -= held && facts_.builtin;
    scratch_.end([&] {
      int64_t before = status->ever_allocated;
      for (const Ref& entry : inputs_)
        if (entry->users -= held; !entry->buried && !entry->weak.expired()) registry.refresh(*entry);
      return track_results(), status->ever_allocated - before;
    });
  }

  // A running kernel's operands cannot move, so they may leave malloc no room. As a last resort the kernel is
  // then run once more, with its operands side by side. Python raises an error if that could change a result.
  template <class Kernel>
  void launch(Kernel&& kernel) {
    at::Tensor random_state =
        facts_.random && orders->device_kind == kCuda ? exchange_random_state() : at::Tensor();
    for (int64_t attempt = 0; !(flags_ & kAnswered); ++attempt) {
      try {
        Assigned<Mode> mode(thread.mode, kKernel);
        Assigned<Scratch*> allocating(Scratch::current, &scratch_);
        kernel();
        if (!scratch_.refused || at::globalContext().benchmarkCuDNN()) return;
      } catch (const std::exception&) {  // a kernel that is written in Python throws another type
        if (!scratch_.refused) throw;
      }
      stack_.resize(first_), stack_.insert(stack_.end(), arguments_.begin(), arguments_.end());
      Lock lock;
      int64_t wanted = scratch_.taken + std::exchange(scratch_.refused, 0);
      release([] {});
      if (random_state.defined()) exchange_random_state(random_state);
      flags_ |= wake("refused", {}, {wanted, attempt});
      hold();
    }
  }

  // Storages from before the session, and those over other people's memory, stay their owner's business.
  void track_results() {
    for (const auto& result : results()) {
      for_each_storage(result, [&](c10::StorageImpl* storage) {
        bool here =
            orders->device_kind == kCpu ? storage->device().is_cpu() : storage->device() == session_device();
        bool has_memory = address_of(storage) || !storage->sym_nbytes().maybe_as_int().value_or(1);
        if (!here || !has_memory || !(storage->resizable() || orders->simulated) || registry.find(storage))
          return;
        if (std::ranges::find(foreign_, storage) != foreign_.end()) return;
        outputs_.push_back(registry.track(storage)->ref());
        if (flags_ & kScoped) Scope::current->pin_result(*outputs_.back());
      });
    }
  }

  void commit() {
    plan.pass(position_, outputs_, flags_ & kMatched);
    if (recipe_) recipes.attach(recipe_, results(), outputs_);
    if (casts_a_weight_ && outputs_.size() == 1)
      casts.keep(arguments_[0].toTensor(), *inputs_[0], results()[0].toTensor(), *outputs_[0]);
    bool is_within = free_until(fits, 0, true);  // which small results may have ended
    registry.keep_up();
    if (flags_ & kWantsCommit || !is_within || is_check_due(0)) wake("commit");
  }

  const c10::OperatorHandle& op_;
  const Facts& facts_;
  torch::jit::Stack& stack_;
  size_t first_;  // of the arguments, and later of the results, on the stack
  Assigned<Call*> entered_{current, this};
  c10::SmallVector<c10::IValue, 8> arguments_;
  Refs inputs_, written_, outputs_;
  c10::SmallVector<c10::StorageImpl*, 2> foreign_;  // given to the operator, but not among its inputs
  Scratch scratch_;
  std::shared_ptr<Recipe> recipe_;
  int64_t flags_ = 0, given_ = 0, position_ = -1, kept_ = -1;
  bool holding_ = false, casts_a_weight_ = false;
  bool is_timed_ = orders->recording && !thread.lock_depth && is_training_thread();
};

}  // namespace teraio
