// The card, which is one file that all of its processes map. card.py has the same structures.
#pragma once
#include <stddef.h>
#include <stdint.h>

#define CARD_NAME "Hollow GPU"
#define CARD_UUID "GPU-01010101-0101-0101-0101-010101010101"
#define CARD_MAJOR 8
#define CARD_MINOR 6
#define CARD_USERS 64

typedef struct {
  int64_t pid, bytes, load, launches, transfers, waits;
} User;

typedef struct {
  int64_t total, driver, tracing;  // bytes; CUDA's version, or 0 while no driver is loaded; whether launches are named
  User users[CARD_USERS];      // processes that have a context
  User pretended[CARD_USERS];  // what a test wants NVML to report as well
} Card;

extern Card *card;
extern int card_trace;  // an open file, which gets the name of each launch

void card_forget_dead(void);
size_t card_free_bytes(void);
