// Timed mode's collectives, for one process that plays a rank of PyTorch's "fake" process group. As NCCL's do,
// they run on a stream of their own if they are asynchronous, and hold their tensors until they are waited for.
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/cuda/CUDAGuard.h>
#include <torch/library.h>

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "standin.h"

namespace standin {
namespace {

Stream* ours(c10::cuda::CUDAStream stream) { return reinterpret_cast<Stream*>(stream.stream()); }

struct Work : c10d::Work {
  bool isCompleted() override { return has_passed(end); }
  bool wait(std::chrono::milliseconds) override {
    hold_until(ours(c10::cuda::getCurrentCUDAStream()), end);
    return operands.clear(), true;
  }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override { return future; }

  Marker end;
  std::vector<at::Tensor> operands;
  c10::intrusive_ptr<c10::ivalue::Future> future;  // which holds the results for as long as it lives
};

// In a ring, each rank sends and receives all of the whole tensor but its own part. An all-reduce does so twice.
void collective(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  static c10::cuda::CUDAStream own = c10::cuda::getStreamFromPool(true);
  auto arguments = torch::jit::pop(*stack, op.schema().arguments().size());
  bool reduces_all = arguments[0].isTensorList(), is_async = arguments[arguments.size() - 2].toBool();
  auto work = c10::make_intrusive<Work>();
  work->operands = reduces_all ? arguments[0].toTensorVector() : std::vector{arguments[0].toTensor(), arguments[1].toTensor()};
  double ranks = arguments[reduces_all ? 1 : 2].toCustomClass<c10d::ProcessGroup>()->getSize();
  double whole = std::max(work->operands.front().nbytes(), work->operands.back().nbytes());

  auto current = c10::cuda::getCurrentCUDAStream(), stream = is_async ? own : current;
  hold_until(ours(stream), mark(ours(current)));
  double seconds = whole * (1 + reduces_all) * (ranks - 1) / ranks / settings().card.link_bytes;
  work->end = submit(ours(stream), Engine::kCollective, seconds, nullptr);
  c10::cuda::CUDAStreamGuard guard(stream);
  work->future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(), std::vector{stream.device()});
  work->future->markCompleted(std::vector{work->operands[0]});
  if (!is_async) work->operands.clear();
  torch::jit::push(*stack, arguments[0], c10::intrusive_ptr<c10d::Work>(work));
}

}  // namespace
}  // namespace standin

extern "C" void standin_time_collectives() {
  static auto& library = *new torch::Library(torch::Library::IMPL, "c10d", c10::DispatchKey::CUDA, __FILE__, __LINE__);
  for (const char* name : {"_allgather_base_", "_reduce_scatter_base_", "allreduce_"})
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<standin::collective>());
}
