// MPI's rules for point-to-point messages.
#include <complex.h>
#include <limits.h>
#include <stddef.h>

#include "checks.h"

enum { LARGE = 1 << 18 };
static int out[2 * LARGE], in[2 * LARGE];

static int count_of(const MPI_Status* status) {
  int count = -1;
  MPI_Get_count(status, MPI_INT, &count);
  return count;
}

// The analyser's model of MPI knows no persistent, freed or cancelled requests.
// NOLINTBEGIN(clang-analyzer-optin.mpi.MPI-Checker)
static int wildcards_keep_each_senders_order_and_leave_collectives_alone(void) {
  MPI_Comm reversed;
  MPI_Comm_split(WORLD, 0, -rank, &reversed);
  const int me = ranks - 1 - rank;
  const int tags[] = {INT_MAX, 0, 5};
  int right = 1;
  MPI_Request request = MPI_REQUEST_NULL;
  if (me == 0) MPI_Irecv(in, LARGE, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, reversed, &request);
  MPI_Allreduce(MPI_IN_PLACE, &right, 1, MPI_INT, MPI_LAND, reversed);
  out[0] = me;
  for (int i = 0; i < 3 && me != 0; i++) MPI_Send(out, i == 0 ? LARGE : 1, MPI_INT, 0, tags[i], reversed);
  int* seen = calloc(ranks, sizeof *seen);
  for (int i = 0; i < 3 * (ranks - 1) && me == 0; i++) {
    MPI_Status status;
    if (i > 0) MPI_Irecv(in, LARGE, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, reversed, &request);
    MPI_Wait(&request, &status);
    right &= status.MPI_SOURCE == in[0] && status.MPI_TAG == tags[seen[in[0]]++];
  }
  free(seen);
  MPI_Comm_free(&reversed);
  return right;
}

static int communicators_do_not_share_messages(void) {
  MPI_Comm other;
  MPI_Comm_dup(WORLD, &other);
  const int values[] = {1, 2};
  MPI_Send(&values[0], 1, MPI_INT, partner, 0, WORLD);
  MPI_Send(&values[1], 1, MPI_INT, partner, 0, other);
  MPI_Recv(&in[1], 1, MPI_INT, partner, 0, other, MPI_STATUS_IGNORE);
  MPI_Recv(&in[0], 1, MPI_INT, partner, 0, WORLD, MPI_STATUS_IGNORE);
  MPI_Comm_free(&other);
  return in[0] == 1 && in[1] == 2;
}

static int synchronous_send_waits_for_its_receive(int count) {
  MPI_Request request = MPI_REQUEST_NULL;
  int ended = 0;
  if (sends) MPI_Issend(out, count, MPI_INT, partner, 1, WORLD, &request);
  if (!sends) MPI_Probe(partner, 1, WORLD, MPI_STATUS_IGNORE);
  MPI_Barrier(WORLD);
  if (sends) MPI_Test(&request, &ended, MPI_STATUS_IGNORE);
  MPI_Barrier(WORLD);
  if (!sends) MPI_Recv(in, count, MPI_INT, partner, 1, WORLD, MPI_STATUS_IGNORE);
  MPI_Wait(&request, MPI_STATUS_IGNORE);
  return !ended;
}

// The second is received first, and must not be taken for the first.
static int synchronous_sends_end_with_their_own_receives(void) {
  MPI_Request request;
  MPI_Message message;
  if (sends) {
    MPI_Issend(out, 1, MPI_INT, partner, 1, WORLD, &request);
    MPI_Ssend(out, 2, MPI_INT, partner, 1, WORLD);
    MPI_Send(out, 0, MPI_INT, partner, 2, WORLD);
    return MPI_Wait(&request, MPI_STATUS_IGNORE) == MPI_SUCCESS;
  }
  MPI_Status status;
  MPI_Mprobe(partner, 1, WORLD, &message, MPI_STATUS_IGNORE);
  MPI_Recv(in, 2, MPI_INT, partner, 1, WORLD, MPI_STATUS_IGNORE);
  MPI_Recv(in, 0, MPI_INT, partner, 2, WORLD, MPI_STATUS_IGNORE);
  MPI_Mrecv(in, 2, MPI_INT, &message, &status);
  return count_of(&status) == 1;
}

// Elements of two sizes, so that some lie across the ends of chunks.
static int mixed_elements_arrive(void) {
  enum { COUNT = 20000, PACKED = sizeof(double) + 1 };
  static struct {
    double number;
    char letter;
  } pairs[COUNT];
  MPI_Datatype type;
  MPI_Type_create_struct(2, (int[]){1, 1}, (MPI_Aint[]){0, sizeof(double)},
                         (MPI_Datatype[]){MPI_DOUBLE, MPI_CHAR}, &type);
  MPI_Type_commit(&type);
  for (int i = 0; i < COUNT; i++) pairs[i].number = i / 7.0, pairs[i].letter = (char)i;
  MPI_Sendrecv(pairs, COUNT, type, partner, 1, in, COUNT * PACKED, MPI_PACKED, partner, 1, WORLD,
               MPI_STATUS_IGNORE);
  int position = 0;
  MPI_Pack(pairs, COUNT, type, out, sizeof out, &position, WORLD);
  MPI_Type_free(&type);
  return memcmp(in, out, position) == 0;
}

// Pieces of the message end inside elements, whether the sender packs it or has it in one piece.
static int elements_may_be_cut_anywhere(int packed_by_sender) {
  enum { COUNT = 9000 };
  static struct record {
    long double _Complex wide;
    double number;
    char letter;
  } sent[COUNT], got[COUNT];
  const MPI_Aint places[] = {offsetof(struct record, letter), offsetof(struct record, number), 0};
  int right = 1;
  for (int i = 0; i < COUNT; i++) sent[i] = (struct record){i / 3.0L + i * _Complex_I, i / 7.0, (char)i};
  for (int fields = 2; fields <= 3; fields++) {
    MPI_Datatype some;
    MPI_Datatype type;
    MPI_Type_create_struct(fields, (int[]){1, 1, 1}, places,
                           (MPI_Datatype[]){MPI_CHAR, MPI_DOUBLE, MPI_C_LONG_DOUBLE_COMPLEX}, &some);
    MPI_Type_create_resized(some, 0, sizeof *sent, &type);
    MPI_Type_commit(&type);
    int size = 0;
    MPI_Pack(sent, COUNT, type, out, sizeof out, &size, WORLD);
    memset(got, 0, sizeof got);
    MPI_Sendrecv(packed_by_sender ? (void*)out : sent, packed_by_sender ? size : COUNT,
                 packed_by_sender ? MPI_PACKED : type, partner, 1, got, COUNT, type, partner, 1, WORLD,
                 MPI_STATUS_IGNORE);
    for (int i = 0; i < COUNT; i++) {
      right &= got[i].letter == sent[i].letter && got[i].number == sent[i].number &&
               got[i].wide == (fields == 3 ? sent[i].wide : 0);
    }
    MPI_Type_free(&type);
    MPI_Type_free(&some);
  }
  return right;
}

static int buffered_send_needs_no_receive(int count) {
  static char room[sizeof out];
  MPI_Buffer_attach(room, sizeof room);
  fill_runs(out, count, 1, rank);
  MPI_Datatype type = runs_of(count, 1);
  MPI_Bsend(out, 1, type, partner, 2, WORLD);
  MPI_Type_free(&type);
  memset(out, 0, sizeof out);
  memset(in, 0, sizeof in);
  MPI_Barrier(WORLD);
  MPI_Recv(in, count, MPI_INT, partner, 2, WORLD, MPI_STATUS_IGNORE);
  void* detached = NULL;
  int size = 0;
  MPI_Buffer_detach(&detached, &size);
  return holds_runs(in, count, 0, partner);
}

static int persistent_requests_restart(int count) {
  MPI_Datatype type = runs_of(count, 1);
  MPI_Request receive;
  MPI_Request modes[3];
  MPI_Recv_init(in, 1, type, MPI_ANY_SOURCE, 3, WORLD, &receive);
  MPI_Send_init(out, 1, type, partner, 3, WORLD, &modes[0]);
  MPI_Ssend_init(out, 1, type, partner, 3, WORLD, &modes[1]);
  MPI_Rsend_init(out, 1, type, partner, 3, WORLD, &modes[2]);
  MPI_Type_free(&type);
  int right = 1;
  for (int round = 0; round < 6; round++) {
    fill_runs(out, count, 1, round);
    MPI_Start(&receive);
    MPI_Barrier(WORLD);
    MPI_Start(&modes[round % 3]);
    MPI_Status status;
    MPI_Waitall(3, modes, MPI_STATUSES_IGNORE);
    MPI_Wait(&receive, &status);
    right &= holds_runs(in, count, 1, round) && status.MPI_SOURCE == partner;
  }
  MPI_Request_free(&receive);
  for (int i = 0; i < 3; i++) MPI_Request_free(&modes[i]);
  return right;
}

// Open MPI's own packing is the reference. Pieces, and a message that is too short, end inside rows.
static int rows_of_any_width_arrive(int rows) {
  static char packed[2][sizeof out / 2], expected[sizeof in];
  const int widths[] = {1, 3, 4, 8, 16, 25};
  int right = 1;
  for (size_t i = 0; i < sizeof out; i++) ((char*)out)[i] = (char)(i % 251);
  for (int i = 0; i < 24; i++) {
    const int width = widths[i % 6], size = rows * width, shape = i / 6;
    MPI_Datatype row, type;
    MPI_Type_contiguous(width, MPI_CHAR, &row);
    if (shape == 0) MPI_Type_vector(rows, width, width + 5, MPI_CHAR, &type);
    if (shape == 1) MPI_Type_vector(rows, width, -width - 5, MPI_CHAR, &type);
    if (shape == 2) MPI_Type_create_resized(row, 0, width + 5, &type);
    if (shape == 3)
      MPI_Type_create_subarray(2, (int[]){rows + 1, 30}, (int[]){rows, width}, (int[]){1, 2}, MPI_ORDER_C,
                               MPI_CHAR, &type);
    MPI_Type_commit(&type);
    const int count = shape == 2 ? rows : 1, start = shape == 1 ? 30 * rows : 0;
    int position = 0;
    MPI_Pack((char*)out + start, count, type, packed[0], size, &position, WORLD);
    MPI_Sendrecv((char*)out + start, count, type, partner, 2, packed[1], size, MPI_PACKED, partner, 2, WORLD,
                 MPI_STATUS_IGNORE);
    right &= memcmp(packed[0], packed[1], size) == 0;
    memset(in, 0, sizeof in), memset(expected, 0, sizeof in);
    MPI_Sendrecv(packed[0], size - 1, MPI_PACKED, partner, 2, (char*)in + start, count, type, partner, 2,
                 WORLD, MPI_STATUS_IGNORE);
    packed[0][size - 1] = 0, position = 0;
    MPI_Unpack(packed[0], size, &position, expected + start, count, type, WORLD);
    right &= memcmp(in, expected, sizeof in) == 0;
    MPI_Type_free(&type), MPI_Type_free(&row);
  }
  return right;
}

// Each pair of layouts, received plainly and after a matched probe.
static int any_layout_meets_any_other(int count) {
  const int runs[] = {0, 1, 1024};
  int right = 1;
  for (int i = 0; i < 18; i++) {
    const int from = runs[i % 3];
    const int to = runs[i / 3 % 3];
    if (from > count || to > count) continue;
    MPI_Datatype type = runs_of(count, sends ? from : to);
    MPI_Status status;
    MPI_Message message;
    if (sends) {
      fill_runs(out, count, from, i);
      MPI_Send(out, 1, type, partner, 4, WORLD);
    } else if (i < 9) {
      MPI_Recv(in, 1, type, partner, 4, WORLD, &status);
    } else {
      MPI_Mprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &message, &status);
      right &= count_of(&status) == count && status.MPI_SOURCE == partner && status.MPI_TAG == 4;
      MPI_Mrecv(in, 1, type, &message, &status);
    }
    if (!sends) right &= count_of(&status) == count && holds_runs(in, count, to, i);
    MPI_Type_free(&type);
  }
  return right;
}

static int a_matched_probe_hides_its_message(void) {
  const int values[] = {1, 2};
  for (int i = 0; i < 2; i++) MPI_Send(&values[i], 1, MPI_INT, partner, 5, WORLD);
  MPI_Message message;
  for (int found = 0; !found;) MPI_Improbe(partner, 5, WORLD, &found, &message, MPI_STATUS_IGNORE);
  MPI_Recv(&in[1], 1, MPI_INT, partner, 5, WORLD, MPI_STATUS_IGNORE);
  int more = 1;
  MPI_Iprobe(partner, 5, WORLD, &more, MPI_STATUS_IGNORE);
  MPI_Request request;
  MPI_Imrecv(&in[0], 1, MPI_INT, &message, &request);
  MPI_Wait(&request, MPI_STATUS_IGNORE);
  const int right = in[0] == 1 && in[1] == 2 && !more;
  in[0] = in[1] = 0;
  return right;
}

static int a_long_message_is_truncated(int count) {
  MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
  int right = 1;
  for (int i = 0; i < 4; i++) {
    MPI_Datatype type = sends ? runs_of(count, i % 2) : runs_of(count / 2, i / 2);
    fill_runs(out, count, i % 2, 1);
    if (sends) right &= MPI_Ssend(out, 1, type, partner, 6, WORLD) == MPI_SUCCESS;
    if (!sends) {
      right &= class_of(MPI_Recv(in, 1, type, partner, 6, WORLD, MPI_STATUS_IGNORE)) == MPI_ERR_TRUNCATE;
      right &= holds_runs(in, count / 2, i / 2, 1) && in[count] == 0;
    }
    MPI_Type_free(&type);
  }
  MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_ARE_FATAL);
  return right;
}

static int a_cancelled_receive_takes_nothing(void) {
  int first = 0;
  int second = 0;
  int cancelled = 0;
  MPI_Request request;
  MPI_Status status;
  MPI_Irecv(&first, 1, MPI_INT, partner, 7, WORLD, &request);
  MPI_Cancel(&request);
  MPI_Wait(&request, &status);
  MPI_Test_cancelled(&status, &cancelled);
  MPI_Barrier(WORLD);
  MPI_Sendrecv(&ranks, 1, MPI_INT, partner, 7, &second, 1, MPI_INT, partner, 7, WORLD, MPI_STATUS_IGNORE);
  return cancelled && first == 0 && second == ranks;
}

static int a_freed_send_goes_on(int count) {
  fill_runs(out, count, 1, rank);
  MPI_Datatype type = runs_of(count, 1);
  MPI_Comm comm;
  MPI_Comm_dup(WORLD, &comm);
  MPI_Request requests[2];
  MPI_Isend(out, 1, type, partner, 8, comm, &requests[0]);
  MPI_Request_free(&requests[0]);
  MPI_Irecv(in, 1, type, partner, 8, comm, &requests[1]);
  MPI_Type_free(&type);
  MPI_Comm_free(&comm);
  MPI_Wait(&requests[1], MPI_STATUS_IGNORE);
  return holds_runs(in, count, 1, partner);
}
// NOLINTEND(clang-analyzer-optin.mpi.MPI-Checker)

// MPI does not promise it, but Open MPI does it, and programs count on it.
static int small_sends_do_not_wait_for_receives(void) {
  enum { MESSAGES = 24000, INTS = 1000 };
  int right = 1;
  for (int i = 0; i <= MESSAGES && rank == 0; i++) {
    out[INTS - 1] = i;
    MPI_Send(out, INTS, MPI_INT, partner, i == MESSAGES ? 10 : 9, WORLD);
  }
  for (int i = -1; i < MESSAGES && partner == 0; i++) {
    MPI_Recv(in, INTS, MPI_INT, 0, i < 0 ? 10 : 9, WORLD, MPI_STATUS_IGNORE);
    right &= in[INTS - 1] == (i < 0 ? MESSAGES : i);
  }
  return right;
}

int main(int count, char** arguments) {
  MPI_Init(&count, &arguments);
  begin_checks();
  CHECK(wildcards_keep_each_senders_order_and_leave_collectives_alone());
  CHECK(communicators_do_not_share_messages());
  CHECK(a_matched_probe_hides_its_message());
  CHECK(a_cancelled_receive_takes_nothing());
  CHECK(synchronous_sends_end_with_their_own_receives());
  CHECK(mixed_elements_arrive());
  CHECK(elements_may_be_cut_anywhere(0));
  CHECK(elements_may_be_cut_anywhere(1));
  CHECK(rows_of_any_width_arrive(7));
  CHECK(rows_of_any_width_arrive(20000));
  const int sizes[] = {4, 4096, LARGE};
  for (size_t i = 0; i < sizeof sizes / sizeof *sizes; i++) {
    CHECK(synchronous_send_waits_for_its_receive(sizes[i]));
    CHECK(buffered_send_needs_no_receive(sizes[i]));
    memset(in, 0, sizeof in);
    CHECK(persistent_requests_restart(sizes[i]));
    CHECK(any_layout_meets_any_other(sizes[i]));
    CHECK(a_long_message_is_truncated(sizes[i]));
    CHECK(a_freed_send_goes_on(sizes[i]));
  }
  CHECK(small_sends_do_not_wait_for_receives());
  return end_checks();
}
