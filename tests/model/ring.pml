/* src/transport/shm/ring.hpp: every frame is read once, in order, with the body that was written.
 *
 * sound: AS_SHIPPED
 * broken: RELAXED_HEADER RELAXED_RELEASE IGNORES_THE_SKIP */

#define FRAMES 5
#define SLOTS 2
#define LINES 3 /* Of the data ring. A body takes 0 (it is in its slot), 1 or 2. */

#define SLOTS_READ 0
#define LINES_READ 1
#define HEADER (2 + frames % SLOTS)
#define SLOT_BODY (2 + SLOTS + frames % SLOTS)
#define LINE(position) (2 + 2 * SLOTS + (position) % LINES)
#define WORDS (2 + 2 * SLOTS + LINES)
#define THREADS 2
#include "memory.pml"

/* The sequence number wraps within the run. */
#define sequence ((frames + 1) % 4)
#define start (lines + (lines % LINES + size > LINES) * (LINES - lines % LINES))
#ifdef IGNORES_THE_SKIP
#define has_room (frames - slots_read < SLOTS && (size == 0 || lines + size - lines_read <= LINES))
#else
#define has_room (frames - slots_read < SLOTS && (size == 0 || start + size - lines_read <= LINES))
#endif

#ifdef RELAXED_HEADER
#define HEADER_ORDER RELAXED
#else
#define HEADER_ORDER RELEASE
#endif

active proctype writer() {
  byte thread = 0, frames, lines, slots_read, lines_read, size;
  do
  :: frames == FRAMES -> break
  :: else ->
    select (size : 0 .. 2);
    /* A body takes at most a quarter of a real ring, so an empty one always has room. */
    size = (start + size - lines > LINES -> 1 : size);
    do
    :: has_room -> break
    :: else -> load(SLOTS_READ, slots_read); load(LINES_READ, lines_read)
    od;
    if
    :: size == 0 -> store(SLOT_BODY, frames + 1, RELAXED)
    :: size == 1 -> store(LINE(start), frames + 1, RELAXED)
    :: size == 2 -> store(LINE(start), frames + 1, RELAXED); store(LINE(start + 1), frames + 1, RELAXED)
    fi;
    store(HEADER, 4 * size + sequence, HEADER_ORDER);
    d_step { lines = start + size; frames++ }
  od
}

inline release() {
  store(LINES_READ, start + size, RELEASE);
  store(SLOTS_READ, frames + 1, RELEASE)
}

inline read(at) {
  load(at, seen);
  assert(seen == frames + 1)
}

active proctype reader() {
  byte thread = 1, frames, lines, size, seen;
  do
  :: frames == FRAMES -> break
  :: else ->
    load(HEADER, seen);
    if
    :: seen % 4 == sequence ->
      size = seen / 4;
#ifdef RELAXED_RELEASE
      /* Store buffers cannot show a store passing older loads, so the model moves it itself. */
      release();
#endif
      if
      :: size == 0 -> read(SLOT_BODY)
      :: size == 1 -> read(LINE(start))
      :: size == 2 -> read(LINE(start)); read(LINE(start + 1))
      fi;
#ifndef RELAXED_RELEASE
      release();
#endif
      d_step { lines = start + size; frames++ }
    :: else
    fi
  od
}
