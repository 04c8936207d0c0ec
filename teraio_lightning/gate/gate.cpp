// The functions that Python calls, as `native.NAME`. The caller holds the lock, except for the first group.
#include <torch/library.h>

#include "bindings.h"
#include "cpu_cache.h"
#include "dlpack.h"
#include "kernel.h"

namespace teraio {

enum How { kExclusively, kAsUser, kAsKernel, kUnseen, kInScope, kUnlocked, kOutside };  // see library.py

auto& listener = *new std::optional<c10::RegistrationHandleRAII>;
auto& cpu_cache = *new CpuCache;
c10::Allocator* stock_cpu_allocator;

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

bool is_launching() { return Call::current && Call::current->is_launched(); }

PyObject* call(PyObject* function, How how) {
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
  if (how == kUnlocked) {  // a kernel that waits inside malloc is not one that others can wait for
    bool own = is_launching();
    status->launched -= own, Lock::mutex->unlock();
    PyObject* result = PyObject_CallNoArgs(function);
    return Lock::acquire(), status->launched += own, result;
  }
  if (how == kOutside) return call_outside(function);
  RunningPython python;
  Assigned<Mode> mode(thread.mode, how == kAsUser ? kUser : how == kAsKernel ? kKernel : kMuted);
  Assigned<Scratch*> allocating(Scratch::current, nullptr);
  Assigned<bool> splitting(thread.splitting, true);
  return PyObject_CallNoArgs(function);
}

// Called before and after each collection. One of PyTorch's own kernels may be written in Python, and a
// finalizer that runs there is the user's code all the same.
void around_collection(PyObject*, PyObject*) {
  static thread_local Mode before = kUser;
  if (before != kUser || (thread.mode >= kKernel && !thread.lock_depth)) std::swap(thread.mode, before);
}

void after_fork() {  // in the child, where the threads that held the mutexes do not exist
  status->enabled = status->cached = 0;
  collector.forget_other_threads();
  Lock::mutex = new std::mutex, CpuCache::mutex = new std::mutex, new (&effects) Effects;
  CpuCache::blocks = new std::remove_pointer_t<decltype(CpuCache::blocks)>;
}

void shrink_cpu_cache() {
  std::lock_guard lock(*CpuCache::mutex);
  CpuCache::shrink(0);
}

void stop() {
  status->enabled = thread.trains = false;
  link = {}, plan.follow(nullptr), casts.clear(true);
  for (const Ref& entry : registry.list(true))
    set_armed(entry->impl(), false), entry->buried = true, entry->recipe = nullptr, entry->buffer = {};
  if (stock_cpu_allocator) c10::SetCPUAllocator(std::exchange(stock_cpu_allocator, nullptr));
  CudaDecorator::set_installed(false), shrink_cpu_cache();
  recipes = {}, residency = {}, registry = {}, pool = {}, free_elsewhere = -1, awaited_uploads = 0;
  collector.forget_other_threads();
  listener.reset();
  for (auto& [name, kernel] : kernels) kernel.first->registration.reset();
}

void start() {
  *status = {.enabled = true, .allocated = status->allocated, .launched = status->launched, .position = -1};
  thread.trains = true;
  listener = c10::Dispatcher::singleton().addRegistrationListener(std::make_unique<Listener>());
  add_new_operators();
}

void decorate_allocator() {
  if (orders->device_kind == kCuda) return CudaDecorator::set_installed(true);
  stock_cpu_allocator = c10::GetCPUAllocator(), c10::SetCPUAllocator(&cpu_cache);
}

// Draws the map anew from a snapshot of the allocator, which has the start and stop of each range.
void map_the_pool(std::vector<std::vector<int64_t>> segments, std::vector<std::vector<int64_t>> free) {
  pool = {}, free_elsewhere = -1;
  for (const auto& range : segments) pool.add_segment(range[0], range[1]);
  for (const auto& range : free) pool.add_free(range[0], range[1]);
  for (const Ref& entry : registry.list(false))
    if (c10::Storage memory = entry->state == kFetching ? entry->buffer : entry->lock();
        memory && entry->state != kEvicted && entry->state != kDropped)
      pool.place(*entry, address_of(memory.unsafeGetStorageImpl()));
  if (!segments.empty()) free_elsewhere += unexplained_bytes();
}

PyObject* share(Ref entry) {  // returns what keeps the record alive
  entry->in_python = true;
  return PyCapsule_New(entry.release(), nullptr, [](PyObject* capsule) {
    Ref::reclaim(static_cast<Entry*>(PyCapsule_GetPointer(capsule, nullptr)));
  });
}

void get_values(const c10::OperatorHandle&, torch::jit::Stack* stack) {
  stack->back() = Call::current->values(stack->back().toBool());
}
void set_answer(const c10::OperatorHandle&, torch::jit::Stack* stack) {
  Call::current->answer(torch::jit::pop(*stack));
}

TORCH_LIBRARY(teraio, library) {
  library.def("wake(str reason, int[] records, int[] numbers) -> int");
  library.def("values(bool results) -> Any", torch::CppFunction::makeFromBoxedFunction<get_values>());
  library.def("answer(Any results) -> ()", torch::CppFunction::makeFromBoxedFunction<set_answer>());
  library.def("rethrow() -> ()", [] { std::rethrow_exception(std::exchange(thrown, nullptr)); });
}

extern "C" C10_EXPORT void load(PyObject* module, Orders* given, Status* reported, PyObject* idle,
                                PyObject* rethrowing) {
  orders = given, status = reported, on_idle = idle, rethrow = rethrowing;
  auto def = [&](const char* name, auto function) { define(module, name, +function); };
  using Storage = c10::StorageImpl*;

  // These need no lock.
  def("call", call), def("is_busy", is_busy), def("trains", is_training_thread);
  def("after_fork", after_fork);
  def("has_hook", [] { return has_hook<c10::StorageImpl>; });
  def("call_when_idle", [] { awaits_python = true; });
  def("wants_collector", [] { return collector.is_wanted(); });
  def("want_collector", [](bool wanted) { collector.set_wanted(wanted); });
  def("around_collection", around_collection);
  def("in_scope", [] { return bool(Scope::current); });
  def("hash_settings", [] { return std::hash<std::string>()(settings_bytes()); });
  def("begin_region", [] { effects.region.emplace(); }),
      def("in_region", [] { return bool(effects.region); });
  def("end_region", [] {  // returns the older storages that it has used, and a null if it must be repeated
    auto [made, older, must_repeat] =
        std::exchange(effects.region, {}).value_or(Effects::Region{.must_repeat = true});
    return must_repeat ? std::vector<Storage>{nullptr} : std::vector(older.begin(), older.end());
  });
  def("count_writes", [] { return effects.write_count.load(); });
  def("note_write", [](Storage storage) { effects.note_write(storage); });
  def("forget_writes", [] { effects.forget_writes(); });
  def("is_written_since",
      [](std::vector<Storage> storages, int64_t since) { return effects.is_written_since(storages, since); });
  def("guard_export", [](int index, decltype(Exporter::stock) stock, PyObject* guard) {
    return exporters[index] = {stock, guard}, index ? export_guarded<1> : export_guarded<0>;
  });

  def("start", start), def("stop", stop), def("decorate_allocator", decorate_allocator);
  def("add_new_operators", add_new_operators);
  def("shrink_cpu_cache", shrink_cpu_cache), def("unmapped_address", unmapped_address);
  def("reset_peak", [] { status->peak = status->resident; });
  def("reset_peak_demand", [] { status->peak_demand = 0; });
  def("note_peak", [] { status->peak = std::max(status->peak, status->resident); });

  // Records
  def("share", share), def("find", [](Storage storage) { return registry.find(storage); });
  def("track", [](Storage storage) { return registry.track(storage); });
  def("list", [](bool small_too) { return registry.list(small_too); });
  def("take_dead", [](bool small_too) {
    return registry.sweep(small_too ? kAll : kLarge), std::exchange(registry.dead, {});
  });
  def("forget", [](Ref entry) { set_armed(entry->impl(), false), registry.bury(*entry); });
  def("forbid", [](Ref entry) {
    entry->impl()->release_data_and_set_meta_custom_data_ptr_error_msg_(
        "teraio could not bring this tensor back when offloading ended: it was unreadable, or did not fit.");
  });
  def("set_offloadable",
      [](Ref entry, bool offloadable) { entry->offloadable = offloadable, registry.arm(*entry); });
  def("count_write", [](Ref entry) { ++entry->version; });
  def("pin_in_scope", [](Ref entry) { Scope::current->pin(*entry); });

  // Changes of state
  def("evict_to_host", [](Ref entry, int64_t longest) { return residency.evict_to_host(*entry, longest); });
  def("evict_to_drive", [](Ref entry) { residency.evict_to_drive(*entry); });
  def("finish", [](Ref entry, Storage mapping) {
    if (mapping) entry->mapping = c10::intrusive_ptr<c10::StorageImpl>::reclaim_copy(mapping);
    residency.finish(*entry);
  });
  def("wait", [](Ref entry) { residency.wait(*entry); });
  def("cancel", [](Ref entry) { residency.cancel(*entry); });
  def("free", [](Ref entry) { return residency.free(*entry); });
  def("drop", [](Ref entry) { residency.drop(*entry); });
  def("refill", [](Ref entry, Storage memory) { residency.refill(*entry, memory); });
  def("release_host_copy", [](Ref entry) { residency.release_host_copy(*entry); });
  def("lend_host_copy", [](Ref entry) { return entry->lends_host_copy = true, entry->host_copy; });
  def("fetch_now", [](Ref entry) { return fetch_now(*entry); });
  def("make_resident", [](Refs entries) {
    WithoutGil without_gil;
    make_resident(entries);
  });
  def("acquire", [](Refs inputs, Refs written, int64_t flags, bool exposes) {
    WithoutGil without_gil;
    acquire(inputs, written, flags, exposes);
  });

  // Room, and the link
  def("make_room", make_room), def("map_the_pool", map_the_pool), def("unexplained_bytes", unexplained_bytes);
  def("free_until_it_fits", [](int64_t size) { return free_until(fits, size, true); });
  def("add_stream", [](int64_t id, int64_t handle) { link.add_stream(id, handle); });
  def("join_streams", [] { link.join_streams(); });
  def("record_streams", [](Ref entry) { link.record_streams(*entry, entry->impl()); });
  def("end_of_copies", [] { return link.end_of_copies(); });
  def("take_spans", [] { return link.take_spans(); });
  def("stall", [](PyObject* wait) {
    return link.allow_copies(kNever), link.stall([&] { wait = PyObject_CallNoArgs(wait); }), wait;
  });

  // The running operator
  def("describe_call", [] { return Call::current ? Call::current->describe() : std::vector<int64_t>(); });
  def("is_launching", is_launching);
  def("add_written", [](Ref entry) { Call::current->add_written(*entry); });

  // The plan, with its recipes and casts
  def("follow", [](const Table* table) { plan.follow(table); });
  def("move_to", [](int64_t base, int64_t cursor, int64_t position, int64_t now) {
    status->base = base, status->cursor = cursor, status->position = position, status->now = now;
  });
  def("bind", [](int64_t slot, Ref entry) { plan.bind(slot, entry.get()); });
  def("in_slot", [](int64_t slot) { return plan.in_slot(slot); });
  def("pass_operator", [](Refs outputs) { plan.pass(status->position, outputs, false); });
  def("start_evictions", [] { plan.start_evictions(); });
  def("clear_schedule", [] { plan.clear_schedule(); });
  def("start_eviction", [](Ref entry, int64_t index, int64_t base) { plan.evict(entry.get(), index, base); });
  def("schedule", [](Ref entry, int64_t issue, int64_t due) { plan.schedule(*entry, issue, due); });
  def("prefetch", [](int64_t reserved) { plan.prefetch(reserved); });
  def("with_recipes", [] { return recipes.list(); }), def("keep", [](Ref entry) { recipes.keep(*entry); });
  def("replay", [] { std::exchange(Recipes::pending, {})(); });
  def("forget_settings", [] { recipes.known_settings.clear(); });
  def("clear_casts", [](bool frozen_too) { casts.clear(frozen_too); });
}

}  // namespace teraio
