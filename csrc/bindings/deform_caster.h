// Reads a deformable convolution's geometry from a sequence of Python ints.
#pragma once

#include <pybind11/pybind11.h>

#include "deform.h"

template <>
struct pybind11::detail::type_caster<pdconv::Geometry> {
  PYBIND11_TYPE_CASTER(pdconv::Geometry, const_name("Sequence[int]"));

  bool load(handle source, bool) {
    const auto at = [&](int i) { return reinterpret_borrow<sequence>(source)[i].cast<int>(); };
    value = {at(0), at(1), at(2), at(3), at(4), at(5)};
    return true;
  }
};
