/* Shared memory behind one store buffer for each thread. A model defines THREADS and WORDS first.
 *
 * A buffered store reaches memory at any later time and in any order, except that it never passes an older
 * store to its own word, and a release store passes no older store at all. Loads happen in program order. */

#define DEPTH 4
#define RELAXED 0
#define RELEASE 1

typedef Buffer {
  byte count;
  byte word[DEPTH];
  byte value[DEPTH];
  bit order[DEPTH]
}

Buffer buffers[THREADS];
byte memory[WORDS];
hidden byte k;

#define own buffers[thread]

inline store(at, what, how) {
  d_step {
    own.count < DEPTH;
    own.word[own.count] = at;
    own.value[own.count] = what;
    own.order[own.count] = how;
    own.count++
  }
}

inline load(at, into) {
  d_step {
    into = memory[at];
    for (k : 1 .. own.count) {
      into = (own.word[k - 1] == at -> own.value[k - 1] : into)
    }
    skip
  }
}

inline fence() { own.count == 0 }

/* membarrier: the other thread passes through a fence at some moment of the call. */
inline fence_also(other) {
  fence();
  buffers[other].count == 0
}

/* Read-modify-write instructions are sequentially consistent. */
inline exchange(at, what, into) {
  d_step { own.count == 0; into = memory[at]; memory[at] = what }
}

inline set(at) {
  d_step { own.count == 0; memory[at] = 1 }
}

#define passes(n, older) (older >= n || own.word[older] != own.word[n])
#define may_leave(n) \
  (n < own.count && (n == 0 || own.order[n] == RELAXED) && passes(n, 0) && passes(n, 1) && passes(n, 2))

inline leave_buffer(n) {
  d_step {
    may_leave(n);
    memory[own.word[n]] = own.value[n];
    own.count--;
    for (k : n + 1 .. own.count) {
      own.word[k - 1] = own.word[k];
      own.value[k - 1] = own.value[k];
      own.order[k - 1] = own.order[k]
    }
    own.word[own.count] = 0;
    own.value[own.count] = 0;
    own.order[own.count] = 0
  }
}

active [THREADS] proctype drain() {
  byte thread = _pid;
end:
  do
  :: leave_buffer(0)
  :: leave_buffer(1)
  :: leave_buffer(2)
  :: leave_buffer(3)
  od
}
