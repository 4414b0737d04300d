/* Sennit's C interface, in C99. It is the library's stable boundary. docs/c.md is the manual.
 *
 * A call that fails returns a code, and sennit_last_error() has its cause. A struct that starts with
 * `struct_size` may grow in later releases: zero it, and set that field to its sizeof.
 *
 * Handles may be released in any order. Unless SENNIT_THREAD_SAFE is set, one thread at a time may use an
 * endpoint and all that came from it. After fork(), the child must open an endpoint of its own.
 */
#ifndef SENNIT_H
#define SENNIT_H

/* NOLINTBEGIN(modernize-*,readability-identifier-naming,cppcoreguidelines-macro-usage): this is C. */
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

/* Statuses */

typedef enum sennit_status {
  SENNIT_PENDING = -1, /* The request is still open. */
  SENNIT_OK = 0,
  SENNIT_AGAIN = 1, /* Nothing has happened; make progress and retry. */
  SENNIT_INVALID_ARGUMENT = 2,
  SENNIT_TRUNCATED = 3, /* The message was longer than the buffer, which holds its start. */
  SENNIT_CANCELED = 4,  /* Also: the endpoint, or this peer, was closed here. */
  SENNIT_NO_MESSAGE = 5,
  SENNIT_UNREACHABLE = 6,
  SENNIT_PEER_LOST = 7,
  SENNIT_PROTOCOL = 8,
  SENNIT_WRONG_VERSION = 9,
  SENNIT_BAD_KEY = 10, /* The region is closed, or is another endpoint's. */
  SENNIT_OUT_OF_RANGE = 11,
  SENNIT_DENIED = 12,
  SENNIT_KEY_IN_USE = 13,
  SENNIT_TOO_LARGE = 14,
  SENNIT_EXHAUSTED = 15,
  SENNIT_DEVICE = 16,
  SENNIT_UNSUPPORTED = 17,
  SENNIT_TIMED_OUT = 18,
  SENNIT_SYSTEM = 19,
  SENNIT_ADDRESS_IN_USE = 20
} sennit_status;

/* "0.1.0", of the library that is loaded. */
const char* sennit_version(void);
/* The general meaning of a status. */
const char* sennit_status_text(sennit_status status);
/* The cause of this thread's last failure, and its fix. It lasts until the thread's next failure. The routine
 * answers SENNIT_PENDING, SENNIT_NO_MESSAGE and the SENNIT_AGAIN of sennit_try_* do not change it. */
const char* sennit_last_error(void);

typedef enum sennit_level { SENNIT_INFO = 0, SENNIT_WARNING = 1 } sennit_level;
/* Gives `log` the process's warnings, in place of standard error, and the arrivals and ends of peers. Null
 * undoes that. It runs on any thread, under an endpoint's lock, so it must neither wait nor call Sennit. */
void sennit_set_log(void (*log)(sennit_level level, const char* text));

/* Nanoseconds. */
typedef int64_t sennit_timeout;
#define SENNIT_FOREVER INT64_MAX

/* Endpoints */

typedef struct sennit_endpoint sennit_endpoint;

enum {
  SENNIT_THREAD_SAFE = 1,    /* Several threads may use the endpoint at once. */
  SENNIT_MANUAL_PROGRESS = 2 /* Peers are served promptly only during the program's calls. */
};

typedef struct sennit_options {
  size_t struct_size;
  uint64_t flags;
  /* "PORT" or "HOST:PORT". Peers that share the user's key file can then connect to "HOST:PORT". */
  const char* listen;
  /* Peers learn these two on connecting. The name, of up to 63 bytes, stands in their error texts. */
  const char* name;
  uint64_t features;
  /* Name, value, name, value and so on, up to a null. They override FI_SENNIT_*. */
  const char* const* settings;
  /* Asked by every call that waits, twenty times a second. Not 0 ends that wait with SENNIT_TIMED_OUT. */
  int (*interrupted)(void* context);
  /* Called once nothing can ask `interrupted` any more, unless sennit_open() fails. */
  void (*free_context)(void* context);
  void* context;
} sennit_options;

/* `options` may be null. */
sennit_status sennit_open(const sennit_options* options, sennit_endpoint** endpoint);
/* Cancels open requests, closes the regions, and lets what was injected or detached leave. */
void sennit_close(sennit_endpoint* endpoint);
/* Closes it, and gives the handle up. Its memory goes with the last handle or request that came from it. */
void sennit_endpoint_free(sennit_endpoint* endpoint);
/* A short text that lets its holder connect, so keep it as private as the data. */
const char* sennit_address(const sennit_endpoint* endpoint);
/* The TCP port that it listens on; 0 if it can be reached on this host only. */
uint16_t sennit_port(const sennit_endpoint* endpoint);

/* Totals since it opened. The first seven sum those of sennit_peer_info over every peer that it has had. */
typedef struct sennit_endpoint_info {
  size_t struct_size;
  uint64_t messages_sent;
  uint64_t messages_received;
  uint64_t bytes_sent;
  uint64_t bytes_received;
  uint64_t direct_bytes;
  uint64_t device_direct_bytes;
  uint64_t device_staged_bytes;
  uint64_t peers_met;
  uint64_t peers_lost;   /* Those that died or were cut off, and not those that either end closed. */
  uint64_t failures[32]; /* Requests that have failed, by status. Cancelled ones do not count. */
} sennit_endpoint_info;
sennit_status sennit_endpoint_query(sennit_endpoint* endpoint, sennit_endpoint_info* info);

/* Does what can be done without waiting, and runs callbacks. Not 0 if anything happened. */
int sennit_progress(sennit_endpoint* endpoint);
/* Sets or clears SENNIT_MANUAL_PROGRESS on an open endpoint. */
void sennit_set_manual_progress(sennit_endpoint* endpoint, int manual);
/* For an event loop: call sennit_arm(), look at the requests, and if it gave 1, sleep until the descriptor is
 * readable. */
sennit_status sennit_descriptor(sennit_endpoint* endpoint, int* descriptor);
int sennit_arm(sennit_endpoint* endpoint);

/* Requests
 *
 * A post that returns SENNIT_OK has started its request, which then ends exactly once. Any other answer
 * starts nothing. A request may be posted again after its end, and must not move until it is released. */

typedef struct sennit_peer sennit_peer;
typedef struct sennit_request sennit_request;

enum {
  SENNIT_QUEUED = 1, /* When it ends, it goes to the endpoint's completion queue. */
  SENNIT_LAZY = 2,   /* A receive that takes a message only while the program tests it or waits for it. */
  SENNIT_TIMED = 4,  /* It notes when it ends, for sennit_end_time(). */
  SENNIT_SERVED = 8  /* A read or write that waits for its target to serve it, unless the region is mapped. */
};

struct sennit_request {
  size_t struct_size;
  /* Optional. sennit_progress() or a wait calls it after the end, outside every lock. It may make any call.
   */
  void (*callback)(sennit_request* request);
  void* context; /* The program's. */
  uint32_t flags;

  /* The results. They are handed over by a test, a wait, sennit_poll() or the callback. */
  sennit_status status;
  size_t size; /* The bytes that moved. */
  uint64_t tag;
  uint64_t value;    /* What an atomic found, a sennit_event, or a sennit_outgoing's. */
  sennit_peer* peer; /* The sender, or the peer of a connection or event. The request holds it. */
  void* data;        /* A message or notification that came with no buffer. The request owns it. */

  union {
    unsigned char bytes[184];
    uint64_t alignment;
  } reserved;
};
#define SENNIT_REQUEST_INIT                                                  \
  {                                                                          \
    sizeof(sennit_request), NULL, NULL, 0, SENNIT_OK, 0, 0, 0, NULL, NULL, { \
      { 0 }                                                                  \
    }                                                                        \
  }

/* Its status, or SENNIT_PENDING. It makes no progress. */
sennit_status sennit_test(sennit_request* request);
/* After SENNIT_TIMED_OUT the request is still open, and the error text says what it waits for. */
sennit_status sennit_wait(sennit_request* request, sennit_timeout timeout);
/* These two take requests of one endpoint, and pass over those that are null or idle. The first returns the
 * status of one that has ended, and the second that of the first that failed. */
sennit_status sennit_wait_any(sennit_request* const* requests, size_t count, sennit_timeout timeout,
                              size_t* index);
sennit_status sennit_wait_all(sennit_request* const* requests, size_t count, sennit_timeout timeout);
/* Sets SENNIT_QUEUED on a request that has been posted, even if it has ended. */
sennit_status sennit_enqueue(sennit_request* request);
/* Clears it, and takes the request out of the completion queue. */
sennit_status sennit_dequeue(sennit_request* request);
/* Takes requests from the completion queue, and returns their number. If that is empty, it makes progress,
 * for `timeout` at most. */
size_t sennit_poll(sennit_endpoint* endpoint, sennit_request** requests, size_t capacity,
                   sennit_timeout timeout);
/* The same for a program that never sleeps, and has other things to poll: it looks for work `rounds` times at
 * most, and returns once it has done any. After long idleness it yields, if another thread wants the core. */
size_t sennit_spin(sennit_endpoint* endpoint, sennit_request** requests, size_t capacity, unsigned rounds);

/* Ends a read, write or connect now, and anything else if no message is lost by that. Its status tells. */
void sennit_cancel(sennit_request* request);
/* Ends it now; nothing touches its buffer afterwards. The receive of an aborted send gets all of its bytes as
 * they were, or fails. A receive gives its message to the next one, even after it has ended. */
void sennit_abort(sennit_request* request);
/* Has sennit_close() wait for this send or transfer, instead of cancelling it. */
void sennit_detach(sennit_request* request);
/* Makes it idle. If its results have not been handed over, it is aborted first, but a notification goes on.
 */
void sennit_release(sennit_request* request);
/* Takes `data` from a request that has ended. Free it with sennit_free(). */
void* sennit_take_data(sennit_request* request);
void sennit_free(void* data);

/* Says what a request is and what it waits for; with a null request, one line for each that is open. It
 * writes and returns as snprintf does. */
size_t sennit_describe(sennit_endpoint* endpoint, sennit_request* request, char* text, size_t capacity);

/* The fields after `status` are empty once the request has ended. */
typedef struct sennit_request_info {
  size_t struct_size;
  sennit_status status;
  const char* kind;      /* Such as "send" or "read". */
  const char* waits_for; /* For people. */
  sennit_peer* peer;     /* Null, or held for the caller to release. */
  uint64_t tag;
  uint64_t ignore;
  size_t size;
  size_t moved;
} sennit_request_info;
/* The same in fields. It hands nothing over. */
sennit_status sennit_request_query(sennit_request* request, sennit_request_info* info);
/* When a request with SENNIT_TIMED ended, in nanoseconds of CLOCK_MONOTONIC. Otherwise 0. */
int64_t sennit_end_time(sennit_request* request);

/* Peers
 *
 * A peer is one life of another endpoint. Its handle is the same pointer for as long as anything holds it. */

/* Takes a sennit_address() or "HOST:PORT". With SENNIT_FOREVER, the setting connect_timeout counts. */
sennit_status sennit_connect(sennit_endpoint* endpoint, const char* address, sennit_timeout timeout,
                             sennit_request* request);

/* Holds and gives the peer at a sennit_address(), at once. The first request that names it connects, and
 * fails if that does. One that could not be reached before starts afresh. */
sennit_status sennit_peer_at(sennit_endpoint* endpoint, const char* address, sennit_peer** peer);

typedef enum sennit_event { SENNIT_ARRIVED = 1, SENNIT_LOST = 2 } sennit_event;
/* Ends with the next event of any peer, starting with the arrival of those that are connected at the first
 * call. A peer that comes and goes before its arrival is taken has no events. */
sennit_status sennit_next_event(sennit_endpoint* endpoint, sennit_request* request);
/* Ends with the next peer that has connected here, before or after the call, and that this endpoint has not
 * connected to. One that has gone again counts while messages from it wait. */
sennit_status sennit_accept(sennit_endpoint* endpoint, sennit_request* request);
/* Succeeds once the peer has ended, for whatever reason; sennit_peer_status() gives that. */
sennit_status sennit_peer_watch(sennit_endpoint* endpoint, sennit_peer* peer, sennit_request* request);
/* Holds and gives up to `capacity` of the connected peers, and returns the number of all. */
size_t sennit_peers(sennit_endpoint* endpoint, sennit_peer** peers, size_t capacity);

void sennit_peer_hold(sennit_endpoint* endpoint, sennit_peer* peer);
void sennit_peer_release(sennit_endpoint* endpoint, sennit_peer* peer);
/* Ends the connection, cancels the requests that name the peer, and drops its messages. Holds stay. */
void sennit_peer_close(sennit_endpoint* endpoint, sennit_peer* peer);
/* SENNIT_OK while it is connected, and afterwards what its requests fail with. */
sennit_status sennit_peer_status(sennit_endpoint* endpoint, sennit_peer* peer);

/* Not 0 if it has gone by closing its endpoint, as opposed to dying or being cut off. */
int sennit_peer_left(sennit_endpoint* endpoint, sennit_peer* peer);

/* Its texts last until this thread's next sennit_peer_query(). */
typedef struct sennit_peer_info {
  size_t struct_size;
  uint64_t id; /* Differs for every peer that the endpoint has had. */
  const char* name;
  uint64_t features;
  const char* link;    /* "self", "shm", "ofi" or "tcp". */
  const char* reason;  /* Why that link, for people. */
  const char* staging; /* Why device memory last went through host memory; empty if it never has. */
  /* Reads, writes and atomics count as messages. The owner of mapped memory is not told of them. */
  uint64_t messages_sent;
  uint64_t messages_received;
  uint64_t bytes_sent;
  uint64_t bytes_received;
  uint64_t direct_bytes; /* Those of both directions that took a single copy, or a NIC's DMA. */
  /* Bytes that left or reached device memory at this end: with no stop in host memory, and with one. */
  uint64_t device_direct_bytes;
  uint64_t device_staged_bytes;
  uint64_t encrypted; /* 1 if all that passes between the two is, and otherwise 0. */
} sennit_peer_info;
sennit_status sennit_peer_query(sennit_endpoint* endpoint, sennit_peer* peer, sennit_peer_info* info);

/* Messages
 *
 * A receive takes messages whose tag equals `tag` in every bit that `ignore` leaves clear, from `peer`, or
 * from any if that is null. Receives match in the order of posting, and one peer's messages in that of
 * sending. */

#define SENNIT_ANY_TAG UINT64_MAX /* As `ignore`. */

/* Done when the buffer may be used again, and the message will arrive however this process ends. */
sennit_status sennit_send(sennit_endpoint* endpoint, sennit_peer* peer, const void* buffer, size_t size,
                          uint64_t tag, sennit_request* request);
/* The same within the call, or SENNIT_AGAIN. Small messages on one host mostly succeed, and others never. */
sennit_status sennit_try_send(sennit_endpoint* endpoint, sennit_peer* peer, const void* buffer, size_t size,
                              uint64_t tag);
/* Sends a copy, on any link. It leaves by sennit_close() at the latest, and nothing says when. */
sennit_status sennit_inject(sennit_endpoint* endpoint, sennit_peer* peer, const void* buffer, size_t size,
                            uint64_t tag);
/* The same if that needs no queue, or SENNIT_AGAIN. Small messages mostly succeed. */
sennit_status sennit_try_inject(sennit_endpoint* endpoint, sennit_peer* peer, const void* buffer, size_t size,
                                uint64_t tag);
/* The same for bytes that `produce` writes straight into the link's memory. It must not call Sennit. */
sennit_status sennit_try_inject_through(sennit_endpoint* endpoint, sennit_peer* peer,
                                        void (*produce)(void* context, void* room, size_t size),
                                        void* context, size_t size, uint64_t tag);

struct iovec;
typedef enum sennit_until {
  SENNIT_UNTIL_ARRIVED = 0, /* As sennit_send(). */
  SENNIT_UNTIL_SENT = 1,   /* The buffer may be used again, and the message leaves as an injected one does. */
  SENNIT_UNTIL_MATCHED = 2 /* A receive has taken it. */
} sennit_until;
typedef struct sennit_outgoing {
  size_t struct_size;
  const struct iovec* segments; /* Of one kind of memory. The list is read during the call only. */
  size_t count;
  uint64_t tag;
  uint64_t value; /* The receive's `value` is set to it. Other sends give 0. */
  sennit_until until;
  uint32_t copy; /* Not 0: the bytes are copied during the call, so the segments are free at once. */
} sennit_outgoing;
sennit_status sennit_send_segments(sennit_endpoint* endpoint, sennit_peer* peer,
                                   const sennit_outgoing* message, sennit_request* request);

sennit_status sennit_recv(sennit_endpoint* endpoint, sennit_peer* peer, void* buffer, size_t capacity,
                          uint64_t tag, uint64_t ignore, sennit_request* request);
/* The same into several places. The list is read during the call only. */
sennit_status sennit_recv_segments(sennit_endpoint* endpoint, sennit_peer* peer, const struct iovec* segments,
                                   size_t count, uint64_t tag, uint64_t ignore, sennit_request* request);
/* The same with no buffer: `consume` is shown the bytes in order, as they come. It runs on any thread, under
 * the endpoint's lock, so it must not call Sennit. A message counts as handed over once it has matched. */
typedef void (*sennit_consumer)(sennit_request* request, const void* bytes, size_t size);
sennit_status sennit_recv_through(sennit_endpoint* endpoint, sennit_peer* peer, sennit_consumer consume,
                                  size_t capacity, uint64_t tag, uint64_t ignore, sennit_request* request);
/* Receives a message of any size into the request's `data`. */
sennit_status sennit_recv_any_size(sennit_endpoint* endpoint, sennit_peer* peer, uint64_t tag,
                                   uint64_t ignore, sennit_request* request);

typedef struct sennit_message sennit_message;
typedef struct sennit_envelope {
  size_t struct_size;
  sennit_peer* peer; /* The message holds it. */
  uint64_t tag;
  size_t size;
  uint64_t value;
} sennit_envelope;
/* Takes the oldest waiting message that matches out of the reach of receives, or returns SENNIT_NO_MESSAGE.
 * It makes no progress. One of the next three calls ends the handle. */
sennit_status sennit_probe(sennit_endpoint* endpoint, sennit_peer* peer, uint64_t tag, uint64_t ignore,
                           sennit_envelope* envelope, sennit_message** message);
sennit_status sennit_message_recv(sennit_message* message, void* buffer, size_t capacity,
                                  sennit_request* request);
sennit_status sennit_message_recv_through(sennit_message* message, sennit_consumer consume, size_t capacity,
                                          sennit_request* request);
void sennit_message_give_back(sennit_message* message);
/* Ends the request within the call: with SENNIT_NO_MESSAGE, or with the `peer`, `tag`, `size` and `value` of
 * the oldest waiting message that matches, which stays where it is. It returns that status. */
sennit_status sennit_peek(sennit_endpoint* endpoint, sennit_peer* peer, uint64_t tag, uint64_t ignore,
                          sennit_request* request);
/* Shows `visit` the messages and notifications that wait for a receive, oldest first, outside every lock. The
 * envelope and its peer last for that call. */
sennit_status sennit_list_unreceived(sennit_endpoint* endpoint,
                                     void (*visit)(void* context, const sennit_envelope* envelope,
                                                   int is_notification),
                                     void* context);

/* Notifications: small messages that never match a receive, and that can follow a transfer. */

typedef struct sennit_notice {
  const void* bytes; /* Host memory, copied during the call. */
  size_t size;
  uint64_t tag;
} sennit_notice;
/* The request may be null, and the notification then leaves as an injected message does. */
sennit_status sennit_notify(sennit_endpoint* endpoint, sennit_peer* peer, const sennit_notice* notice,
                            sennit_request* request);
/* Receives one into the request's `data`. */
sennit_status sennit_recv_notification(sennit_endpoint* endpoint, sennit_peer* peer, uint64_t tag,
                                       uint64_t ignore, sennit_request* request);
/* Makes progress once, and gives `take` every matching notification that has come, outside every lock. The
 * peer and the bytes last for that call. One that could not be delivered ends the call with its status. */
sennit_status sennit_drain_notifications(
    sennit_endpoint* endpoint, sennit_peer* peer, uint64_t tag, uint64_t ignore,
    void (*take)(void* context, sennit_peer* from, const sennit_notice* notice), void* context);

/* GPU streams */

#define SENNIT_EVERY_STREAM ((void*)UINTPTR_MAX)
/* Requests on this GPU memory that are posted from here on touch it only after the work that is now queued on
 * `stream`: a cudaStream_t or hipStream_t, or null for the default stream of the memory's GPU. The call
 * returns at once, but waits for another GPU's stream, for SENNIT_EVERY_STREAM, and if the memory is pinned
 * host memory. Peers' reads and writes of a region are not held back. */
sennit_status sennit_follow_stream(sennit_endpoint* endpoint, const void* buffer, size_t size, void* stream);

/* Regions */

typedef struct sennit_region sennit_region;
typedef struct sennit_remote sennit_remote;
typedef enum sennit_memory { SENNIT_HOST = 0, SENNIT_CUDA = 1, SENNIT_ROCM = 2 } sennit_memory;
enum {
  SENNIT_READ_ONLY = 1,
  /* sennit_accumulate() is much faster, but atomic only among the updates that this endpoint serves. */
  SENNIT_SOLE_UPDATER = 2
};

/* Pinned memory is host memory. It knows GPUs once an endpoint has been opened. */
sennit_memory sennit_memory_of(const void* address);

/* The memory must outlive the region. */
sennit_status sennit_register(sennit_endpoint* endpoint, void* memory, size_t size, uint64_t flags,
                              sennit_region** region);
/* Host memory starts as zeros, and peers on this host map it. */
sennit_status sennit_allocate(sennit_endpoint* endpoint, size_t size, sennit_memory kind, int device,
                              sennit_region** region);
/* The same, with the flags of sennit_register(). */
sennit_status sennit_allocate_with(sennit_endpoint* endpoint, size_t size, sennit_memory kind, int device,
                                   uint64_t flags, sennit_region** region);

typedef struct sennit_region_info {
  size_t struct_size;
  void* memory;
  size_t size;
  sennit_memory kind;
  int device;
  const void* handle; /* For a peer's sennit_attach(). These bytes last as long as the region. */
  size_t handle_size;
} sennit_region_info;
sennit_status sennit_region_query(const sennit_region* region, sennit_region_info* info);
/* Peers' transfers fail from here on, those under way too, and none of them changes the memory. */
void sennit_region_close(sennit_region* region);
/* Closes it, and frees what sennit_allocate() gave. */
void sennit_region_free(sennit_region* region);

/* The handle describes its region, so this needs no answer from the peer. A region that can be mapped is
 * asked for, and the call waits `timeout` for it; transfers until its arrival go through the peer. Over a
 * NIC it waits as long, but a second at most, for the keys that transfers need. */
sennit_status sennit_attach(sennit_endpoint* endpoint, sennit_peer* peer, const void* handle,
                            size_t handle_size, sennit_timeout timeout, sennit_remote** remote);
size_t sennit_remote_size(const sennit_remote* remote);
int sennit_remote_mapped(const sennit_remote* remote);
/* Transfers that were posted or prepared go on. */
void sennit_remote_free(sennit_remote* remote);

/* Transfers
 *
 * They are in no order, among themselves or with messages. A write that is done is visible at the target. */

/* Number i is first + stride * i. With a list it is first + stride * list[i], and a stride of 0 stands for 1.
 */
typedef struct sennit_numbers {
  const uint64_t* list;
  uint64_t first;
  uint64_t stride;
} sennit_numbers;

/* Blocks between one local buffer and one remote region, in bytes. The lists are read during the call only.
 */
typedef struct sennit_blocks {
  size_t struct_size;
  void* local;
  size_t local_size;
  const sennit_remote* remote;
  size_t count;
  sennit_numbers local_offsets;
  sennit_numbers remote_offsets;
  sennit_numbers sizes;
} sennit_blocks;

typedef enum sennit_direction { SENNIT_READ = 0, SENNIT_WRITE = 1 } sennit_direction;

/* One transfer over `count` lists of blocks, all with one peer. No two blocks may overlap at their
 * destination. Once it has succeeded the peer gets `notice`, unless that is null. */
sennit_status sennit_move(sennit_direction direction, const sennit_blocks* lists, size_t count,
                          const sennit_notice* notice, sennit_request* request);
/* The same within the call, or SENNIT_AGAIN. Only one short block of host memory on this host succeeds. */
sennit_status sennit_try_move(sennit_direction direction, const sennit_blocks* block);

/* The same, checked and merged once, to be posted any number of times. */
typedef struct sennit_transfer sennit_transfer;
sennit_status sennit_prepare(sennit_direction direction, const sennit_blocks* lists, size_t count,
                             sennit_transfer** transfer);
sennit_status sennit_transfer_post(sennit_transfer* transfer, const sennit_notice* notice,
                                   sennit_request* request);
/* The bytes that each post moves, and how many remote blocks are left after neighbours were merged. */
size_t sennit_transfer_size(const sennit_transfer* transfer);
size_t sennit_transfer_blocks(const sennit_transfer* transfer);
/* Its open posts go on. */
void sennit_transfer_free(sennit_transfer* transfer);

typedef enum sennit_operator {
  SENNIT_FETCH_ADD = 0,
  SENNIT_EXCHANGE = 1,
  SENNIT_COMPARE_EXCHANGE = 2,
  SENNIT_FETCH = 3, /* It changes nothing. */
  SENNIT_FETCH_MIN = 4,
  SENNIT_FETCH_MAX = 5,
  SENNIT_FETCH_MULTIPLY = 6,
  SENNIT_FETCH_AND = 7,
  SENNIT_FETCH_OR = 8,
  SENNIT_FETCH_XOR = 9,
  SENNIT_FETCH_LOGICAL_AND = 10,
  SENNIT_FETCH_LOGICAL_OR = 11,
  SENNIT_FETCH_LOGICAL_XOR = 12
} sennit_operator;
/* On the 64-bit word at an offset that is a multiple of 8. The request's `value` is what it was before. */
sennit_status sennit_atomic(const sennit_remote* remote, sennit_operator operation, uint64_t offset,
                            uint64_t operand, uint64_t expected, sennit_request* request);

typedef enum sennit_number {
  SENNIT_INT8 = 0,
  SENNIT_UINT8 = 1,
  SENNIT_INT16 = 2,
  SENNIT_UINT16 = 3,
  SENNIT_INT32 = 4,
  SENNIT_UINT32 = 5,
  SENNIT_INT64 = 6,
  SENNIT_UINT64 = 7,
  SENNIT_FLOAT = 8,
  SENNIT_DOUBLE = 9,
  SENNIT_FLOAT_COMPLEX = 10,
  SENNIT_DOUBLE_COMPLEX = 11
} sennit_number;
enum { SENNIT_UPDATE_BYTES = 2048, SENNIT_UPDATE_BLOCKS = 64 }; /* The most in one update. */
typedef struct sennit_update {
  size_t struct_size;
  sennit_operator operation;
  sennit_number number;
  size_t count; /* Of blocks in the region. These two lists, in bytes, are read during the call only. */
  const uint64_t* offsets;
  const uint64_t* sizes;
  const void* operands; /* So are these two, which have the numbers of all blocks in a row. */
  const void* expected;
  void* results; /* Gets the numbers as they were, unless it is null. */
} sennit_update;
/* Changes each number atomically. The region's owner does that, and takes one peer's updates in order. */
sennit_status sennit_accumulate(const sennit_remote* remote, const sennit_update* update,
                                sennit_request* request);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*,readability-identifier-naming,cppcoreguidelines-macro-usage) */
#endif
