/* src/runtime/biased_lock.hpp: one thread at a time is inside, and it sees all that the last one wrote.
 * The program enters three times while two other threads visit. With SHARE, a visitor may share the gate.
 *
 * sound: AS_SHIPPED SHARE
 * broken: NO_THREAD_FENCE RELAXED_LEAVE RELAXED_END_OF_VISIT */

#define INSIDE 0
#define BARRED 1
#define MUTEX 2
#define SHARED 3
#define STATE 4
#define WORDS 5
#define THREADS 3
#include "memory.pml"

#ifdef RELAXED_LEAVE
#define LEAVE_ORDER RELAXED
#else
#define LEAVE_ORDER RELEASE
#endif
#ifdef RELAXED_END_OF_VISIT
#define END_ORDER RELAXED
#else
#define END_ORDER RELEASE
#endif

byte present, changes;

inline lock() {
  d_step { own.count == 0 && memory[MUTEX] == 0; memory[MUTEX] = 1 }
}

inline unlock() { store(MUTEX, 0, RELEASE) }

inline work() {
  present++;
  load(STATE, seen);
  assert(present == 1 && seen == changes);
  changes++;
  store(STATE, changes, RELAXED);
  present--
}

active proctype program() {
  byte thread = 0, calls, seen;
  bool locked;
  for (calls : 1 .. 3) {
    store(INSIDE, 1, RELAXED);
    load(BARRED, locked);
    if
    :: locked -> store(INSIDE, 0, RELEASE); lock()
    :: else
    fi;
    work();
    store(INSIDE, 0, LEAVE_ORDER);
    if
    :: locked -> unlock()
    :: else
    fi
  }
}

active [2] proctype visitor() {
  byte thread = _pid - THREADS, seen;
  lock();
  load(SHARED, seen);
  if
  :: !seen ->
    store(BARRED, 1, RELEASE);
    fence();
#ifndef NO_THREAD_FENCE
    fence_also(0);
#endif
    memory[INSIDE] == 0
  :: else
  fi;
  work();
#ifdef SHARE
  if
  :: store(SHARED, 1, RELAXED)
  :: skip
  fi;
#endif
  load(SHARED, seen);
  store(BARRED, seen, END_ORDER);
  unlock()
}
