// Streams and events. All work is finished as soon as it is given, and nothing is ever being captured.
#include <cuda_runtime_api.h>
#include <stdlib.h>
#include <time.h>

#include "context.h"

static int create(void *handle) {
  *(void **)handle = context_handle();
  return context_enter();
}

cudaError_t cudaDeviceSynchronize(void) { return context_wait(); }
cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return context_wait(); }
cudaError_t cudaStreamQuery(cudaStream_t stream) { return context_enter(); }
cudaError_t cudaStreamCreate(cudaStream_t *stream) { return create(stream); }
cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned flags) { return create(stream); }
cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int priority) { return create(stream); }

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status) {
  *status = cudaStreamCaptureStatusNone;
  return 0;
}

// Its later arguments differ between versions, and mean nothing unless a stream is being captured.
int capture_info(cudaStream_t stream, enum cudaStreamCaptureStatus *status) {
  return cudaStreamIsCapturing(stream, status);
}
__asm__(".globl cudaStreamGetCaptureInfo, cudaStreamGetCaptureInfo_v2\n"
        ".set cudaStreamGetCaptureInfo, capture_info\n"
        ".set cudaStreamGetCaptureInfo_v2, capture_info");

cudaError_t cudaEventCreate(cudaEvent_t *event) { return create(event); }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) { return create(event); }
cudaError_t cudaEventDestroy(cudaEvent_t event) { free(event); return 0; }
cudaError_t cudaEventQuery(cudaEvent_t event) { return context_enter(); }
cudaError_t cudaEventSynchronize(cudaEvent_t event) { return context_enter(); }

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  *(double *)event = now.tv_sec * 1e3 + now.tv_nsec / 1e6;
  return context_enter();
}
cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t start, cudaEvent_t end) {
  *milliseconds = *(double *)end - *(double *)start;
  return context_enter();
}
