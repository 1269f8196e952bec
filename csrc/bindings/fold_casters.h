// Turns a fold's tensors and settings into plain structs. A fold has dozens of small tensors, so
// no more is asked of each than the kernels need.
#pragma once

#include "casters.h"
#include "fold.h"

// An attribute's name, made once.
#define PDCONV_NAME(name)                                                       \
  [] {                                                                          \
    static const pybind11::handle interned = PyUnicode_InternFromString(#name); \
    return interned;                                                            \
  }()

namespace pdconv::bindings {

namespace py = pybind11;

inline py::object call_method(py::handle object, py::handle name) {
  PyObject* result = PyObject_CallMethodNoArgs(object.ptr(), name.ptr());
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

inline void* data_of(py::handle tensor) {
  void* data = PyLong_AsVoidPtr(call_method(tensor, PDCONV_NAME(data_ptr)).ptr());
  if (!data) throw py::value_error("a tensor with elements has no memory");
  return data;
}

inline Index item_of(const py::tuple& numbers, size_t i) {
  return PyLong_AsLongLong(PyTuple_GET_ITEM(numbers.ptr(), i));
}

inline void read(py::handle tensor, Vector& vector) {
  if (tensor.is_none()) return;
  vector.data = data_of(tensor);
  const py::tuple strides = call_method(tensor, PDCONV_NAME(stride));
  if (strides.size() == 1) vector.stride = item_of(strides, 0);
}

// The weights are dense in either layout, so one stride steps through all their last axes.
inline void read(py::handle tensor, BranchWeights& weights) {
  if (tensor.is_none()) return;
  weights.data = data_of(tensor);
  const py::tuple sizes = tensor.attr(PDCONV_NAME(shape));
  const py::tuple strides = call_method(tensor, PDCONV_NAME(stride));
  weights.inputs = item_of(sizes, 1);
  weights.output_stride = item_of(strides, 0);
  weights.input_stride = item_of(strides, 1);
  for (size_t axis = 2; axis < sizes.size(); ++axis) {
    weights.count *= static_cast<int>(item_of(sizes, axis));
    if (item_of(sizes, axis) > 1) weights.stride = item_of(strides, axis);
  }
}

inline void read(py::handle number, double& value) { value = number.cast<double>(); }

// Returns how many there are.
template <class Item>
int read(py::handle sequence, Item (&items)[kMaxBranches]) {
  const auto listed = py::reinterpret_steal<py::object>(PySequence_Fast(sequence.ptr(), ""));
  if (!listed) throw py::error_already_set();
  const auto count = PySequence_Fast_GET_SIZE(listed.ptr());
  if (count > kMaxBranches) throw py::value_error("a fold has too many branches");
  for (int b = 0; b < count; ++b) read(PySequence_Fast_GET_ITEM(listed.ptr(), b), items[b]);
  return static_cast<int>(count);
}

// The fields that a fold and its gradients share.
template <class Struct>
int read_parameters(py::handle source, Struct& value) {
  read(source.attr(PDCONV_NAME(logits)), value.logits);
  read(source.attr(PDCONV_NAME(bias)), value.bias);
  read(source.attr(PDCONV_NAME(gains)), value.gains);
  read(source.attr(PDCONV_NAME(shifts)), value.shifts);
  return read(source.attr(PDCONV_NAME(weights)), value.weights);
}

}  // namespace pdconv::bindings

namespace pybind11::detail {

template <>
struct type_caster<pdconv::Vector> {
  PYBIND11_TYPE_CASTER(pdconv::Vector, const_name("torch.Tensor | None"));

  bool load(handle tensor, bool) {
    pdconv::bindings::read(tensor, value);
    return true;
  }
};

template <>
struct type_caster<pdconv::Fold> {
  PYBIND11_TYPE_CASTER(pdconv::Fold, const_name("FoldInputs"));

  bool load(handle fold, bool) {
    using pdconv::bindings::read;
    value.branches = pdconv::bindings::read_parameters(fold, value);
    value.matrix = fold.attr(PDCONV_NAME(matrix)).cast<pdconv::View>();
    value.outputs = fold.attr(PDCONV_NAME(outputs)).cast<pdconv::Index>();
    value.has_norms = read(fold.attr(PDCONV_NAME(eps)), value.eps) > 0;
    if (!value.has_norms) return true;
    value.frozen = fold.attr(PDCONV_NAME(frozen)).cast<unsigned>();
    value.count = fold.attr(PDCONV_NAME(count)).cast<pdconv::Index>();
    value.statistics = fold.attr(PDCONV_NAME(statistics)).cast<pdconv::View>();
    read(fold.attr(PDCONV_NAME(pooled_count)), value.pooled_count);
    read(fold.attr(PDCONV_NAME(means)), value.means);
    read(fold.attr(PDCONV_NAME(variances)), value.variances);
    read(fold.attr(PDCONV_NAME(steps)), value.steps);
    read(fold.attr(PDCONV_NAME(momenta)), value.momenta);
    return true;
  }
};

template <>
struct type_caster<pdconv::FoldGradients> {
  PYBIND11_TYPE_CASTER(pdconv::FoldGradients, const_name("FoldGradients"));

  bool load(handle grads, bool) {
    pdconv::bindings::read_parameters(grads, value);
    pdconv::bindings::read(grads.attr(PDCONV_NAME(statistics)), value.statistics);
    return true;
  }
};

}  // namespace pybind11::detail
