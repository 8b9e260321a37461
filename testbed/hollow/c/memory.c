// Device memory. Its addresses cannot be read, so host code that follows one crashes as it would on a GPU.
//
// The bytes lie SPAN further on, where only copies and fills reach them. No address is used twice, so new memory holds
// zeros. The page before a block holds the block's size.
#include <cuda_runtime_api.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "context.h"

#define SPAN (1ul << 41)
#define PAGE 4096ul
#define WHOLE_PAGES(size) (((size) + PAGE - 1) / PAGE * PAGE)

static const char FAULT[] = "device-side assert";  // uploading just these bytes breaks the context

static char *addresses;
static size_t handed_out;

static void reserve(void) {
  int anonymous = MAP_ANONYMOUS | MAP_NORESERVE;
  addresses = mmap(NULL, 2 * SPAN, PROT_NONE, anonymous | MAP_PRIVATE, -1, 0);
  // Shared, since a worker's cap on its main memory counts private mappings whole.
  mmap(addresses + SPAN, SPAN, PROT_READ | PROT_WRITE, anonymous | MAP_SHARED | MAP_FIXED, -1, 0);
}

static int on_device(const void *address) { return addresses && (size_t)((char *)address - addresses) < SPAN; }
static char *bytes_at(const void *address) { return (char *)address + (on_device(address) ? SPAN : 0); }

cudaError_t cudaMalloc(void **address, size_t size) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, reserve);
  int error = context_enter();
  *address = NULL;
  if (error || !size) return error;
  if (size > card_free_bytes()) card_forget_dead();
  if (size > card_free_bytes() || handed_out + size + 2 * PAGE > SPAN) return context_fail(cudaErrorMemoryAllocation);
  size = WHOLE_PAGES(size);
  char *header = addresses + __sync_fetch_and_add(&handed_out, PAGE + size);
  *(size_t *)bytes_at(header) = size;
  __sync_fetch_and_add(&context_user->bytes, size);
  *address = header + PAGE;
  return 0;
}

cudaError_t cudaFree(void *address) {
  if (address) {
    size_t *header = (size_t *)(bytes_at(address) - PAGE);
    __sync_fetch_and_sub(&context_user->bytes, *header);
    madvise(header, PAGE + *header, MADV_REMOVE);
  }
  return context_enter();
}

cudaError_t cudaMemGetInfo(size_t *free, size_t *total) {
  int error = context_enter();
  card_forget_dead();
  *free = card_free_bytes();
  *total = card->total;
  return error;
}

cudaError_t cudaHostAlloc(void **address, size_t size, unsigned flags) {
  return posix_memalign(address, PAGE, size) ? context_fail(cudaErrorMemoryAllocation) : 0;
}
cudaError_t cudaMallocHost(void **address, size_t size) { return cudaHostAlloc(address, size, 0); }
cudaError_t cudaFreeHost(void *address) { free(address); return 0; }

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *found, const void *address) {
  enum cudaMemoryType type = on_device(address) ? cudaMemoryTypeDevice : cudaMemoryTypeUnregistered;
  *found = (struct cudaPointerAttributes){.type = type, .devicePointer = (void *)address};
  return 0;
}

static int count_copy(const void *to, const void *from) {
  if (on_device(to) && on_device(from)) return context_launch("copy");
  return context_transfer(on_device(to) ? "upload" : "download");
}

// Whole pages of zeros are dropped, so that gigabytes of them take no main memory.
static void fill(char *bytes, int value, size_t size) {
  size_t head = WHOLE_PAGES((size_t)bytes) - (size_t)bytes, pages = size > head ? (size - head) / PAGE * PAGE : 0;
  if (value || !pages) {
    memset(bytes, value, size);
    return;
  }
  memset(bytes, 0, head);
  madvise(bytes + head, pages, MADV_REMOVE);
  memset(bytes + head + pages, 0, size - head - pages);
}

// Reading a page that was never written would make it, so a large copy passes over those.
static void copy_within_device(char *to, char *from, size_t size) {
  enum { STEP = 256 };
  for (size_t done = 0, part; done < size; done += part) {
    unsigned char resident[STEP + 1] = {0}, nothing[STEP + 1] = {0};
    size_t lead = (size_t)(from + done) % PAGE;
    part = size - done < STEP * PAGE ? size - done : STEP * PAGE;
    if (!mincore(from + done - lead, lead + part, resident) && !memcmp(resident, nothing, sizeof nothing))
      fill(to + done, 0, part);
    else
      memmove(to + done, from + done, part);
  }
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t size, enum cudaMemcpyKind kind, cudaStream_t stream) {
  int error = count_copy(to, from);
  if (error) return error;
  if (!on_device(from) && size == strlen(FAULT) && !memcmp(from, FAULT, size)) context_broken = 1;
  if (on_device(to) && on_device(from))
    copy_within_device(bytes_at(to), bytes_at(from), size);
  else
    memmove(bytes_at(to), bytes_at(from), size);
  return 0;
}

cudaError_t cudaMemcpy(void *to, const void *from, size_t size, enum cudaMemcpyKind kind) {
  return cudaMemcpyAsync(to, from, size, kind, NULL) ?: context_wait();
}

cudaError_t cudaMemcpy2DAsync(void *to, size_t to_pitch, const void *from, size_t from_pitch, size_t width,
                              size_t height, enum cudaMemcpyKind kind, cudaStream_t stream) {
  for (size_t row = 0; row < height; row++)
    memmove(bytes_at(to) + row * to_pitch, bytes_at(from) + row * from_pitch, width);
  return count_copy(to, from);
}

cudaError_t cudaMemsetAsync(void *to, int value, size_t size, cudaStream_t stream) {
  fill(bytes_at(to), value, size);
  return context_launch("memset");
}
cudaError_t cudaMemset(void *to, int value, size_t size) { return cudaMemsetAsync(to, value, size, NULL); }
