// Captures the operators that the plan wants to run again, and replays them to make a dropped storage.
//
// A recipe is replayed only while its inputs are unchanged: before a storage that it relies on is written,
// its results are brought back. Writes are followed only for storages that can be offloaded, so a recipe
// keeps its own copy of any other. Inside a custom function, a pointer that is taken counts as a write.
//
// The user has ordered their streams for the tensors that they know of, and not for a recipe's. So a recipe
// runs on the main stream, after all that any stream has been given and before all that any is given later.
#pragma once

#include <c10/core/DefaultDtype.h>
#include <c10/util/ScopeExit.h>

#include <functional>

#include "allocation.h"
#include "operands.h"

namespace at {  // their headers would add much to the time to build
TORCH_API int get_num_threads();
namespace autocast {
TORCH_API void set_autocast_enabled(DeviceType type, bool enabled);
TORCH_API ScalarType get_autocast_dtype(DeviceType type);
TORCH_API void set_autocast_dtype(DeviceType type, ScalarType dtype);
}  // namespace autocast
}  // namespace at

namespace teraio {

// Returns the state of the device's default generator, having set it to `next` if that is defined.
inline at::Tensor exchange_random_state(const at::Tensor& next = {}) {
  Assigned<Mode> muted(thread.mode, kMuted);
  at::Generator generator = at::globalContext().defaultGenerator(session_device());
  std::unique_lock lock(generator.mutex(), std::defer_lock);
  // Its holder may be inside malloc, and waiting for the gate's lock.
  while (!lock.try_lock())
    thread.lock_depth ? (Lock::mutex->unlock(), sched_yield(), Lock::acquire()) : void();
  at::Tensor state = generator.get_state();
  if (next.defined()) generator.set_state(next);
  return state;
}

// The bytes that hold the settings which can change a kernel's result, such as TF32, but for the default
// dtype.
inline std::string settings_bytes() {
  at::Context& context = at::globalContext();
  volatile float denormal = std::numeric_limits<float>::denorm_min();
  auto backend = orders->device_kind == kCuda ? at::Float32Backend::CUDA : at::Float32Backend::MKLDNN;
  int others[] = {at::get_num_threads(), denormal * 3 == 0,
                  int(context.float32Precision(backend, at::Float32Op::MATMUL)),
                  int(context.float32Precision(backend, at::Float32Op::CONV))};
  std::string bytes(reinterpret_cast<const char*>(&context), sizeof context);
  return bytes.append(reinterpret_cast<const char*>(others), sizeof others);
}

// Whether code outside the gate's sight may be using the storage. Python learns only now that a loan has
// ended.
inline bool is_lent(Entry& entry) { return entry.loans && (wake("end_loans"), entry.loans); }

struct Recipe {
  struct Source {  // of one operand: a storage that is kept alive, or else another recipe's result
    c10::Storage storage;
    std::shared_ptr<Recipe> recipe;
    size_t result;
  };
  c10::OperatorHandle op;
  torch::jit::Stack arguments;  // with outlines in place of the operands
  std::vector<Source> sources;
  ska::flat_hash_set<Entry*> relies_on;  // its own sources, and those of its sources' recipes
  at::Tensor random_state;
  int64_t settings;
  bool autocast;
  at::ScalarType autocast_dtype;
};

class Recipes {
 public:
  // `kept` has a bit for each operand that the plan keeps alive. Null if an operand could change unseen.
  std::shared_ptr<Recipe> capture(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments,
                                  const Facts& facts, int64_t flags, int64_t kept) {
    if (!facts.replayable || (flags & kScoped && !has_hook<c10::StorageImpl>)) return nullptr;
    auto recipe = std::make_shared<Recipe>(Recipe{op});
    bool is_possible = true;
    for (const auto& argument : arguments)
      recipe->arguments.push_back(replace_operands(argument, [&](const at::Tensor& tensor) {
        bool is_kept = kept >> std::min<size_t>(recipe->sources.size(), 62) & 1;
        is_possible = is_possible && is_plain(tensor) && add_source(*recipe, tensor.storage(), is_kept);
        return is_possible ? outline_of(tensor) : tensor;
      }));
    if (!is_possible) return nullptr;
    if (facts.random) recipe->random_state = exchange_random_state();
    recipe->settings = present_settings(), recipe->autocast = flags & kAutocast;
    recipe->autocast_dtype = at::autocast::get_autocast_dtype(session_device().type());
    return recipe;
  }

  void attach(const std::shared_ptr<Recipe>& recipe, c10::ArrayRef<c10::IValue> results,
              const Refs& outputs) {
    size_t index = 0;
    for (const auto& result : results)
      replace_operands(result, [&](const at::Tensor& tensor) {
        // Composite operators such as `tensor_split` read indices and lengths without an operator.
        for (const Ref& entry : outputs)
          if (is_plain(tensor) && entry->impl() == tensor.storage().unsafeGetStorageImpl() &&
              tensor.scalar_type() != at::kLong)
            entry->recipe = recipe, entry->result = index, made_.insert(entry.get()), rely_on(*entry);
        return ++index, tensor;
      });
  }

  // Makes a dropped storage again, together with the other dropped results of its recipe.
  void restore(Entry& entry) {
    c10::Storage alive = entry.lock();
    std::shared_ptr<Recipe> recipe = entry.recipe;
    if (!alive) return;
    if (!recipe) return void(wake("allocate_empty", &entry));
    RunningPython pauses_the_collector;  // since a kernel may be written in Python
    WithoutGil without_gil;
    c10::OptionalStreamGuard guard(link.main_stream());
    Results results;
    link.join_streams();
    const std::vector<c10::Storage>& made = evaluate(*recipe, results);
    link.join_streams();
    for (const Ref& other : made.size() > 1 ? list() : Refs{entry.ref()}) {
      if (other->recipe != recipe || other->state != kDropped) continue;
      residency.refill(*other, made[other->result].unsafeGetStorageImpl());
      other->last_use = status->clock, status->recomputed += other->size, forget(*other);
    }
  }

  // Brings the storage back if it was dropped, and sees to it that it is not dropped again.
  void keep(Entry& entry) {
    if (entry.state == kDropped) restore(entry);
    forget(entry);
  }

  void before_write(Entry& entry) {
    if (!entry.relied_on) return;
    for (const Ref& made : list())
      if (made.get() == &entry || (made->recipe && made->recipe->relies_on.count(&entry))) keep(*made);
    entry.relied_on = false;
  }

  void forget(Entry& entry) {
    if (entry.recipe) made_.erase(&entry), registry.released.push_back(std::move(entry.recipe));
  }

  Refs list() const {
    Refs found;
    for (Entry* entry : made_) found.push_back(entry->ref());
    return found;
  }

  std::unordered_map<std::string, int64_t> known_settings;
  static inline thread_local std::function<void()> pending;  // which Python runs, having changed the settings

 private:
  using Results = std::unordered_map<Recipe*, std::vector<c10::Storage>>;
  static constexpr int64_t kLargestCopiedSource = 1 << 20;

  static void rely_on(Entry& entry) { entry.relied_on = true, registry.arm(entry); }

  static bool add_source(Recipe& recipe, const c10::Storage& storage, bool is_kept) {
    Entry* entry = registry.find(storage.unsafeGetStorageImpl());
    if (!entry || is_lent(*entry)) return false;
    if (entry->recipe && !is_kept) {
      recipe.sources.push_back({{}, entry->recipe, entry->result});
      recipe.relies_on.insert(entry->recipe->relies_on.begin(), entry->recipe->relies_on.end());
    } else if (entry->offloadable) {
      recipe.sources.push_back({storage}), recipe.relies_on.insert(entry), rely_on(*entry);
    } else {  // an array, a pointer or another thread may write to it
      if (entry->size > kLargestCopiedSource) return false;
      auto copy = persist(entry->size, [&] { return allocate(entry->size, address_of(entry->impl()) % 64); });
      if (!copy) return false;
      link.join_streams(), link.copy_within(copy->unsafeGetStorageImpl(), entry->impl());
      recipe.sources.push_back({*copy});
    }
    return true;
  }

  // Python reads and numbers the settings (runtime/settings.py). It is asked again only when they are new.
  int64_t present_settings() {
    std::string bytes = settings_bytes() + char(c10::get_default_dtype_as_scalartype());
    if (!known_settings.count(bytes)) known_settings.emplace(bytes, wake("read_settings"));
    return known_settings.at(bytes);
  }

  const std::vector<c10::Storage>& evaluate(Recipe& recipe, Results& results) {
    if (auto found = results.find(&recipe); found != results.end()) return found->second;
    torch::jit::Stack stack;
    auto source = recipe.sources.begin();
    for (const auto& argument : recipe.arguments)
      stack.push_back(replace_operands(argument, [&](const at::Tensor& outline) {
        const auto& [storage, other, result] = *source++;
        return tensor_on(other ? evaluate(*other, results)[result] : storage, outline);
      }));
    pending = [&] {
      InRuntime in_runtime;
      auto type = session_device().type();
      at::Tensor state =
          recipe.random_state.defined() ? exchange_random_state(recipe.random_state) : at::Tensor();
      auto undo = c10::make_scope_exit([&, dtype = at::autocast::get_autocast_dtype(type)] {
        at::autocast::set_autocast_dtype(type, dtype);
        if (state.defined()) exchange_random_state(state);
      });
      at::autocast::set_autocast_enabled(type, recipe.autocast);
      at::autocast::set_autocast_dtype(type, recipe.autocast_dtype);
      thread.mode = kReplay;
      recipe.op.callBoxed(stack);
    };
    present_settings() == recipe.settings ? std::exchange(pending, {})()
                                          : void(wake("replay", {}, recipe.settings));
    auto& made = results[&recipe];
    for (const auto& result : stack)
      replace_operands(result,
                       [&](const at::Tensor& tensor) { return made.push_back(tensor.storage()), tensor; });
    return made;
  }

  ska::flat_hash_set<Entry*> made_;  // the storages that have a recipe
};

inline Recipes& recipes = *new Recipes;

}  // namespace teraio
