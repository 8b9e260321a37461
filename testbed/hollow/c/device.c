// What the runtime and the driver say of the device. The figures are those of a GeForce RTX 3060.
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "context.h"

static const struct cudaDeviceProp facts = {
    .name = CARD_NAME,
    .uuid = {{1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1}},
    .major = CARD_MAJOR, .minor = CARD_MINOR, .pciBusID = 1,
    .multiProcessorCount = 28, .warpSize = 32,
    .maxThreadsPerBlock = 1024, .maxThreadsPerMultiProcessor = 1536, .maxBlocksPerMultiProcessor = 16,
    .maxThreadsDim = {1024, 1024, 64}, .maxGridSize = {2147483647, 65535, 65535},
    .regsPerBlock = 65536, .regsPerMultiprocessor = 65536,
    .sharedMemPerBlock = 48 << 10, .sharedMemPerBlockOptin = 99 << 10, .sharedMemPerMultiprocessor = 100 << 10,
    .totalConstMem = 64 << 10, .l2CacheSize = 2304 << 10, .memoryBusWidth = 192, .textureAlignment = 512,
    .unifiedAddressing = 1, .cooperativeLaunch = 1,
};

static int attribute(enum cudaDeviceAttr which) {
  switch (which) {
    case cudaDevAttrComputeCapabilityMajor: return facts.major;
    case cudaDevAttrComputeCapabilityMinor: return facts.minor;
    case cudaDevAttrMultiProcessorCount: return facts.multiProcessorCount;
    case cudaDevAttrWarpSize: return facts.warpSize;
    case cudaDevAttrMaxThreadsPerBlock: return facts.maxThreadsPerBlock;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return facts.maxThreadsPerMultiProcessor;
    case cudaDevAttrMaxBlockDimX ... cudaDevAttrMaxBlockDimZ: return facts.maxThreadsDim[which - cudaDevAttrMaxBlockDimX];
    case cudaDevAttrMaxGridDimX ... cudaDevAttrMaxGridDimZ: return facts.maxGridSize[which - cudaDevAttrMaxGridDimX];
    case cudaDevAttrMaxRegistersPerBlock: return facts.regsPerBlock;
    case cudaDevAttrMaxSharedMemoryPerBlock: return facts.sharedMemPerBlock;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return facts.sharedMemPerBlockOptin;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return facts.sharedMemPerMultiprocessor;
    case cudaDevAttrUnifiedAddressing: return facts.unifiedAddressing;
    case cudaDevAttrClockRate: return 1777000;
    case cudaDevAttrMemoryClockRate: return 7501000;
    default: return 0;
  }
}

static int is_visible(void) {
  const char *chosen = getenv("CUDA_VISIBLE_DEVICES");
  return !chosen || chosen[0] == '0' || (chosen[0] && !strncmp(chosen, CARD_UUID, strlen(chosen)));
}

cudaError_t cudaGetDeviceCount(int *count) { return (*count = is_visible()) ? 0 : context_fail(cudaErrorNoDevice); }
cudaError_t cudaGetDevice(int *device) { *device = 0; return 0; }
cudaError_t cudaSetDevice(int device) { return device ? context_fail(cudaErrorInvalidDevice) : context_enter(); }
cudaError_t cudaDriverGetVersion(int *version) { *version = card->driver; return 0; }
cudaError_t cudaRuntimeGetVersion(int *version) { *version = CUDART_VERSION; return 0; }
cudaError_t cudaDeviceGetPCIBusId(char *id, int size, int device) { snprintf(id, size, "0000:01:00.0"); return 0; }
cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) { *least = 0; *greatest = -5; return 0; }

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr which, int device) {
  *value = attribute(which);
  return 0;
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *found, int device) {
  *found = facts;
  found->totalGlobalMem = card->total;
  return 0;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                             unsigned long long flags, enum cudaDriverEntryPointQueryResult *status) {
  *function = dlsym(dlopen("libcuda.so.1", RTLD_NOW), name);
  if (status) *status = *function ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
  return 0;
}

#if CUDART_VERSION < 13000
cudaError_t cudaGetDriverEntryPoint(const char *name, void **function, unsigned long long flags,
                                    enum cudaDriverEntryPointQueryResult *status) {
  return cudaGetDriverEntryPointByVersion(name, function, CUDART_VERSION, flags, status);
}
#endif

// The driver numbers its attributes as the runtime does. There is one context, and its handle is the card.

int cuDriverGetVersion(int *version) { return cudaDriverGetVersion(version); }
int cuGetProcAddress_v2(const char *name, void **function, int version, unsigned long long flags, void *status) {
  return cudaGetDriverEntryPointByVersion(name, function, version, flags, status);
}

int cuDeviceGet(int *device, int index) { *device = 0; return 0; }
int cuDeviceGetCount(int *count) { *count = is_visible(); return 0; }
int cuDeviceGetAttribute(int *value, int which, int device) { *value = attribute(which); return 0; }
int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *on) { *flags = 0; *on = !!context_user; return 0; }
int cuDevicePrimaryCtxRetain(void **context, int device) { *context = card; return 0; }
int cuCtxGetCurrent(void **context) { *context = card; return 0; }
int cuCtxGetDevice(int *device) { *device = 0; return 0; }
int cuGetErrorName(int code, const char **text) { *text = cudaGetErrorName(code); return 0; }
int cuGetErrorString(int code, const char **text) { *text = cudaGetErrorString(code); return 0; }

// So a real runtime that is linked into some library gives up, and does not follow a table that is not there.
int cuGetExportTable(void) { return cudaErrorNotSupported; }
