// Streams. Exact mode runs their work as late as CUDA allows; timed mode keeps a timetable for it.
#include <sys/prctl.h>

#include <algorithm>
#include <chrono>
#include <deque>
#include <mutex>
#include <random>
#include <thread>
#include <utility>
#include <vector>

#include "standin.h"

namespace standin {

struct Task {
  Stream* stream = nullptr;
  std::function<void()> work;
  Marker after;  // a point in another stream
  bool done = false;
  double time = 0;  // of its end
};

struct Stream {
  int priority = 0;
  std::deque<Marker> queue;
  std::deque<double> launches;  // timed mode: when the latest ones end
  double free_at = 0;
};

namespace {

constexpr size_t kQueueDepth = 1024;
constexpr double kChanceOfProgress = 0.01;  // at each launch
constexpr double kChanceOfPassing = 0.25;   // at each query, so that polling ends
constexpr int kEngines = 4;

struct Device {
  std::recursive_mutex lock;
  std::vector<Stream*> streams{new Stream};
  std::mt19937 random{settings().seed};
  double free_at[kEngines] = {}, busy[kEngines] = {};
  double worked = 0;  // exact mode's clock: the seconds that work has taken on the CPU
  std::string fault;
};

Device& device() {
  static Device& value = *new Device;  // outlives PyTorch's static destructors
  return value;
}

double now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

void sleep_until(double time) {
  if (time <= now()) return;
  prctl(PR_SET_TIMERSLACK, 1);
  std::this_thread::sleep_for(std::chrono::duration<double>(time - now()));
}

bool happens(double chance) { return std::bernoulli_distribution(chance)(device().random); }

Stream* resolve(Stream* stream) {
  constexpr uintptr_t kLastBuiltIn = 2;  // null, cudaStreamLegacy and cudaStreamPerThread
  return reinterpret_cast<uintptr_t>(stream) <= kLastBuiltIn ? device().streams[0] : stream;
}

void perform(const std::function<void()>& work) {
  if (!work || !device().fault.empty()) return;
  try {
    work();
  } catch (const std::exception& error) {
    device().fault = error.what();
    std::fprintf(stderr, "stand-in GPU: queued work failed: %s\n", error.what());
  }
}

// Runs what the marker depends on, and nothing else.
void run_through(Marker marker) {
  while (!marker->done) {
    Marker task = marker->stream->queue.front();
    if (task->after) run_through(std::move(task->after));
    task->stream->queue.pop_front();
    double start = now();
    perform(task->work);
    task->work = nullptr;
    task->time = device().worked += now() - start;
    task->done = true;
  }
}

void make_random_progress() {
  Device& d = device();
  std::vector<Stream*> waiting;
  std::copy_if(d.streams.begin(), d.streams.end(), std::back_inserter(waiting),
               [](Stream* stream) { return !stream->queue.empty(); });
  auto& queue = waiting[d.random() % waiting.size()]->queue;
  run_through(queue[d.random() % queue.size()]);
}

void queue_late(const Marker& task) {
  auto& queue = task->stream->queue;
  queue.push_back(task);
  if (queue.size() > kQueueDepth) {
    run_through(queue.front());
  } else if (task->work && happens(kChanceOfProgress)) {
    make_random_progress();
  }
}

// Returns the time until which a full launch queue blocks the caller.
double enter_in_timetable(Task& task, Engine engine, double seconds) {
  Device& d = device();
  Stream& stream = *task.stream;
  perform(std::exchange(task.work, nullptr));
  task.time = std::max({now(), stream.free_at, task.after ? task.after->time : 0});
  task.after = nullptr;
  if (engine != Engine::kNone) {
    int index = static_cast<int>(engine);
    task.time = d.free_at[index] = std::max(task.time, d.free_at[index]) + seconds;
    d.busy[index] += seconds;
    stream.launches.push_back(task.time);
  }
  stream.free_at = task.time;
  if (stream.launches.size() <= kQueueDepth) return 0;
  double oldest = stream.launches.front();
  stream.launches.pop_front();
  return oldest;
}

Marker add(Stream* stream, Engine engine, double seconds, std::function<void()> work, Marker after) {
  auto task = std::make_shared<Task>(Task{resolve(stream), std::move(work), std::move(after)});
  std::unique_lock guard(device().lock);
  if (settings().timed) {
    double blocked_until = enter_in_timetable(*task, engine, seconds);
    guard.unlock();
    sleep_until(blocked_until);
  } else {
    queue_late(task);
  }
  return task;
}

}  // namespace

Stream* new_stream(int priority) {
  std::lock_guard guard(device().lock);
  Stream* stream = device().streams.emplace_back(new Stream);
  stream->priority = priority;
  return stream;
}

int priority_of(Stream* stream) { return resolve(stream)->priority; }

Marker submit(Stream* stream, Engine engine, double seconds, std::function<void()> work) {
  return add(stream, engine, seconds, std::move(work), nullptr);
}

Marker mark(Stream* stream) { return add(stream, Engine::kNone, 0, nullptr, nullptr); }

void hold_until(Stream* stream, const Marker& marker) { add(stream, Engine::kNone, 0, nullptr, marker); }

void wait_for(const Marker& marker) {
  if (settings().timed) return sleep_until(marker->time);
  std::lock_guard guard(device().lock);
  run_through(marker);
}

void wait_for_device() {
  std::unique_lock guard(device().lock);
  std::vector<Stream*> streams = device().streams;
  std::shuffle(streams.begin(), streams.end(), device().random);
  double end = 0;
  for (Stream* stream : streams) {
    if (!stream->queue.empty()) run_through(stream->queue.back());
    end = std::max(end, stream->free_at);
  }
  guard.unlock();
  sleep_until(end);
}

bool has_passed(const Marker& marker) {
  if (settings().timed) return marker->time <= now();
  std::lock_guard guard(device().lock);
  if (happens(kChanceOfPassing)) run_through(marker);
  return marker->done;
}

double time_of(const Marker& marker) { return marker->time; }

double busy_seconds(Engine engine) {
  std::lock_guard guard(device().lock);
  return device().busy[static_cast<int>(engine)];
}

void reseed(unsigned seed) {
  std::lock_guard guard(device().lock);
  device().random.seed(settings().seed * 1000003 + seed);
}

std::string fault() {
  std::lock_guard guard(device().lock);
  return device().fault;
}

}  // namespace standin
