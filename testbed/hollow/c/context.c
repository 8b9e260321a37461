// A process's context: its place on the card, its errors, and the counts of what it has asked for.
#include "context.h"

#include <cuda_runtime_api.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define CONTEXT_BYTES (256l << 20)

User *context_user;
int context_broken;
static __thread int last_error;

int context_fail(int error) { return last_error = error; }

int context_enter(void) {
  if (!context_user) card_forget_dead();
  for (int at = 0; !context_user && at < CARD_USERS; at++) {
    if (!__sync_bool_compare_and_swap(&card->users[at].pid, 0, getpid())) continue;
    context_user = &card->users[at];
    *context_user = (User){getpid(), CONTEXT_BYTES};
  }
  if (!context_user) return context_fail(cudaErrorDevicesUnavailable);
  return context_broken ? context_fail(cudaErrorAssert) : 0;
}

static int count(size_t counter, const char *name) {
  int error = context_enter();
  if (error) return error;
  __sync_fetch_and_add((int64_t *)((char *)context_user + counter), 1);
  if (card->tracing) dprintf(card_trace, "%s\n", name);
  return 0;
}

int context_launch(const char *name) { return count(offsetof(User, launches), name); }
int context_transfer(const char *name) { return count(offsetof(User, transfers), name); }
int context_wait(void) { return count(offsetof(User, waits), "wait"); }
void *context_handle(void) { return calloc(1, 64); }

cudaError_t cudaPeekAtLastError(void) { return context_broken ? cudaErrorAssert : last_error; }

cudaError_t cudaGetLastError(void) {
  cudaError_t error = cudaPeekAtLastError();
  last_error = 0;
  return error;
}

static const struct { cudaError_t code; const char *name, *text; } errors[] = {
#define ERROR(code, text) {code, #code, text}
    ERROR(cudaSuccess, "no error"),
    ERROR(cudaErrorMemoryAllocation, "out of memory"),
    ERROR(cudaErrorAssert, "device-side assert triggered"),
    ERROR(cudaErrorInvalidConfiguration, "invalid configuration argument"),
    ERROR(cudaErrorInvalidDevice, "invalid device ordinal"),
    ERROR(cudaErrorNoDevice, "no CUDA-capable device is detected"),
    ERROR(cudaErrorInvalidValue, "invalid argument"),  // the last stands for all others
};

static size_t known(cudaError_t code) {
  size_t at = 0;
  while (at + 1 < sizeof errors / sizeof *errors && errors[at].code != code) at++;
  return at;
}

const char *cudaGetErrorName(cudaError_t code) { return errors[known(code)].name; }
const char *cudaGetErrorString(cudaError_t code) { return errors[known(code)].text; }
