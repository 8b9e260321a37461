// NVML. It needs none of NVIDIA's headers, so a node can see the card from any environment.
// What is not here is missing, as newer calls are from an older driver.
#include <stdio.h>

#include "card.h"

enum { SUCCESS = 0, INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, NOT_FOUND = 6, TOO_SMALL = 7, NOT_LOADED = 9 };
enum { DEGREES = 40 };

typedef struct { uint64_t total, free, used; } Memory;
typedef struct { unsigned gpu, memory; } Rates;
typedef struct { unsigned pid; uint64_t bytes; unsigned instance, compute_instance; } Holder;
typedef struct { unsigned pid; uint64_t moment; unsigned load, memory, encoder, decoder; } Sample;

static unsigned list_users(User *found) {
  unsigned count = 0;
  card_forget_dead();
  for (int at = 0; at < CARD_USERS; at++) {
    if (card->users[at].pid) found[count++] = card->users[at];
    if (card->pretended[at].pid) found[count++] = card->pretended[at];
  }
  return count;
}

int nvmlInit(void) { return card->driver ? SUCCESS : NOT_LOADED; }
int nvmlInit_v2(void) { return nvmlInit(); }
int nvmlInitWithFlags(void) { return nvmlInit(); }
int nvmlShutdown(void) { return SUCCESS; }
const char *nvmlErrorString(int code) { return "NVML error"; }

int nvmlSystemGetCudaDriverVersion(int *version) { *version = card->driver; return SUCCESS; }
int nvmlSystemGetCudaDriverVersion_v2(int *version) { *version = card->driver; return SUCCESS; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 1; return SUCCESS; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, void **gpu) { *gpu = card; return index ? INVALID_ARGUMENT : 0; }
int nvmlDeviceGetHandleByPciBusId_v2(const char *bus, void **gpu) { *gpu = card; return SUCCESS; }
int nvmlDeviceGetUUID(void *gpu, char *text, unsigned size) { snprintf(text, size, CARD_UUID); return SUCCESS; }
int nvmlDeviceGetName(void *gpu, char *text, unsigned size) { snprintf(text, size, CARD_NAME); return SUCCESS; }
int nvmlDeviceGetTemperature(void *gpu, int sensor, unsigned *degrees) { *degrees = DEGREES; return SUCCESS; }
int nvmlDeviceGetMigMode(void) { return NOT_SUPPORTED; }
int nvmlDeviceGetNvLinkRemoteDeviceType(void) { return NOT_SUPPORTED; }
int nvmlDeviceGetNvLinkRemotePciInfo_v2(void) { return NOT_SUPPORTED; }
int nvmlDeviceGetGpuFabricInfoV(void) { return NOT_SUPPORTED; }
int nvmlDeviceGetComputeRunningProcesses(void *gpu, unsigned *count) { *count = 0; return SUCCESS; }
int nvmlDeviceGetMPSComputeRunningProcesses_v3(void *gpu, unsigned *count) { *count = 0; return SUCCESS; }

int nvmlDeviceGetCudaComputeCapability(void *gpu, int *major, int *minor) {
  *major = CARD_MAJOR;
  *minor = CARD_MINOR;
  return SUCCESS;
}

int nvmlDeviceGetMemoryInfo(void *gpu, Memory *memory) {
  card_forget_dead();
  size_t left = card_free_bytes();
  *memory = (Memory){card->total, left, card->total - left};
  return SUCCESS;
}

int nvmlDeviceGetUtilizationRates(void *gpu, Rates *rates) {
  User users[2 * CARD_USERS];
  unsigned load = 0;
  for (unsigned at = list_users(users); at--;) load += users[at].load;
  *rates = (Rates){load < 100 ? load : 100, 0};
  return SUCCESS;
}

int nvmlDeviceGetComputeRunningProcesses_v3(void *gpu, unsigned *count, Holder *holders) {
  User users[2 * CARD_USERS];
  unsigned room = *count, found = *count = list_users(users);
  if (found > room) return TOO_SMALL;
  for (unsigned at = 0; at < found; at++) holders[at] = (Holder){users[at].pid, users[at].bytes};
  return SUCCESS;
}

int nvmlDeviceGetProcessUtilization(void *gpu, Sample *samples, unsigned *count, uint64_t since) {
  User users[2 * CARD_USERS];
  unsigned room = samples ? *count : 0, found = *count = list_users(users);
  if (!found) return NOT_FOUND;
  if (found > room) return TOO_SMALL;
  for (unsigned at = 0; at < found; at++) samples[at] = (Sample){users[at].pid, since, users[at].load};
  return SUCCESS;
}
