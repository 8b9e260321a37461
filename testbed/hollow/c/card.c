// Opens the card, and keeps its list of users.
#include "card.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

Card *card;
int card_trace = -1;

// Called as Python starts. A worker's sandbox would refuse these files later.
int card_open(const char *state, const char *trace) {
  int file = open(state, O_RDWR | O_CLOEXEC);
  card = mmap(NULL, sizeof(Card), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  close(file);
  card_trace = open(trace, O_WRONLY | O_APPEND | O_CLOEXEC);
  return card != MAP_FAILED && card_trace >= 0;
}

// A confined worker may not signal another process, but may ask whether its files exist.
void card_forget_dead(void) {
  for (int at = 0; at < CARD_USERS; at++) {
    User *user = &card->users[at];
    int64_t pid = user->pid;
    char path[40];
    snprintf(path, sizeof path, "/proc/%ld/exe", pid);
    if (pid && access(path, F_OK) && errno == ENOENT) __sync_bool_compare_and_swap(&user->pid, pid, 0);
  }
}

size_t card_free_bytes(void) {
  int64_t left = card->total;
  for (int at = 0; at < CARD_USERS; at++) {
    if (card->users[at].pid) left -= card->users[at].bytes;
    if (card->pretended[at].pid) left -= card->pretended[at].bytes;
  }
  return left > 0 ? left : 0;
}
