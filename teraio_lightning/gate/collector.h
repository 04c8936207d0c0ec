// Keeps Python's garbage collector out of the runtime.
//
// Note [The user's code]
// The runtime's operators skip the gate, and its records are inconsistent halfway through a move. So none
// of the user's code may run inside it: an operator there would miss its tensors, and a lock that it takes
// may be held by a thread that is waiting for ours. Python would run such code uninvited in three ways.
//  - Finalizers run on whichever thread sets off a collection. So the collector is paused while any thread
//    runs the runtime's Python. An I/O thread does so whenever it is not waiting for work.
//  - Log handlers and the display of warnings are postponed; see `postpone` in library.py.
//  - Signal handlers are postponed too; see intercept/signals.py.
#pragma once

#include <algorithm>

#include "threads.h"

namespace teraio {

// Its callers hold the GIL.
class Collector {
 public:
  void pause() {
    is_wanted_ = PyGC_Disable() || (is_wanted_ && !paused_by_.empty());
    paused_by_.push_back(&thread);
  }

  // Returns whether the calling thread had paused it.
  bool resume() {
    return resume_for([](ThreadState* other) { return other == &thread; });
  }

  // For threads that a fork has left behind, or that a drive keeps hanging.
  void forget_other_threads() {
    resume_for([](ThreadState* other) { return other != &thread; });
  }

  // These two are what `gc.isenabled`, `gc.enable` and `gc.disable` mean to the user.
  bool is_wanted() const { return PyGC_IsEnabled() || (is_wanted_ && !paused_by_.empty()); }
  void set_wanted(bool wanted) {
    is_wanted_ = wanted;
    wanted&& paused_by_.empty() ? PyGC_Enable() : PyGC_Disable();
  }

 private:
  template <class Which>
  bool resume_for(Which&& which) {
    bool found = std::erase_if(paused_by_, which);
    if (found && paused_by_.empty() && is_wanted_) PyGC_Enable();
    return found;
  }

  std::vector<ThreadState*> paused_by_;
  bool is_wanted_ = false;  // while it is paused
};

inline Collector& collector = *new Collector;

// While this exists, the thread has the GIL and the collector is paused. Once Python has begun to shut
// down, it ends other threads by unwinding their stacks, and neither may be touched any more.
class RunningPython {
 public:
  RunningPython() {
    if (!is_active_) return;
    gil_ = PyGILState_Ensure();
    if (!std::exchange(thread.pauses_collector, true)) collector.pause(), is_outermost_ = true;
  }

  ~RunningPython() {
    if (!is_active_ || !Py_IsInitialized()) return;
    if (is_outermost_) collector.resume(), thread.pauses_collector = false;
    PyGILState_Release(gil_);
  }

 private:
  bool is_active_ = Py_IsInitialized(), is_outermost_ = false;
  int gil_ = 0;
};

}  // namespace teraio
