// The calls of cuBLAS, cuDNN and their kin whose answers are read. build.py writes all the others.
#include <cudnn.h>
#include <stdlib.h>

#include "context.h"

int cublasGetVersion_v2(void *handle, int *version) { *version = 10 * CUDART_VERSION; return 0; }
size_t cublasLtGetVersion(void) { return 10 * CUDART_VERSION; }
int cufftGetVersion(int *version) { *version = 12000; return 0; }
int curandGetVersion(int *version) { *version = 10400; return 0; }
int cusparseGetVersion(void *handle, int *version) { *version = 12600; return 0; }
int cusolverGetProperty(libraryPropertyType which, int *value) { *value = which == MAJOR_VERSION ? 12 : 0; return 0; }

int cublasGetPointerMode_v2(void *handle, int *mode) { *mode = 0; return 0; }
int cublasGetMathMode(void *handle, int *mode) { *mode = 0; return 0; }
int cublasLtMatmulAlgoGetHeuristic(void *handle, void *operation, void *a, void *b, void *c, void *d, void *preference,
                                   int wanted, void *results, int *count) {
  *count = 1;
  return 0;
}

size_t cudnnGetVersion(void) { return CUDNN_VERSION; }
size_t cudnnGetCudartVersion(void) { return CUDART_VERSION; }
const char *cudnnGetErrorString(cudnnStatus_t status) { return "cuDNN error"; }
void cudnnGetLastErrorString(char *text, size_t size) { *text = 0; }
cudnnStatus_t cudnnGetStream(cudnnHandle_t handle, cudaStream_t *stream) { *stream = NULL; return 0; }

cudnnStatus_t cudnnGetProperty(libraryPropertyType which, int *value) {
  *value = which == MAJOR_VERSION ? CUDNN_MAJOR : which == MINOR_VERSION ? CUDNN_MINOR : CUDNN_PATCHLEVEL;
  return 0;
}

// Every graph is accepted, which the real cuDNN does not do, and has one engine with no notes, knobs or workspace.

cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t type, cudnnBackendDescriptor_t *made) {
  *made = context_handle();
  return 0;
}
cudnnStatus_t cudnnBackendDestroyDescriptor(cudnnBackendDescriptor_t made) { free(made); return 0; }

cudnnStatus_t cudnnBackendGetAttribute(cudnnBackendDescriptor_t descriptor, cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t room, int64_t *count, void *values) {
  int is_engine = name == CUDNN_ATTR_ENGINEHEUR_RESULTS || name == CUDNN_ATTR_ENGINECFG_ENGINE;
  if (count) *count = is_engine || type == CUDNN_TYPE_INT64;
  if (room && type == CUDNN_TYPE_INT32) *(int32_t *)values = 0;
  if (room && type == CUDNN_TYPE_INT64) *(int64_t *)values = name == CUDNN_ATTR_OPERATIONGRAPH_ENGINE_GLOBAL_COUNT;
  return 0;
}
