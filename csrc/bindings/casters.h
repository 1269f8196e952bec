// Turns torch tensors and stencils into plain structs through their Python attributes.
#pragma once

#include <pybind11/pybind11.h>

#include <algorithm>
#include <array>

#include "aggregate.h"
#include "stencil.h"
#include "view.h"

namespace pybind11::detail {

template <>
struct type_caster<pdconv::View> {
  PYBIND11_TYPE_CASTER(pdconv::View, const_name("torch.Tensor | None"));

  bool load(handle tensor, bool) {
    if (tensor.is_none()) return true;
    static const handle data_ptr = name_of("data_ptr");
    static const handle dtype = name_of("dtype");
    static const handle shape = name_of("shape");
    static const handle stride = name_of("stride");
    value.data = PyLong_AsVoidPtr(tensor.attr(data_ptr)().ptr());
    value.dtype = dtype_of(tensor.attr(dtype));
    const tuple sizes = tensor.attr(shape);
    const tuple strides = tensor.attr(stride)();
    const int rank = static_cast<int>(sizes.size());
    if (rank > pdconv::kAxes) return false;
    for (int i = 0; i < rank; ++i) {
      const int axis = rank == 4 && i >= pdconv::kTime ? i + 1 : i;
      value.size[axis] = PyLong_AsLongLong(PyTuple_GET_ITEM(sizes.ptr(), i));
      value.stride[axis] = PyLong_AsLongLong(PyTuple_GET_ITEM(strides.ptr(), i));
    }
    if (!value.data && std::count(value.size, value.size + pdconv::kAxes, 0) == 0) {
      throw value_error("a tensor with elements has no memory");
    }
    return true;
  }

 private:
  static handle name_of(const char* text) { return PyUnicode_InternFromString(text); }

  static pdconv::DType dtype_of(handle dtype) {
    static std::array<handle, 5> known;  // in DType's order; the GIL guards it
    if (!known.back()) {
      const module_ torch = module_::import("torch");
      size_t i = 0;
      for (const char* text : {"float32", "float64", "float16", "bfloat16", "uint8"}) {
        known[i++] = object(torch.attr(text)).release();
      }
    }
    for (size_t i = 0; i < known.size(); ++i) {
      if (dtype.is(known[i])) return static_cast<pdconv::DType>(i);
    }
    throw type_error("no kernel takes " + std::string(str(dtype)));
  }
};

// A stencil arrives as `Stencil.packed`: native ints in the order read here.
template <>
struct type_caster<pdconv::Stencil> {
  PYBIND11_TYPE_CASTER(pdconv::Stencil, const_name("pdconv.Stencil"));

  bool load(handle stencil, bool) {
    const bytes packed = stencil.attr("packed");
    const int* next = reinterpret_cast<const int*>(PyBytes_AS_STRING(packed.ptr()));
    value.count = *next++;
    if (value.count > pdconv::kMaxTaps) return false;
    value.stride_y = *next++;
    value.stride_x = *next++;
    value.replicate_time = *next++;
    value.shrink = {next[0], next[1], next[2]};
    next += 3;
    for (int k = 0; k < value.count; ++k, next += 4) {
      value.taps[k] = {next[0], next[1], next[2]};
      value.readers[k] = static_cast<uint8_t>(next[3]);
    }
    return true;
  }
};

// A deformable convolution's geometry arrives as a sequence of ints.
template <>
struct type_caster<pdconv::Geometry> {
  PYBIND11_TYPE_CASTER(pdconv::Geometry, const_name("Sequence[int]"));

  bool load(handle source, bool) {
    const auto at = [&](int i) { return reinterpret_borrow<sequence>(source)[i].cast<int>(); };
    value = {at(0), at(1), at(2), at(3), at(4), at(5)};
    return true;
  }
};

template <>
struct type_caster<pdconv::Window> {
  PYBIND11_TYPE_CASTER(pdconv::Window, const_name("Sequence[int]"));

  bool load(handle source, bool) {
    const auto at = [&](int i) { return reinterpret_borrow<sequence>(source)[i].cast<int>(); };
    value = {at(0), at(1), at(2), at(3) != 0, at(4) != 0, at(5) != 0};
    return true;
  }
};

}  // namespace pybind11::detail
