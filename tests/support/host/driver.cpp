// Stands in for libcuda, as far as Triton's launcher calls it. It keeps a launch's parameters.
#include <cstdint>
#include <cstring>

extern "C" {

// Whoever launches sets the count and the sizes.
int parameter_count, parameter_bytes[64];
uint64_t parameters[64];

int cuLaunchKernelEx(void*, void*, void** values) {
  for (int i = 0; i < parameter_count; ++i) {
    parameters[i] = 0;
    std::memcpy(parameters + i, values[i], parameter_bytes[i]);
  }
  return 0;
}

int cuPointerGetAttribute(uint64_t* device_address, int, uint64_t address) {
  *device_address = address;
  return 0;
}

#define ANSWERS(name, Type, answer) \
  int name(Type* result) { return *result = answer, 0; }
ANSWERS(cuCtxGetCurrent, intptr_t, 1)
ANSWERS(cuModuleLoadData, intptr_t, 1)
ANSWERS(cuModuleGetFunction, intptr_t, 1)
ANSWERS(cuDeviceGetAttribute, int, 227 * 1024)  // only the shared memory is used
ANSWERS(cuFuncGetAttribute, int, 1024)          // and only the most threads

#define SUCCEEDS(name) \
  int name() { return 0; }
SUCCEEDS(cuCtxGetDevice)
SUCCEEDS(cuCtxGetLimit)
SUCCEEDS(cuCtxSetCurrent)
SUCCEEDS(cuCtxSetLimit)
SUCCEEDS(cuDeviceGet)
SUCCEEDS(cuDeviceGetCount)
SUCCEEDS(cuDevicePrimaryCtxRetain)
SUCCEEDS(cuDriverGetVersion)
SUCCEEDS(cuFuncSetAttribute)
SUCCEEDS(cuFuncSetCacheConfig)
SUCCEEDS(cuGetErrorString)
SUCCEEDS(cuInit)
SUCCEEDS(cuModuleUnload)
SUCCEEDS(cuPointerGetAttributes)
}
