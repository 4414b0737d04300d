// Moves 8-byte messages between two endpoints on one thread, so that c_fast_path_test.py can count what each
// call costs.
//
// usage: c_fast_path WINDOW MESSAGES [requests]
#include <sennit/sennit.h>
#include <stdio.h>
#include <stdlib.h>

enum { MOST_IN_FLIGHT = 64 };

static void check(sennit_status status) {
  if (status == SENNIT_OK) return;
  fprintf(stderr, "%s: %s\n", sennit_status_text(status), sennit_last_error());
  exit(1);
}

static void poll_both(sennit_endpoint* sender, sennit_endpoint* receiver) {
  sennit_progress(receiver);
  sennit_progress(sender);
}

static sennit_peer* meet(sennit_endpoint* from, sennit_endpoint* to, sennit_request* holder) {
  holder->struct_size = sizeof *holder;
  check(sennit_connect(from, sennit_address(to), SENNIT_FOREVER, holder));
  while (sennit_test(holder) == SENNIT_PENDING) poll_both(from, to);
  check(holder->status);
  return holder->peer;
}

int main(int count, char** arguments) {
  static sennit_request holders[2];
  static sennit_request send = SENNIT_REQUEST_INIT;
  static sennit_request receives[MOST_IN_FLIGHT];
  const long window = count >= 3 ? atol(arguments[1]) : 0;
  if (window < 1 || window > MOST_IN_FLIGHT) return 2;
  const sennit_options options = {.struct_size = sizeof options, .flags = SENNIT_MANUAL_PROGRESS};
  sennit_endpoint* sender = NULL;
  sennit_endpoint* receiver = NULL;
  check(sennit_open(&options, &sender));
  check(sennit_open(&options, &receiver));
  sennit_peer* to = meet(sender, receiver, &holders[0]);
  sennit_peer* from = meet(receiver, sender, &holders[1]);
  for (long i = 0; i < window; ++i) receives[i].struct_size = sizeof receives[i];

  uint64_t sent = 0;
  uint64_t got[MOST_IN_FLIGHT];
  while (sent < (uint64_t)atol(arguments[2])) {
    for (long i = 0; i < window; ++i) check(sennit_recv(receiver, from, &got[i], 8, 1, 0, &receives[i]));
    for (long i = 0; i < window; ++i, ++sent) {
      if (count > 3) {
        check(sennit_send(sender, to, &sent, 8, 1, &send));
        while (sennit_test(&send) == SENNIT_PENDING) poll_both(sender, receiver);
        continue;
      }
      sennit_status status = SENNIT_OK;
      // The sender needs a poll now and then, for its credit.
      while ((status = sennit_try_send(sender, to, &sent, 8, 1)) == SENNIT_AGAIN) poll_both(sender, receiver);
      check(status);
    }
    for (long i = 0; i < window; ++i) check(sennit_wait(&receives[i], SENNIT_FOREVER));
    if (got[window - 1] != sent - 1) return 1;
  }
  sennit_close(sender);
  sennit_close(receiver);
  return 0;
}
