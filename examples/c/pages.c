/* One process shares a pool of pages. Another reads three of them in one transfer, and checks them.
 *
 *   cc -std=c99 pages.c $(pkg-config --cflags --libs sennit) -o pages
 *   ./pages            # prints its address, and serves one reader
 *   ./pages ADDRESS    # on this host or another
 */
#include <sennit/sennit.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { PAGE_BYTES = 4096, POOL_PAGES = 256, WANTED_PAGES = 3 };
static const sennit_timeout patience = 30 * INT64_C(1000000000);

static void check(sennit_status status) {
  if (status == SENNIT_OK) return;
  fprintf(stderr, "pages: %s\n", sennit_last_error());
  exit(EXIT_FAILURE);
}

static int serve(sennit_endpoint* endpoint) {
  sennit_region* region = NULL;
  sennit_region_info pool = {.struct_size = sizeof pool};
  check(sennit_allocate(endpoint, (size_t)POOL_PAGES * PAGE_BYTES, SENNIT_HOST, 0, &region));
  check(sennit_region_query(region, &pool));
  for (size_t page = 0; page < POOL_PAGES; ++page)
    memset((char*)pool.memory + page * PAGE_BYTES, (int)page, PAGE_BYTES);
  puts(sennit_address(endpoint));
  fflush(stdout);

  /* This request holds the reader's handle until it is released. */
  sennit_request arrival = SENNIT_REQUEST_INIT;
  check(sennit_next_event(endpoint, &arrival));
  check(sennit_wait(&arrival, SENNIT_FOREVER));

  sennit_request request = SENNIT_REQUEST_INIT;
  check(sennit_send(endpoint, arrival.peer, pool.handle, pool.handle_size, 0, &request));
  check(sennit_wait(&request, patience));
  /* The notification says that the pages have been read. If the reader dies first, this receive fails. */
  check(sennit_recv_notification(endpoint, arrival.peer, 0, SENNIT_ANY_TAG, &request));
  check(sennit_wait(&request, patience));

  sennit_release(&request);
  sennit_release(&arrival);
  sennit_region_free(region);
  return EXIT_SUCCESS;
}

static int fetch(sennit_endpoint* endpoint, const char* address) {
  sennit_request connection = SENNIT_REQUEST_INIT;
  check(sennit_connect(endpoint, address, patience, &connection));
  check(sennit_wait(&connection, SENNIT_FOREVER));

  sennit_request request = SENNIT_REQUEST_INIT;
  sennit_remote* pool = NULL;
  check(sennit_recv_any_size(endpoint, connection.peer, 0, 0, &request));
  check(sennit_wait(&request, patience));
  check(sennit_attach(endpoint, connection.peer, request.data, request.size, patience, &pool));

  const uint64_t wanted[WANTED_PAGES] = {200, 7, 42};
  unsigned char pages[WANTED_PAGES][PAGE_BYTES];
  const sennit_blocks blocks = {.struct_size = sizeof blocks,
                                .local = pages,
                                .local_size = sizeof pages,
                                .remote = pool,
                                .count = WANTED_PAGES,
                                .local_offsets = {.stride = PAGE_BYTES},
                                .remote_offsets = {.list = wanted, .stride = PAGE_BYTES},
                                .sizes = {.first = PAGE_BYTES}};
  const sennit_notice done = {.bytes = NULL, .size = 0, .tag = 0};
  check(sennit_move(SENNIT_READ, &blocks, 1, &done, &request));
  check(sennit_wait(&request, patience));

  size_t wrong = 0;
  for (size_t page = 0; page < WANTED_PAGES; ++page) {
    for (size_t byte = 0; byte < PAGE_BYTES; ++byte) wrong += pages[page][byte] != wanted[page];
  }
  sennit_peer_info peer = {.struct_size = sizeof peer};
  check(sennit_peer_query(endpoint, connection.peer, &peer));
  printf("read %zu bytes over %s, %zu of them wrong\n", request.size, peer.link, wrong);

  sennit_remote_free(pool);
  sennit_release(&request);
  sennit_release(&connection);
  return wrong == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}

int main(int argc, char** argv) {
  sennit_endpoint* endpoint = NULL;
  check(sennit_open(NULL, &endpoint));
  const int result = argc > 1 ? fetch(endpoint, argv[1]) : serve(endpoint);
  sennit_endpoint_free(endpoint);
  return result;
}
