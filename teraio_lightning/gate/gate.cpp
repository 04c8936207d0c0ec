// The functions that Python calls, by ctypes and with the GIL held. library.py documents them.
// Apart from `gate_call` and those marked otherwise, the caller holds the lock.
#include <torch/library.h>

#include "cpu_cache.h"
#include "dlpack.h"
#include "kernel.h"

using namespace teraio;

namespace {

enum How { kExclusively, kAsUser, kAsReplay, kAsKernel, kInScope, kUnlocked, kOutside };

auto& listener = *new std::optional<c10::RegistrationHandleRAII>;
auto& cpu_cache = *new CpuCache;
c10::Allocator* stock_cpu_allocator;
std::vector<Record*> listed;

Entry& entry_of(Record* record) { return static_cast<Entry&>(*record); }

// Runs the function as if the thread were not inside the runtime at all.
PyObject* call_outside(PyObject* function) {
  int depth = std::exchange(thread.lock_depth, 0);
  if (depth) Lock::mutex->unlock();
  bool paused = collector.resume();
  PyObject* result;
  {
    Assigned<Mode> mode(thread.mode, kUser);
    Assigned<bool> pauses(thread.pauses_collector, false);
    result = PyObject_CallNoArgs(function);
  }
  if (paused) collector.pause();
  if (depth) Lock::acquire();
  thread.lock_depth = depth;
  return result;
}

void get_values(const c10::OperatorHandle&, torch::jit::Stack* stack) {
  stack->push_back(Call::current->values());
}
void set_answer(const c10::OperatorHandle&, torch::jit::Stack* stack) {
  Call::current->answer(torch::jit::pop(*stack));
}

}  // namespace

TORCH_LIBRARY(teraio, library) {
  library.def("wake(int reason, int facts, int flags, int[] records, int[] written) -> int");
  library.def("values() -> Any", torch::CppFunction::makeFromBoxedFunction<get_values>());
  library.def("answer(Any results) -> ()", torch::CppFunction::makeFromBoxedFunction<set_answer>());
}

extern "C" {

PyObject* gate_call(PyObject* function, int64_t how) {
  if (how == kExclusively) {
    Lock lock;
    RunningPython python;
    InRuntime in_runtime;
    return PyObject_CallNoArgs(function);
  }
  if (how == kInScope) {
    Scope scope;
    return PyObject_CallNoArgs(function);
  }
  if (how == kUnlocked) {
    Lock::mutex->unlock();
    PyObject* result = PyObject_CallNoArgs(function);
    Lock::acquire();
    return result;
  }
  if (how == kOutside) return call_outside(function);
  RunningPython python;
  Assigned<Mode> mode(thread.mode, how == kAsUser ? kUser : how == kAsReplay ? kReplay : kMuted);
  Assigned<bool> answering(thread.answering, true);
  return PyObject_CallNoArgs(function);
}

// These need no lock.
void gate_load(Shared* memory, PyObject* idle_callback) { shared = memory, on_idle = idle_callback; }
bool gate_has_hook() { return has_hook<c10::StorageImpl>; }
bool gate_is_busy() { return is_busy(); }
bool gate_trains() { return is_training_thread(); }
bool gate_wants_collector() { return collector.is_wanted(); }
void gate_want_collector(bool wanted) { collector.set_wanted(wanted); }
// Called before and after each collection. One of PyTorch's own kernels may be written in Python, and a
// finalizer that runs there is the user's code all the same.
void gate_around_collection(PyObject*, PyObject*) {
  static thread_local bool unmuted = false;
  if (std::exchange(unmuted, false)) {
    thread.mode = kMuted;
  } else if (thread.mode == kMuted && !thread.lock_depth) {
    thread.mode = kUser, unmuted = true;
  }
}
void* gate_guard_export(int64_t index, decltype(Exporter::stock) stock, PyObject* guard) {
  exporters[index] = {stock, guard};
  return reinterpret_cast<void*>(index ? export_guarded<1> : export_guarded<0>);
}
void gate_after_fork() {  // in the child, where the threads that held the mutexes do not exist
  shared->enabled = shared->cache_limit = shared->cached = 0;
  collector.forget_other_threads();
  Lock::mutex = new std::mutex, CpuCache::mutex = new std::mutex;
  CpuCache::blocks = new std::remove_pointer_t<decltype(CpuCache::blocks)>;
}

void gate_use_cpu_cache() { stock_cpu_allocator = c10::GetCPUAllocator(), c10::SetCPUAllocator(&cpu_cache); }
void gate_shrink_cpu_cache() {
  std::lock_guard lock(*CpuCache::mutex);
  CpuCache::shrink(0);
}

void gate_stop() {
  registry.for_each([](Entry& entry) { set_armed(entry.impl(), false), entry.buried = true; });
  if (stock_cpu_allocator) c10::SetCPUAllocator(std::exchange(stock_cpu_allocator, nullptr));
  *shared = {.launched = shared->launched,
             .awaits_python = shared->awaits_python,
             .cached = shared->cached,
             .allocated = shared->allocated};
  gate_shrink_cpu_cache();
  registry = {}, layout = {}, thread.trains = false;
  collector.forget_other_threads();
  listener.reset();
  for (auto& [name, kernel] : kernels) kernel.first->registration.reset();
}

void gate_start() {
  gate_stop();
  shared->passed = -1, shared->enabled = thread.trains = true;
  listener = c10::Dispatcher::singleton().addRegistrationListener(std::make_unique<Listener>());
  add_new_operators();
}

Record* gate_find(c10::StorageImpl* storage) { return registry.find(storage); }
Record* gate_track(c10::StorageImpl* storage) { return registry.track(storage); }
void gate_refresh(Record* record) { registry.refresh(entry_of(record)); }
void gate_arm(Record* record) { registry.arm(entry_of(record)); }
void gate_forget(Record* record) {
  set_armed(entry_of(record).impl(), false), registry.bury(entry_of(record));
}
void gate_forbid(Record* record) {
  entry_of(record).impl()->release_data_and_set_meta_custom_data_ptr_error_msg_(
      "teraio could not bring this tensor back when offloading ended: it was unreadable, or did not fit.");
}
void gate_sweep(bool small_too) { registry.sweep(small_too); }
bool gate_pin_in_scope(Record* record) {
  return Scope::current && (!record || (Scope::current->pin(entry_of(record)), true));
}

PyObject* gate_share(Record* record) {
  entry_of(record).in_python = true;
  return PyCapsule_New(Ref::reclaim_copy(&entry_of(record)).release(), nullptr, [](PyObject* capsule) {
    Ref::reclaim(static_cast<Entry*>(PyCapsule_GetPointer(capsule, nullptr)));
  });
}

// Changes the state together with the memory, so that no exception can come between the two.
void gate_exchange(Record* record, c10::StorageImpl* other, int64_t state) {
  c10::StorageImpl* storage = entry_of(record).impl();
  std::swap(storage->_mutable_data_ptr_no_checks(), other->_mutable_data_ptr_no_checks());
  auto* allocator = storage->allocator();
  storage->set_allocator(other->allocator()), other->set_allocator(allocator);
  bool resizable = storage->resizable();
  storage->set_resizable(other->resizable()), other->set_resizable(resizable);
  record->state = state;
  registry.arm(entry_of(record));
}

// Each of these fills a list, which `gate_listed` then returns, and gives its length.
Record** gate_listed() { return listed.data(); }
int64_t gate_list(bool small_too) {
  listed.clear();
  registry.for_each([&](Entry& entry) {
    if (small_too || entry.offloadable) listed.push_back(&entry);
  });
  return listed.size();
}
int64_t gate_choose(int64_t size, int64_t most, int64_t* stop) {
  return listed.clear(), *stop = layout.choose(block_size(size), most, listed), listed.size();
}

Record* gate_pop_dead() {  // Python's capsule keeps the record alive
  Record* record = registry.dead.back().get();
  return registry.dead.pop_back(), shared->deaths = registry.dead.size(), record;
}

void gate_clear_layout() { layout = {}, shared->largest_free = shared->free_bytes = 0; }
void gate_add_segment(int64_t start, int64_t stop) { layout.add_segment(start, stop); }
void gate_add_free(int64_t start, int64_t size) { layout.add_free(start, start + block_size(size)); }
void gate_take(int64_t start, int64_t size) { layout.take(start, size, Registry::bury_if_dead); }
void gate_place(Record* record, int64_t address) { layout.place(*record, address, Registry::bury_if_dead); }
void gate_vacate(Record* record, bool reusable) { layout.vacate(*record, reusable); }

}  // extern "C"
