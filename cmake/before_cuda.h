#pragma once

// nvcc 13.0 declares rsqrt, and from version 2.42 so does glibc, with another exception
// specification. Read before CUDA's headers, this gives glibc's another name.

#ifdef __CUDACC__
#include <features.h>
#if __GLIBC_PREREQ(2, 42)
#define rsqrt(x) glibc_rsqrt(x)
#define rsqrtf(x) glibc_rsqrtf(x)
#include <math.h>
#undef rsqrt
#undef rsqrtf
#endif
#endif
