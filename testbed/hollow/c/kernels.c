// Kernels, which do nothing but have their launch checked and counted.
#include <cuda_runtime_api.h>
#include <string.h>

#include "context.h"

#define SLOTS (1 << 19)  // several times as many kernels as PyTorch and CuPy register

static struct { const void *function; const char *name; } registered[SLOTS];

static size_t slot_of(const void *function) {
  size_t at = (size_t)function / 16 % SLOTS;
  while (registered[at].function && registered[at].function != function) at = (at + 1) % SLOTS;
  return at;
}

static int launch(const char *name, dim3 grid, dim3 block) {
  size_t threads = (size_t)block.x * block.y * block.z;
  int grid_fits = grid.x && grid.y && grid.z && grid.y <= 65535 && grid.z <= 65535;
  if (!grid_fits || !threads || threads > 1024) return context_fail(cudaErrorInvalidConfiguration);
  return context_launch(name ?: "kernel");
}

cudaError_t cudaLaunchKernel(const void *function, dim3 grid, dim3 block, void **arguments, size_t shared,
                             cudaStream_t stream) {
  return launch(registered[slot_of(function)].name, grid, block);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *config, const void *function, void **arguments) {
  return launch(registered[slot_of(function)].name, config->gridDim, config->blockDim);
}

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *found, const void *function) {
  int version = 10 * CARD_MAJOR + CARD_MINOR;
  *found = (struct cudaFuncAttributes){
      .maxThreadsPerBlock = 1024, .numRegs = 32, .ptxVersion = version, .binaryVersion = version};
  return 0;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, const void *function, int threads,
                                                          size_t shared) {
  *blocks = 2;
  return 0;
}
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks, const void *function, int threads,
                                                                   size_t shared, unsigned flags) {
  return cudaOccupancyMaxActiveBlocksPerMultiprocessor(blocks, function, threads, shared);
}

// What nvcc's generated code calls.

static __thread cudaLaunchConfig_t pushed;

void **__cudaRegisterFatBinary(void *binary) { return context_handle(); }

void __cudaRegisterFunction(void **binary, const char *function, char *on_device, const char *name) {
  size_t at = slot_of(function);
  registered[at].function = function;
  registered[at].name = name;
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, cudaStream_t stream) {
  pushed = (cudaLaunchConfig_t){grid, block, shared, stream};
  return 0;
}

int __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared, cudaStream_t *stream) {
  *grid = pushed.gridDim;
  *block = pushed.blockDim;
  *shared = pushed.dynamicSmemBytes;
  *stream = pushed.stream;
  return 0;
}

int __cudaGetKernel(const void **kernel, const void *function) { *kernel = function; return 0; }
int __cudaLaunchKernel(const void *kernel, dim3 grid, dim3 block) {
  return launch(registered[slot_of(kernel)].name, grid, block);
}

// The driver's, for kernels that NVRTC has compiled. A function's handle is its name.

int cuModuleLoad(void **module) { *module = context_handle(); return 0; }
int cuModuleLoadData(void **module) { return cuModuleLoad(module); }
int cuModuleLoadDataEx(void **module) { return cuModuleLoad(module); }
int cuModuleGetFunction(char **function, void *module, const char *name) { *function = strdup(name); return 0; }
int cuFuncGetAttribute(int *value, int which) { *value = which ? 0 : 1024; return 0; }  // 0 asks for the most threads

int cuLaunchKernel(const char *function, unsigned x, unsigned y, unsigned z, unsigned i, unsigned j, unsigned k) {
  return launch(function, (dim3){x, y, z}, (dim3){i, j, k});
}
