/* A libcuda that runs nothing, so that Triton's real compiler and launcher work with no GPU.
 * It refuses the launches and tensor maps that NVIDIA's Driver API manual says the real one does.
 */
#include <cuda.h> /* Triton's copy */
#include <stdint.h>

#define REQUIRE(condition) if (!(condition)) return CUDA_ERROR_INVALID_VALUE
#define GIVES(result, value) { *(result) = (value); return CUDA_SUCCESS; }
#define DOES_NOTHING { return CUDA_SUCCESS; }

enum { MAX_THREADS = 1024, HANDLE = 1 };

/* `launch_on_stub.py` sets the first, and reads the second. */
int shared_bytes, launches;

CUresult cuLaunchKernelEx(const CUlaunchConfig *launch, CUfunction, void **, void **) {
  REQUIRE(launch->gridDimX && launch->gridDimX <= INT32_MAX);
  REQUIRE(launch->gridDimY && launch->gridDimY <= UINT16_MAX);
  REQUIRE(launch->gridDimZ && launch->gridDimZ <= UINT16_MAX);
  REQUIRE(launch->blockDimX * launch->blockDimY * launch->blockDimZ <= MAX_THREADS);
  REQUIRE(launch->sharedMemBytes <= (unsigned)shared_bytes);
  launches++;
  return CUDA_SUCCESS;
}

CUresult cuTensorMapEncodeTiled(CUtensorMap *, CUtensorMapDataType, cuuint32_t rank, void *address,
                                const cuuint64_t *sizes, const cuuint64_t *strides,
                                const cuuint32_t *box, const cuuint32_t *, CUtensorMapInterleave,
                                CUtensorMapSwizzle, CUtensorMapL2promotion,
                                CUtensorMapFloatOOBfill) {
  REQUIRE((uintptr_t)address % 16 == 0);
  for (unsigned axis = 0; axis < rank; axis++) {
    REQUIRE(sizes[axis] && sizes[axis] <= 1ull << 32 && box[axis] && box[axis] <= 256);
    REQUIRE(axis + 1 == rank || (strides[axis] % 16 == 0 && strides[axis] < 1ull << 40));
  }
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice) {
  switch (attribute) {
  case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN:
  case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR: GIVES(value, shared_bytes)
  case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK: GIVES(value, 65536)
  case CU_DEVICE_ATTRIBUTE_WARP_SIZE: GIVES(value, 32)
  default: GIVES(value, 1)
  }
}

/* Every address counts as one on device 0. */
CUresult cuPointerGetAttribute(void *value, CUpointer_attribute attribute, CUdeviceptr address) {
  switch (attribute) {
  case CU_POINTER_ATTRIBUTE_DEVICE_POINTER: GIVES((CUdeviceptr *)value, address)
  case CU_POINTER_ATTRIBUTE_MEMORY_TYPE: GIVES((unsigned *)value, CU_MEMORYTYPE_DEVICE)
  case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL: GIVES((int *)value, 0)
  default: return CUDA_ERROR_INVALID_VALUE;
  }
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute *attributes, void **values,
                                CUdeviceptr address) {
  for (unsigned i = 0; i < count; i++)
    REQUIRE(cuPointerGetAttribute(values[i], attributes[i], address) == CUDA_SUCCESS);
  return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction)
  GIVES(value, attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? MAX_THREADS : 0)
CUresult cuCtxGetCurrent(CUcontext *context) GIVES(context, (CUcontext)HANDLE)
CUresult cuCtxGetDevice(CUdevice *device) GIVES(device, 0)
CUresult cuCtxGetLimit(size_t *limit, CUlimit) GIVES(limit, 0)
CUresult cuDeviceGet(CUdevice *device, int) GIVES(device, 0)
CUresult cuDeviceGetCount(int *count) GIVES(count, 1)
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice) GIVES(context, (CUcontext)HANDLE)
CUresult cuDriverGetVersion(int *version) GIVES(version, CUDA_VERSION)
CUresult cuGetErrorString(CUresult, const char **text) GIVES(text, "refused by the stub driver")
CUresult cuModuleGetFunction(CUfunction *found, CUmodule, const char *)
  GIVES(found, (CUfunction)HANDLE)
CUresult cuModuleLoadData(CUmodule *module, const void *) GIVES(module, (CUmodule)HANDLE)
CUresult cuStreamIsCapturing(CUstream, CUstreamCaptureStatus *status)
  GIVES(status, CU_STREAM_CAPTURE_STATUS_NONE)
CUresult cuCtxSetCurrent(CUcontext) DOES_NOTHING
CUresult cuCtxSetLimit(CUlimit, size_t) DOES_NOTHING
CUresult cuFuncSetAttribute(CUfunction, CUfunction_attribute, int) DOES_NOTHING
CUresult cuFuncSetCacheConfig(CUfunction, CUfunc_cache) DOES_NOTHING
CUresult cuInit(unsigned) DOES_NOTHING
CUresult cuModuleUnload(CUmodule) DOES_NOTHING
