// An MPI job, and beside it a paged cache through the C interface, while a NIC goes down and comes back.
//
// usage: mpirun -n 2 outage DOWN_COMMAND UP_COMMAND
#include <mpi.h>
#include <sennit/sennit.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { PAGES = 64, PAGE = 4096, SIZE = 2 * PAGES * PAGE, MOST_ROUNDS = 400 };

static unsigned char cache[SIZE], copy[SIZE], message[SIZE], answer[SIZE];

static void require(int holds, const char* what) {
  if (holds) return;
  fprintf(stderr, "outage: %s: %s\n", what, sennit_last_error());
  MPI_Abort(MPI_COMM_WORLD, 1);
}

static unsigned char byte_at(size_t at, int round, int rank) {
  return (unsigned char)(at + at / 251 + (size_t)(3 * round + rank));
}

static void fill(unsigned char* bytes, int round, int rank) {
  for (size_t at = 0; at < SIZE; ++at) bytes[at] = byte_at(at, round, rank);
}

struct Pair {
  sennit_endpoint* endpoint;
  sennit_region* regions[2];
  sennit_request connection;
  sennit_remote* remote;
};

static void meet(struct Pair* pair, int rank) {
  struct {
    char address[256], handle[256];
  } ours = {{0}, {0}}, theirs;
  sennit_region_info info = {.struct_size = sizeof info};
  require(sennit_open(NULL, &pair->endpoint) == SENNIT_OK &&
              sennit_register(pair->endpoint, cache, SIZE, 0, &pair->regions[0]) == SENNIT_OK &&
              sennit_register(pair->endpoint, copy, SIZE, 0, &pair->regions[1]) == SENNIT_OK &&
              sennit_region_query(pair->regions[0], &info) == SENNIT_OK,
          "opening");
  snprintf(ours.address, sizeof ours.address, "%s", sennit_address(pair->endpoint));
  memcpy(ours.handle, info.handle, info.handle_size);
  MPI_Sendrecv(&ours, sizeof ours, MPI_BYTE, 1 - rank, 0, &theirs, sizeof theirs, MPI_BYTE, 1 - rank, 0,
               MPI_COMM_WORLD, MPI_STATUS_IGNORE);
  if (rank != 0) return;
  require(sennit_connect(pair->endpoint, theirs.address, SENNIT_FOREVER, &pair->connection) == SENNIT_OK &&
              sennit_wait(&pair->connection, SENNIT_FOREVER) == SENNIT_OK &&
              sennit_attach(pair->endpoint, pair->connection.peer, theirs.handle, info.handle_size,
                            SENNIT_FOREVER, &pair->remote) == SENNIT_OK,
          "connecting");
}

/// Reads every other page, and runs the command, if there is one, while that is under way.
static void read_pages(const struct Pair* pair, int round, const char* command) {
  const sennit_blocks pages = {
      sizeof pages,   copy, SIZE, pair->remote, PAGES, {NULL, 0, PAGE}, {NULL, PAGE, (uint64_t)2 * PAGE},
      {NULL, PAGE, 0}};
  const sennit_notice notice = {NULL, 0, 0};
  sennit_request request = SENNIT_REQUEST_INIT;
  require(sennit_move(SENNIT_READ, &pages, 1, &notice, &request) == SENNIT_OK, "posting");
  require(command == NULL || system(command) == 0,
          "the command");  // NOLINT(cert-env33-c,concurrency-mt-unsafe)
  require(sennit_wait(&request, SENNIT_FOREVER) == SENNIT_OK, "reading");
  sennit_release(&request);
  for (size_t at = 0; at < SIZE / 2; ++at)
    require(copy[at] == byte_at(at + (at / PAGE + 1) * PAGE, round, 1), "a page is wrong");
}

static int path_says(const struct Pair* pair, const char* words) {
  sennit_peer_info info = {.struct_size = sizeof info};
  require(sennit_peer_query(pair->endpoint, pair->connection.peer, &info) == SENNIT_OK, "asking");
  return strstr(info.reason, words) != NULL;
}

int main(int count, char** words) {
  enum { BEFORE, DOWN, UP, AFTER, DONE } stage = BEFORE;
  int rank = 0;
  MPI_Init(&count, &words);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  require(count == 3, "it takes two commands");
  struct Pair pair = {.connection = SENNIT_REQUEST_INIT};
  meet(&pair, rank);
  for (int round = 0; stage != DONE; ++round) {
    require(round < MOST_ROUNDS, "the path has not changed");
    fill(cache, round, rank);
    fill(message, round, rank);
    MPI_Sendrecv(message, SIZE, MPI_BYTE, 1 - rank, 0, answer, SIZE, MPI_BYTE, 1 - rank, 0, MPI_COMM_WORLD,
                 MPI_STATUS_IGNORE);
    fill(message, round, 1 - rank);
    require(memcmp(message, answer, SIZE) == 0, "a message is wrong");
    int next = (int)stage;
    if (rank == 0) {
      const int goes_on = stage == BEFORE ? round > 0
                          : stage == DOWN ? path_says(&pair, "socket stands in")
                          : stage == UP   ? path_says(&pair, "works again")
                                          : 1;
      read_pages(&pair, round, goes_on && stage < UP ? words[1 + stage] : NULL);
      next += goes_on;
    }
    MPI_Bcast(&next, 1, MPI_INT, 0, MPI_COMM_WORLD);
    stage = next;
  }
  if (rank == 0) puts("every byte is right, and the NIC works again");
  sennit_remote_free(pair.remote);
  sennit_release(&pair.connection);
  sennit_region_free(pair.regions[0]);
  sennit_region_free(pair.regions[1]);
  sennit_endpoint_free(pair.endpoint);
  return MPI_Finalize();
}
