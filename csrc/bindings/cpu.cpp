#include <pybind11/stl.h>

#include "casters.h"
#include "cpu/kernels.h"
#include "fold_casters.h"

namespace {

void bind(pybind11::module_& module) {
  using namespace pdconv::cpu;
  const auto def = [&](const char* name, auto kernel) {
    module.def(name, kernel, pybind11::call_guard<pybind11::gil_scoped_release>());
  };
  def("depthwise_forward", depthwise_forward);
  def("depthwise_backward", depthwise_backward);
  def("moments_forward", moments_forward);
  def("moments_backward", moments_backward);
  def("dense_forward", dense_forward);
  def("dense_backward", dense_backward);
  def("narrow_dense_forward", narrow_dense_forward);
  def("block_forward", block_forward);
  def("block_backward", block_backward);
  def("stage_forward", stage_forward);
  def("gate_forward", gate_forward);
  def("top_down_forward", top_down_forward);
  def("join_forward", join_forward);
  def("fold_forward", fold_forward);
  def("fold_backward", fold_backward);
  def("mix_forward", mix_forward);
  def("mix_backward", mix_backward);
  def("round_forward", round_forward);
  def("pool_forward", pool_forward);
  def("pool_backward", pool_backward);
  def("deform_forward", deform_forward);
  def("deform_backward", deform_backward);
  def("aggregate_forward", aggregate_forward);
  def("aggregate_backward", aggregate_backward);
  // Questions, not kernels.
  module.def("_multiplies_bf16", multiplies_bf16);
  module.def("_multiplies_int8", multiplies_int8);
  module.def("_suits_winograd", suits_winograd);
  module.def("_suits_wide_winograd", suits_wide_winograd);
}

}  // namespace

// This object is linked into every instruction set's module; Python calls the entry of its name.
PYBIND11_MODULE(_baseline, module) { bind(module); }
PYBIND11_MODULE(_avx2, module) { bind(module); }
PYBIND11_MODULE(_avx512, module) { bind(module); }
