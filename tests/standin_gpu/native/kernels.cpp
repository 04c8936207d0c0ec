// Replaces ATen's CUDA kernels: a launch allocates its results through PyTorch's own allocator, and queues
// the CPU kernel on the current stream. Only raw addresses are queued, as on a GPU.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/Parallel.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/copy_native.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/from_blob.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAStream.h>
#include <torch/library.h>

#include <cstring>
#include <map>
#include <mutex>
#include <thread>

#include "standin.h"

namespace standin {
namespace {

using at::Tensor;
using c10::IValue;
using Values = std::vector<IValue>;

constexpr double kShortestKernel = 2e-6;
constexpr c10::DispatchKeySet kAutograd = c10::autograd_dispatch_keyset_with_ADInplaceOrView;

Stream* current_stream() { return reinterpret_cast<Stream*>(c10::cuda::getCurrentCUDAStream().stream()); }

// Tensors in arguments and results

template <class Convert>
Values convert_tensors(c10::ArrayRef<IValue> values, const Convert& convert) {
  Values converted;
  converted.reserve(values.size());
  for (const IValue& value : values) {
    if (value.isTensor() && value.toTensor().defined()) {
      converted.emplace_back(convert(value.toTensor()));
    } else if (value.isTensorList() || value.isOptionalTensorList()) {
      c10::impl::GenericList list(value.toList().elementType());
      for (IValue& item : convert_tensors(value.toListRef(), convert)) list.push_back(std::move(item));
      converted.emplace_back(std::move(list));
    } else {
      converted.push_back(value);
    }
  }
  return converted;
}

std::vector<Tensor> tensors_in(c10::ArrayRef<IValue> values) {
  std::vector<Tensor> found;
  convert_tensors(values, [&](const Tensor& tensor) { return found.emplace_back(tensor); });
  return found;
}

bool is_large(const Tensor& tensor) { return tensor.nbytes() > kLargestTimedTensor; }

Tensor layout_of(const Tensor& tensor) {
  return at::detail::empty_strided_meta(tensor.sizes(), tensor.strides(), tensor.scalar_type());
}

char* checked_bytes(const Tensor& tensor) {
  size_t extent = at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize());
  char* bytes = bytes_at(tensor.const_data_ptr(), extent);
  TORCH_CHECK(bytes, "CUDA error: an illegal memory access was encountered at ", tensor.const_data_ptr());
  return bytes;
}

// A CPU tensor on a CUDA tensor's bytes, which keeps nothing alive. Host tensors are passed by value.
Tensor on_host(const Tensor& tensor) {
  if (!tensor.is_cuda()) {
    Tensor copy = tensor.clone();
    if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) copy.unsafeGetTensorImpl()->set_wrapped_number(true);
    return copy;
  }
  auto options = at::dtype(tensor.scalar_type());
  if (!tensor.numel()) return at::empty(tensor.sizes(), options);
  Tensor alias = at::from_blob(checked_bytes(tensor), tensor.sizes(), tensor.strides(), options);
  alias._set_conj(tensor.is_conj());
  alias._set_neg(tensor.is_neg());
  return alias;
}

// Costs

double flops_of(const std::string& name, const std::vector<Tensor>& tensors) {
  if (name == "aten::mm" || name == "aten::bmm") return 2.0 * tensors[0].numel() * tensors[1].size(-1);
  if (name == "aten::addmm" || name == "aten::baddbmm") return 2.0 * tensors[1].numel() * tensors[2].size(-1);
  // Attention is taken to be causal, which halves it.
  if (name.ends_with("attention_for_cpu")) return 2.0 * tensors[0].numel() * tensors[1].size(-2);
  if (name.ends_with("attention_for_cpu_backward")) return 5.0 * tensors[1].numel() * tensors[2].size(-2);
  return 0;
}

double bytes_in(const std::vector<Tensor>& tensors) {
  double bytes = 0;
  for (const Tensor& tensor : tensors) {
    size_t extent = at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize());
    bytes += std::min(tensor.nbytes(), extent);
  }
  return bytes;
}

// PyTorch keeps one for each thread's cuBLAS handle and stream, out of sight of any dispatch mode.
void allocate_blas_workspace() {
  static std::mutex lock;
  static auto& workspaces = *new std::map<std::pair<std::thread::id, Stream*>, at::DataPtr>;
  std::lock_guard guard(lock);
  at::DataPtr& workspace = workspaces[{std::this_thread::get_id(), current_stream()}];
  if (!workspace) workspace = c10::cuda::CUDACachingAllocator::get()->allocate(settings().card.blas_workspace);
}

// Launching

// Advances the CUDA generator as a kernel would, so that saving and restoring its state works.
at::Generator host_generator(const IValue& given) {
  at::Generator source = given.isNone() ? at::globalContext().defaultGenerator(at::kCUDA) : given.toGenerator();
  std::lock_guard guard(source.mutex());
  uint64_t offset = source.get_offset();
  source.set_offset(offset + 4);
  return at::detail::createCPUGenerator(source.current_seed() * 1000003 + offset);
}

class Kernel final : public c10::OperatorKernel {
 public:
  explicit Kernel(const c10::OperatorHandle& op) : op_(op), name_(op.schema().name()) {
    const c10::FunctionSchema& schema = op.schema();
    needs_data_ = op.hasTag(at::Tag::dynamic_output_shape) && name_ != "aten::index";
    is_product_ = name_ == "aten::mm" || name_ == "aten::bmm" || name_ == "aten::addmm" || name_ == "aten::baddbmm";
    for (size_t index = 0; index < schema.arguments().size(); ++index) {
      const c10::Argument& argument = schema.arguments()[index];
      if (argument.alias_info() && argument.alias_info()->isWrite()) written_.push_back(index);
      if (argument.is_out()) outs_.push_back(index);
      if (argument.name() == "generator") generator_ = index;
    }
    for (const c10::Argument& result : schema.returns()) {
      auto& source = sources_.emplace_back();
      for (size_t index : written_) {
        if (result.alias_info() && *result.alias_info() == *schema.arguments()[index].alias_info()) source = index;
      }
      needs_data_ |= result.type()->str().find("Tensor") == std::string::npos;
    }
  }

  void operator()(const c10::OperatorHandle&, c10::DispatchKeySet, torch::jit::Stack* stack) {
    Values args = torch::jit::pop(*stack, op_.schema().arguments().size());
    c10::impl::ExcludeDispatchKeyGuard plain(kAutograd);
    if (name_ == "aten::copy_" && !(args[0].toTensor().is_cuda() && args[1].toTensor().is_cuda())) {
      Tensor target = args[0].toTensor();  // PyTorch's own code, which ends in cudaMemcpyAsync
      stack->emplace_back(at::native::copy_(target, args[1].toTensor(), args[2].toBool()));
      return;
    }
    Values results = launch(args);
    for (size_t at = 0; at < sources_.size(); ++at) stack->push_back(sources_[at] ? args[*sources_[at]] : results[at]);
  }

 private:
  Values launch(const Values& args) {
    std::vector<Tensor> inputs = tensors_in(args);
    bool needs_data = needs_data_, skipped = false;
    for (const Tensor& input : inputs) {
      check(input);
      needs_data |= name_ == "aten::index" && input.scalar_type() == at::kBool;
      skipped |= settings().timed && is_large(input);
    }
    Values host_args = skipped ? Values() : prepare(args, on_host, at::kCPU);

    // The first launch with these shapes runs at once, since only that tells the shapes of its results.
    std::string signature = signature_of(args);
    std::optional<Values> layouts = needs_data ? std::nullopt : recall(signature), computed;
    if (!layouts) {
      if (needs_data || !settings().timed) wait_for(mark(current_stream()));
      if (!skipped) computed = call(host_args, c10::DispatchKey::CPU);
      layouts = convert_tensors(computed ? *computed : rehearse(args), layout_of);
      remember(signature, *layouts);
    }

    if (is_product_) allocate_blas_workspace();
    Values results = allocate(*layouts, args);
    std::vector<Tensor> outputs = tensors_in(results);
    skipped |= settings().timed && std::any_of(outputs.begin(), outputs.end(), is_large);

    std::function<void()> work;
    if (!skipped) {
      work = [this, host_args, computed, targets = tensors_in(convert_tensors(results, on_host))] {
        // Whichever thread waits runs this, whatever modes it is in.
        at::internal::lazy_init_num_threads();  // sums round by that number, and each thread has its own
        c10::impl::ForceDispatchKeyGuard clean(c10::DispatchKeySet(c10::DispatchKey::BackendSelect),
                                               c10::default_excluded_set | kAutograd);
        std::vector<Tensor> made = tensors_in(computed ? *computed : call(host_args, c10::DispatchKey::CPU));
        for (size_t at = 0; at < targets.size(); ++at) {
          TORCH_CHECK(made.at(at).sizes() == targets[at].sizes(), name_, " changed the shape of its result");
          targets[at].copy_(made[at]);
        }
      };
    }
    submit(current_stream(), Engine::kCompute, seconds_for(args, inputs, outputs), std::move(work));
    return results;
  }

  void check(const Tensor& input) const {
    if (input.is_cuda() && input.numel()) checked_bytes(input);
    TORCH_CHECK(input.is_cuda() || !input.dim() || name_.find("index") != std::string::npos,
                "Expected all tensors to be on the same device in ", name_);
  }

  Values prepare(const Values& args, Tensor (*convert)(const Tensor&), at::Device device) const {
    Values prepared = convert_tensors(args, convert);
    for (IValue& value : prepared) {
      if (value.isDevice()) value = device;
    }
    if (generator_) prepared[*generator_] = device.is_cpu() ? host_generator(args[*generator_]) : IValue();
    return prepared;
  }

  // One entry for each result, then one for each `out` argument: None, or what has to be allocated.
  Values call(const Values& args, c10::DispatchKey key) const {
    std::vector<bool> resized;
    for (size_t index : outs_) resized.push_back(args[index].isTensor() && !args[index].toTensor().numel());
    Values stack = args;
    // Tensor cores accumulate in float32, and many CPUs multiply 16-bit matrices very slowly.
    std::optional<at::ScalarType> narrow;
    if (is_product_ && written_.empty() && args[0].toTensor().itemsize() == 2) {
      narrow = args[0].toTensor().scalar_type();
      stack = convert_tensors(args, [](const Tensor& tensor) { return tensor.to(at::kFloat); });
    }
    op_.redispatchBoxed(c10::DispatchKeySet(key), &stack);
    if (narrow) stack[0] = stack[0].toTensor().to(*narrow);
    for (size_t at = 0; at < sources_.size(); ++at) {
      if (sources_[at]) stack[at] = IValue();
    }
    for (size_t at = 0; at < outs_.size(); ++at) stack.push_back(resized[at] ? args[outs_[at]] : IValue());
    return stack;
  }

  Values rehearse(const Values& args) const {
    bool only_writes = outs_.empty() && std::all_of(sources_.begin(), sources_.end(), [](auto s) { return s; });
    if (only_writes) return Values(sources_.size());
    auto convert = [](const Tensor& tensor) { return tensor.is_cuda() ? layout_of(tensor) : tensor; };
    return call(prepare(args, convert, at::kMeta), c10::DispatchKey::Meta);
  }

  Values allocate(const Values& layouts, const Values& args) const {
    Values results = convert_tensors(c10::ArrayRef(layouts).slice(0, sources_.size()), [](const Tensor& layout) {
      return at::empty_strided(layout.sizes(), layout.strides(), layout.options().device(at::kCUDA));
    });
    for (size_t at = 0; at < outs_.size(); ++at) {
      const IValue& layout = layouts[sources_.size() + at];
      if (layout.isTensor()) results.emplace_back(args[outs_[at]].toTensor().resize_(layout.toTensor().sizes()));
    }
    return results;
  }

  double seconds_for(const Values& args, const std::vector<Tensor>& inputs, const std::vector<Tensor>& outputs) const {
    double flops = flops_of(name_, inputs), bytes = bytes_in(inputs) + bytes_in(outputs);
    bool overwrites = !outs_.empty() || name_ == "aten::copy_" || name_ == "aten::fill_" || name_ == "aten::zero_";
    for (size_t index : written_) bytes += overwrites ? 0 : bytes_in(tensors_in(args[index]));
    const Card& card = settings().card;
    double rate = flops && inputs[0].itemsize() <= 2 ? card.half_flops : card.float_flops;
    return kShortestKernel + std::max(flops / rate, bytes / card.memory_bytes);
  }

  // All that the shapes of results depend on. Learning rates and the like are left out.
  std::string signature_of(c10::ArrayRef<IValue> values) const {
    std::string text;
    auto add = [&](auto number) { text.append(reinterpret_cast<const char*>(&number), sizeof number); };
    for (const IValue& value : values) {
      if (value.isTensor() && value.toTensor().defined()) {
        const Tensor& tensor = value.toTensor();
        add(tensor.scalar_type());
        add(tensor.is_cuda());
        for (int64_t d = 0; d < tensor.dim(); ++d) add(std::pair(tensor.size(d), tensor.stride(d)));
      } else if (value.isList()) {
        text += signature_of(value.toListRef());
      } else if (value.isInt()) {
        add(value.toInt());
      } else if (value.isBool()) {
        add(value.toBool());
      } else if (value.isString()) {
        text += value.toStringRef();
      } else if (value.isDouble() && !outs_.empty()) {
        add(value.toDouble());
      }
      text += value.isDouble() ? '.' : ',';
    }
    return text;
  }

  std::optional<Values> recall(const std::string& signature) {
    std::lock_guard guard(lock_);
    auto found = layouts_.find(signature);
    return found == layouts_.end() ? std::nullopt : std::optional(found->second);
  }

  void remember(const std::string& signature, const Values& layouts) {
    std::lock_guard guard(lock_);
    layouts_.emplace(signature, layouts);
  }

  c10::OperatorHandle op_;
  std::string name_;
  bool is_product_;  // of matrices
  bool needs_data_;  // the host has to wait for it, on a GPU too
  std::vector<size_t> written_, outs_;
  std::optional<size_t> generator_;
  std::vector<std::optional<size_t>> sources_;  // for each result, the argument that it is
  std::mutex lock_;
  std::map<std::string, Values> layouts_;
};

// A freed block's next owner may overwrite it from this point of its stream on, so that is done.
void poison_freed(const c10::CachingDeviceAllocator::TraceEntry& entry) {
  static const pid_t owner = getpid();
  if (entry.action_ != entry.FREE_COMPLETED || getpid() != owner) return;
  char* bytes = bytes_at(reinterpret_cast<void*>(entry.addr_), entry.size_);
  submit(static_cast<Stream*>(entry.stream_), Engine::kNone, 0,
         [bytes, size = entry.size_] { std::memset(bytes, kPoison, size); });
}

}  // namespace
}  // namespace standin

extern "C" void standin_replace_kernel(const char* name, const char* overload) {
  static auto& library = *new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::CUDA, __FILE__, __LINE__);
  struct Silence : c10::WarningHandler {
    void process(const c10::Warning&) override {}
  } silence;
  c10::WarningUtils::WarningHandlerGuard overriding_is_intended(&silence);
  auto kernel = std::make_unique<standin::Kernel>(c10::Dispatcher::singleton().findSchemaOrThrow(name, overload));
  std::string full_name = *overload ? c10::str(name, ".", overload) : name;
  library.impl(full_name.c_str(), torch::CppFunction::makeFromBoxedFunctor(std::move(kernel)));
}

extern "C" void standin_poison_freed_memory() {
  if (!standin::settings().timed) c10::cuda::CUDACachingAllocator::attachAllocatorTraceTracker(standin::poison_freed);
}
