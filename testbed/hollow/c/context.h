// This process's use of the card. Each function that returns an int gives a CUDA error, or 0.
#pragma once
#include "card.h"

extern User *context_user;  // NULL until it has a context
extern int context_broken;  // as after a failed assertion, which nothing clears

int context_enter(void);
int context_fail(int error);
int context_launch(const char *name);
int context_transfer(const char *name);
int context_wait(void);
void *context_handle(void);  // zeroed room for whatever a stream, an event or a descriptor remembers
