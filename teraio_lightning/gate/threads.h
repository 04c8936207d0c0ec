// What each thread is doing, and the one lock over all records.
//
// Note [The lock]
// The lock is held while records change, in C++ or in Python, and is released while a user's kernel
// runs. A kernel may wait for another thread (a collective waits for gloo's workers), and that thread
// may need the lock for operators of its own. The holder may need the GIL, so a thread that has the
// GIL gives it up while it waits for the lock.
#pragma once

#include <c10/core/StorageImpl.h>

#include <mutex>
#include <utility>
#include <vector>

#include "shared.h"

// Declared here so that building needs no Python headers. All but PyGILState_Check are stable ABI.
extern "C" {
int PyGILState_Check();
void* PyEval_SaveThread();
void PyEval_RestoreThread(void*);
int Py_AddPendingCall(int (*)(void*), void*);
int Py_IsInitialized();
int PyGILState_Ensure();
void PyGILState_Release(int);
int PyGC_Enable();
int PyGC_Disable();
int PyGC_IsEnabled();
PyObject* PyObject_CallNoArgs(PyObject*);
PyObject* PyObject_CallFunctionObjArgs(PyObject*, ...);
void Py_DecRef(PyObject*);
PyObject* PyCapsule_New(void*, const char*, void (*)(PyObject*));
void* PyCapsule_GetPointer(PyObject*, const char*);
}

namespace teraio {

// Whose code a thread is running. The gate sees the operators of the user and of a recipe. Inside a kernel
// it sees only allocations, and inside the runtime nothing.
enum Mode { kUser, kReplay, kKernel, kMuted };

struct ThreadState {
  Mode mode = kUser;
  int lock_depth = 0;
  bool trains = false;                      // it started the session
  bool splitting = false;                   // Python is running the parts of one operator
  bool pauses_collector = false;            // see collector.h
  bool kernel_has_freed = false;            // temporaries, which stay on the pool's map until it returns
  std::vector<c10::StorageImpl*> disarmed;  // see Note [The pointer hook]
};
inline thread_local ThreadState thread;

template <class T>
class Assigned {
 public:
  Assigned(T& variable, T value) : variable_(variable), before_(std::exchange(variable, value)) {}
  ~Assigned() { variable_ = before_; }

 private:
  T& variable_;
  T before_;
};

inline bool is_busy() { return thread.lock_depth || thread.mode != kUser; }

// Runs on the main thread, between two bytecodes. Python learns here that the gate has returned to
// the user's code, so that signal handlers may run. What they raise reaches that code.
inline PyObject* on_idle;
inline bool awaits_python, idle_call_queued;
inline int call_on_idle(void*) {
  idle_call_queued = false;
  if (is_busy() || !std::exchange(awaits_python, false)) return 0;
  PyObject* result = PyObject_CallNoArgs(on_idle);
  Py_DecRef(result);
  return result ? 0 : -1;
}

class WithoutGil {
  void* python_ = PyGILState_Check() ? PyEval_SaveThread() : nullptr;

 public:
  ~WithoutGil() noexcept(false) {  // once Python is shutting down, this ends the thread by unwinding it
    if (python_) PyEval_RestoreThread(python_);
  }
};

inline void rearm_disarmed();

class Lock {
 public:
  static inline std::mutex* mutex = new std::mutex;

  Lock() {
    if (!thread.lock_depth) acquire();
    ++thread.lock_depth;
  }

  ~Lock() {
    if (--thread.lock_depth) return;
    rearm_disarmed();
    if (awaits_python && !idle_call_queued) idle_call_queued = !Py_AddPendingCall(call_on_idle, nullptr);
    mutex->unlock();
  }

  static void acquire() {
    if (mutex->try_lock()) return;
    WithoutGil without_gil;
    mutex->lock();
  }
};

}  // namespace teraio
