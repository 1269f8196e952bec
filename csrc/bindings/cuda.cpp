#include <vector>

#include "casters.h"
#include "cuda/kernels.h"
#include "fold_casters.h"

namespace py = pybind11;
using namespace pdconv::cuda;

namespace {

// Python passes the context's fields first. `allocate(bytes)` returns a tensor on the device.
template <class... Parameters>
void def(py::module_& module, const char* name, void (*kernel)(const Context&, Parameters...)) {
  module.def(name, [kernel](int device, int multiprocessors, size_t shared_bytes, uintptr_t stream,
                            py::handle allocate, Parameters... arguments) {
    std::vector<py::object> scratch;
    const Context context{device, multiprocessors, shared_bytes, reinterpret_cast<void*>(stream),
                          [&](size_t bytes) {
                            const py::gil_scoped_acquire held;
                            scratch.push_back(allocate(bytes));
                            return PyLong_AsVoidPtr(scratch.back().attr("data_ptr")().ptr());
                          }};
    const py::gil_scoped_release released;
    kernel(context, arguments...);
  });
}

}  // namespace

PYBIND11_MODULE(_cuda, module) {
  def(module, "sample_forward", sample_forward);
  def(module, "sample_differentiate", sample_differentiate);
  def(module, "sample_gather", sample_gather);
  def(module, "sample_weight_gradient", sample_weight_gradient);
  def(module, "depthwise_forward", depthwise_forward);
  def(module, "depthwise_backward", depthwise_backward);
  def(module, "moments_forward", moments_forward);
  def(module, "moments_backward", moments_backward);
  def(module, "fold_forward", fold_forward);
  def(module, "fold_backward", fold_backward);
  def(module, "round_forward", round_forward);
  def(module, "pool_forward", pool_forward);
  def(module, "pool_backward", pool_backward);
}
