/* src/transport/shm/shm_channel.cpp and shm_link.cpp: a reader never sleeps for ever on news that was published.
 * A lost wake-up shows as a state in which no process can move.
 *
 * The news is a frame, or with ROOM the room in a full ring, for which only an expectant peer is woken. An item
 * of room stands for what a reader announces at once: all that one poll frees, or up to 16 slots that it frees singly.
 *
 * sound: AS_SHIPPED ROOM
 * broken: NO_WRITER_FENCE NO_READER_FENCE NO_LAST_LOOK_AT_THE_DOORBELL */

#define ITEMS 3

#define NEWS 0
#define ATTENTION 1
#define EXPECTANT 2
#define BELL 3
#define SUMMARY 4
#define ASLEEP 5
#define WORDS 6
#define THREADS 2
#include "memory.pml"

#define COLD 0
#define WARY 1

bool socket_readable;

inline notify() {
#ifndef NO_WRITER_FENCE
  fence();
#endif
  load(ATTENTION, seen);
#ifdef ROOM
  if
  :: seen == COLD -> load(EXPECTANT, seen); seen = (seen -> COLD : WARY)
  :: else
  fi;
#endif
  if
  :: seen == COLD ->
    d_step { own.count == 0; seen = memory[ATTENTION]; memory[ATTENTION] = (seen == COLD -> WARY : seen) }
  :: else
  fi;
  if
  :: seen == COLD ->
    set(BELL);
    set(SUMMARY);
    load(ASLEEP, seen);
    if
    :: seen -> socket_readable = true
    :: else
    fi
  :: else
  fi
}

active proctype writer() {
  byte thread = 0, published, seen;
  do
  :: published == ITEMS -> break
  :: else ->
    published++;
    store(NEWS, published, RELEASE);
    notify()
  od
}

inline look_away() {
  if
  :: hot ->
#ifdef ROOM
    store(EXPECTANT, 1, RELAXED);
#endif
    store(ATTENTION, COLD, RELEASE)
  :: else
  fi;
#ifndef NO_READER_FENCE
  fence()
#endif
}

inline look_back() {
  if
  :: hot -> store(ATTENTION, WARY, RELAXED)
  :: else
  fi
}

inline has_work() {
  load(NEWS, seen);
  seen = hot && seen > taken
}

inline poll() {
  load(SUMMARY, seen);
  if
  :: seen ->
    exchange(SUMMARY, 0, seen);
    exchange(BELL, 0, seen);
    if
    :: seen && !hot -> hot = true; look_back()
    :: else
    fi
  :: else
  fi;
  has_work();
  if
  :: seen -> taken++
  :: else
  fi
}

inline sweep() {
  look_away();
  has_work();
  hot = seen;
  look_back()
}

inline sleep() {
  store(ASLEEP, 1, RELEASE);
  fence();
  look_away();
#ifdef NO_LAST_LOOK_AT_THE_DOORBELL
  seen = 0;
#else
  load(SUMMARY, seen);
#endif
  if
  :: !seen -> has_work()
  :: else
  fi;
  if
  :: !seen -> d_step { socket_readable; socket_readable = false }
  :: else
  fi;
  store(ASLEEP, 0, RELAXED);
  look_back()
}

active proctype reader() {
  byte thread = 1, taken, seen;
  bool hot = true;
  look_back();
  do
  :: taken == ITEMS -> break
  :: taken < ITEMS -> poll()
  :: taken < ITEMS -> sleep()
#ifndef ROOM
  /* A channel that waits for room is never idle, so it stays hot. */
  :: taken < ITEMS && hot -> sweep()
#endif
  od
}
