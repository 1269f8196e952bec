#include "cpu/base/narrow.h"

#if defined(__AVX512F__)
#include <cpuid.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

namespace pdconv::cpu {

bool multiplies_pairs() {
#if defined(__AVX512F__)
  // Intel's processors multiply pairs no faster than fp32.
  static const bool found = [] {
    unsigned a, b, c, d;
    return __builtin_cpu_is("amd") && __get_cpuid_count(7, 1, &a, &b, &c, &d) && (a >> 5 & 1);
  }();
  return found;
#elif defined(__aarch64__)
  return getauxval(AT_HWCAP2) >> 14 & 1;  // HWCAP2_BF16, which older headers lack
#else
  return false;
#endif
}

bool multiplies_quads() {
#if defined(__AVX512F__)
  return __builtin_cpu_supports("avx512vnni");
#elif defined(__aarch64__)
  return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#else
  return PDCONV_QUADS;
#endif
}

}  // namespace pdconv::cpu
