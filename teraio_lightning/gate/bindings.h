// Turns C++ functions into Python's, through Python's stable ABI, so that building needs none of its headers.
// Numbers and addresses travel as integers, a record as its key, and vectors as lists.
#pragma once

#include "registry.h"

extern "C" {
long long PyLong_AsLongLong(PyObject*);
PyObject* PyLong_FromLongLong(long long);
PyObject* PyFloat_FromDouble(double);
PyObject* PyList_New(ssize_t);
ssize_t PyList_Size(PyObject*);
PyObject* PyList_GetItem(PyObject*, ssize_t);
int PyList_SetItem(PyObject*, ssize_t, PyObject*);
int PyObject_SetAttrString(PyObject*, const char*, PyObject*);
PyObject* PyErr_Occurred();
PyObject* PyCFunction_NewEx(struct PyMethodDef*, PyObject*, PyObject*);
}

namespace teraio {

// PyTorch knows how to raise each C++ exception in Python, so `rethrow` is an operator that throws `thrown`.
inline PyObject* rethrow;
inline thread_local std::exception_ptr thrown;

template <class T>
T from_python(PyObject* value) {
  if constexpr (std::is_same_v<T, PyObject*>) {
    return value;
  } else if constexpr (std::is_same_v<T, Ref>) {
    auto* record = from_python<Record*>(value);
    return record && !PyErr_Occurred() ? static_cast<Entry*>(record)->ref() : Ref();
  } else if constexpr (std::ranges::range<T>) {
    T items;
    for (ssize_t at = 0; at < PyList_Size(value); ++at)
      items.push_back(from_python<typename T::value_type>(PyList_GetItem(value, at)));
    return items;
  } else {
    return (T)PyLong_AsLongLong(value);
  }
}

template <class T>
PyObject* to_python(const T& value) {
  if constexpr (std::is_same_v<T, PyObject*>) {
    return value;
  } else if constexpr (std::is_same_v<T, Ref> || std::is_same_v<T, Entry*>) {
    return to_python(value ? static_cast<Record*>(&*value) : nullptr);
  } else if constexpr (std::ranges::range<T>) {
    PyObject* list = PyList_New(value.size());
    for (size_t at = 0; list && at < value.size(); ++at) PyList_SetItem(list, at, to_python(value[at]));
    return list;
  } else if constexpr (requires { value.second; }) {
    return to_python(std::array{value.first, value.second});
  } else {
    return std::is_floating_point_v<T> ? PyFloat_FromDouble(*(double*)&value)
                                       : PyLong_FromLongLong((long long)value);
  }
}

template <class Result, class... Arguments>
void define(PyObject* module, const char* name, Result (*function)(Arguments...)) {
  auto call = [](PyObject* self, PyObject* const* given, ssize_t count) -> PyObject* {
    try {
      TORCH_CHECK_TYPE(count == sizeof...(Arguments), "This function of the gate takes ",
                       sizeof...(Arguments), " arguments");
      [[maybe_unused]] auto next = [&] { return *given++; };
      std::tuple<Arguments...> arguments{from_python<Arguments>(next())...};
      if (PyErr_Occurred()) return nullptr;
      auto run = [&] { return std::apply(from_python<Result (*)(Arguments...)>(self), arguments); };
      if constexpr (std::is_void_v<Result>)
        return run(), to_python(0);
      else
        return to_python(run());
    } catch (const std::exception&) {
      thrown = std::current_exception();
    }
    return PyObject_CallNoArgs(rethrow);
  };
  constexpr long kFastCall = 0x80;  // METH_FASTCALL
  auto* method =
      new std::array<const void*, 4>{name, (void*)+call, (void*)kFastCall, nullptr};  // a PyMethodDef
  PyObject_SetAttrString(module, name, PyCFunction_NewEx((PyMethodDef*)method, to_python(function), nullptr));
}

}  // namespace teraio
