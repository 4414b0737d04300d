// An MPI job, and beside it a paged cache through the C interface, while a NIC goes down and comes back.
//
// usage: mpirun -n 2 outage [COMMAND WORDS]...
// After each command, traffic goes on until the path's reason has those words.
#include <mpi.h>
#include <sennit/sennit.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { PAGES = 64, PAGE = 4096, SIZE = 2 * PAGES * PAGE, LONGEST_STAGE_S = 90 };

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
  static char last[1024];
  if (strncmp(last, info.reason, sizeof last - 1) != 0) fprintf(stderr, "%s\n", info.reason);
  snprintf(last, sizeof last, "%s", info.reason);
  return strstr(info.reason, words) != NULL;
}

int main(int count, char** words) {
  int rank = 0;
  MPI_Init(&count, &words);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  require(count % 2 == 1, "each command needs its words");
  struct Pair pair = {.connection = SENNIT_REQUEST_INIT};
  meet(&pair, rank);
  double began = MPI_Wtime();
  for (int round = 0, next = 1; next <= count; ++round) {
    fill(cache, round, rank);
    fill(message, round, rank);
    MPI_Sendrecv(message, SIZE, MPI_BYTE, 1 - rank, 0, answer, SIZE, MPI_BYTE, 1 - rank, 0, MPI_COMM_WORLD,
                 MPI_STATUS_IGNORE);
    fill(message, round, 1 - rank);
    require(memcmp(message, answer, SIZE) == 0, "a message is wrong");
    if (rank == 0) {
      const int goes_on = round > 0 && path_says(&pair, next == 1 ? "using the NIC" : words[next - 1]);
      read_pages(&pair, round, goes_on && next < count ? words[next] : NULL);
      require(goes_on || MPI_Wtime() < began + LONGEST_STAGE_S, "the path has not changed");
      if (goes_on) began = MPI_Wtime();
      next += 2 * goes_on;
    }
    MPI_Bcast(&next, 1, MPI_INT, 0, MPI_COMM_WORLD);
  }
  if (rank == 0) puts("every byte is right");
  sennit_remote_free(pair.remote);
  sennit_release(&pair.connection);
  sennit_region_free(pair.regions[0]);
  sennit_region_free(pair.regions[1]);
  sennit_endpoint_free(pair.endpoint);
  return MPI_Finalize();
}
