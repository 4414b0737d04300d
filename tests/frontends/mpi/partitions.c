// MPI's rules for partitioned messages.
#include "checks.h"

#if defined(OPEN_MPI) && OMPI_MAJOR_VERSION >= 5
enum { LARGE = 3 << 16 };
static int data[2 * LARGE];

// The analyser's model of MPI knows no partitioned requests.
// NOLINTBEGIN(clang-analyzer-optin.mpi.MPI-Checker)

// `count` integers in `parts` partitions, laid out as runs_of() has them.
static MPI_Request partitioned(int count, int parts, int run, int tag) {
  MPI_Request request = MPI_REQUEST_NULL;
  MPI_Datatype runs = runs_of(count / parts, run);
  MPI_Datatype type;
  MPI_Type_create_resized(runs, 0, (MPI_Aint)sizeof(int) * place_of(count / parts, run), &type);
  MPI_Type_commit(&type);
  sends ? MPI_Psend_init(data, parts, 1, type, partner, tag, WORLD, MPI_INFO_NULL, &request)
        : MPI_Precv_init(data, parts, 1, type, partner, tag, WORLD, MPI_INFO_NULL, &request);
  MPI_Type_free(&type);
  MPI_Type_free(&runs);
  return request;
}

// The sender goes from its last partition to its first, and waits for the receiver after each.
static int a_partition_arrives_once_all_its_bytes_have(int count, int sent, int received, int send_run,
                                                       int receive_run) {
  const int run = sends ? send_run : receive_run;
  MPI_Request request = partitioned(count, sends ? sent : received, run, 1);
  int right = 1;
  for (int round = 1; round <= 3; round++) {
    if (sends) fill_runs(data, count, run, round);
    if (!sends) memset(data, 0, sizeof data);
    MPI_Start(&request);
    for (int ready = sent - 1; ready >= 0; ready--) {
      if (sends) MPI_Pready(ready, request);
      for (int part = 0; part < received && !sends; part++) {
        const int first = part * (count / received);
        const int whole = first >= ready * (count / sent);
        int arrived = 0;
        do MPI_Parrived(request, part, &arrived);
        while (whole && !arrived);
        right &= arrived == whole;
        for (int i = first; i < first + count / received && whole; i++)
          right &= data[place_of(i, run)] == round + i;
      }
      MPI_Barrier(WORLD);
    }
    MPI_Status status;
    int total = 0;
    MPI_Wait(&request, &status);
    MPI_Get_count(&status, MPI_INT, &total);
    right &= sends || (total == count && status.MPI_SOURCE == partner && status.MPI_TAG == 1 &&
                       holds_runs(data, count, run, round));
  }
  MPI_Request_free(&request);
  return right;
}

static int they_match_each_other_alone_in_the_order_of_making(void) {
  int values[3] = {0};
  MPI_Request requests[3];
  if (!sends) MPI_Irecv(&values[2], 1, MPI_INT, partner, MPI_ANY_TAG, WORLD, &requests[2]);
  for (int i = 0; i < 2; i++) {
    sends ? MPI_Psend_init(&values[i], 1, 1, MPI_INT, partner, 2, WORLD, MPI_INFO_NULL, &requests[i])
          : MPI_Precv_init(&values[i], 1, 1, MPI_INT, partner, 2, WORLD, MPI_INFO_NULL, &requests[i]);
  }
  MPI_Startall(2, requests);
  for (int i = 1; i >= 0 && sends; i--) {
    values[i] = i + 1;
    MPI_Pready_range(0, 0, requests[i]);
  }
  if (sends) values[2] = 3;
  if (sends) MPI_Isend(&values[2], 1, MPI_INT, partner, 2, WORLD, &requests[2]);
  MPI_Waitall(3, requests, MPI_STATUSES_IGNORE);
  for (int i = 0; i < 2; i++) MPI_Request_free(&requests[i]);
  return values[0] == 1 && values[1] == 2 && values[2] == 3;
}

static int a_receive_that_was_never_matched_leaves_later_communicators_alone(void) {
  int value = sends;
  for (int round = 0; round < 2; round++) {
    MPI_Comm comm;
    MPI_Request request = MPI_REQUEST_NULL;
    MPI_Comm_dup(WORLD, &comm);
    if (!sends) MPI_Precv_init(&value, 1, 1, MPI_INT, partner, 0, comm, MPI_INFO_NULL, &request);
    if (round == 1) {
      if (sends) MPI_Psend_init(&value, 1, 1, MPI_INT, partner, 0, comm, MPI_INFO_NULL, &request);
      MPI_Start(&request);
      if (sends) MPI_Pready(0, request);
      MPI_Wait(&request, MPI_STATUS_IGNORE);
    }
    if (request != MPI_REQUEST_NULL) MPI_Request_free(&request);
    MPI_Comm_free(&comm);
  }
  return value == 1;
}

static int empty_partitions_end(int parts, int peer) {
  MPI_Request request;
  sends ? MPI_Psend_init(data, parts, 0, MPI_INT, peer, 4, WORLD, MPI_INFO_NULL, &request)
        : MPI_Precv_init(data, 2, 0, MPI_INT, peer, 4, WORLD, MPI_INFO_NULL, &request);
  MPI_Start(&request);
  for (int part = 0; part < parts && sends; part++) MPI_Pready(part, request);
  return MPI_Wait(&request, MPI_STATUS_IGNORE) == MPI_SUCCESS && MPI_Request_free(&request) == MPI_SUCCESS;
}

static int an_empty_partition_arrives_once_it_is_ready(void) {
  MPI_Request request;
  sends ? MPI_Psend_init(data, 2, 0, MPI_INT, partner, 5, WORLD, MPI_INFO_NULL, &request)
        : MPI_Precv_init(data, 4, 0, MPI_INT, partner, 5, WORLD, MPI_INFO_NULL, &request);
  MPI_Start(&request);
  int first = sends;
  int last = 0;
  if (sends) MPI_Pready(0, request);
  while (!first) MPI_Parrived(request, 1, &first);
  if (!sends) MPI_Parrived(request, 2, &last);
  MPI_Barrier(WORLD);
  if (sends) MPI_Pready(1, request);
  MPI_Wait(&request, MPI_STATUS_IGNORE);
  MPI_Request_free(&request);
  return !last;
}

static int misuse_gives_errors(void) {
  MPI_Request request = MPI_REQUEST_NULL;
  MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
  int right =
      class_of(MPI_Psend_init(data, 2, 1, MPI_INT, ranks, 0, WORLD, MPI_INFO_NULL, &request)) == MPI_ERR_RANK;
  request = partitioned(sends ? 8 : 6, 2, 0, 3);
  right &= class_of(MPI_Pready(0, request)) == MPI_ERR_REQUEST;
  MPI_Start(&request);
  if (sends) {
    right &= class_of(MPI_Pready(2, request)) == MPI_ERR_ARG && MPI_Pready(0, request) == MPI_SUCCESS &&
             class_of(MPI_Pready(0, request)) == MPI_ERR_REQUEST && MPI_Pready(1, request) == MPI_SUCCESS;
  }
  right &= class_of(MPI_Wait(&request, MPI_STATUS_IGNORE)) == (sends ? MPI_SUCCESS : MPI_ERR_TRUNCATE);
  if (request != MPI_REQUEST_NULL) MPI_Request_free(&request);
  return right;
}
// NOLINTEND(clang-analyzer-optin.mpi.MPI-Checker)

int main(int count, char** arguments) {
  MPI_Init(&count, &arguments);
  begin_checks();
  const int partitions[][2] = {{4, 4}, {16, 2}, {2, 6}, {3, 4}};
  for (int i = 0; i < 32; i++) {
    const int* parts = partitions[i / 8];
    CHECK(a_partition_arrives_once_all_its_bytes_have(i & 4 ? LARGE : 96, parts[0], parts[1], i & 1, i & 2));
  }
  CHECK(they_match_each_other_alone_in_the_order_of_making());
  CHECK(a_receive_that_was_never_matched_leaves_later_communicators_alone());
  CHECK(empty_partitions_end(3, partner));
  CHECK(empty_partitions_end(0, partner));
  CHECK(empty_partitions_end(3, MPI_PROC_NULL));
  CHECK(an_empty_partition_arrives_once_it_is_ready());
  CHECK(misuse_gives_errors());
  return end_checks();
}
#else
int main(void) { return puts("this MPI has no partitions") < 0; }
#endif
