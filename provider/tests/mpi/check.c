/* Point to point, collectives and RMA on any number of ranks above one, with every result checked. */

#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(condition)                                                                   \
	do {                                                                               \
		if (!(condition)) {                                                        \
			fprintf(stderr, "rank %d, line %d: %s\n", rank, __LINE__, #condition); \
			MPI_Abort(WORLD, 1);                                               \
		}                                                                          \
	} while (0)
#define WORLD MPI_COMM_WORLD

enum { LONGEST = 300000, ROUNDS = 20 };
static const int lengths[] = { 0, 1, 100, 300, 2048, 2049, 20000, LONGEST };
enum { LENGTHS = sizeof lengths / sizeof *lengths };
static int rank, size, next, previous;
static int out[LONGEST], in[LONGEST];

static void fill(int seed, int length)
{
	for (int i = 0; i < length; i++)
		out[i] = seed * 1000003 + i;
}

static int holds(const int *numbers, int seed, int length)
{
	for (int i = 0; i < length; i++)
		if (numbers[i] != seed * 1000003 + i)
			return 0;
	return 1;
}

static void ring(void)
{
	for (int i = 0; i < LENGTHS; i++) {
		fill(rank + i, lengths[i]);
		MPI_Sendrecv(out, lengths[i], MPI_INT, next, i, in, LONGEST, MPI_INT, previous, i, WORLD,
			     MPI_STATUS_IGNORE);
		CHECK(holds(in, previous + i, lengths[i]));
	}
	MPI_Datatype every_other;
	MPI_Type_vector(5000, 1, 2, MPI_INT, &every_other);
	MPI_Type_commit(&every_other);
	fill(rank, 10000);
	MPI_Sendrecv(out, 1, every_other, next, 0, in, 5000, MPI_INT, previous, 0, WORLD, MPI_STATUS_IGNORE);
	for (int i = 0; i < 5000; i++)
		CHECK(in[i] == previous * 1000003 + 2 * i);
	MPI_Type_free(&every_other);
}

/* Each sender's messages come in its order, whatever their lengths. Every other one is probed for. */
static void wildcards(void)
{
	int *seen = calloc(size, sizeof *seen);
	for (int i = 0; rank != 0 && i < LENGTHS; i++) {
		fill(rank + i, lengths[i]);
		MPI_Send(out, lengths[i], MPI_INT, 0, i, WORLD);
	}
	for (int i = 0; rank == 0 && i < LENGTHS * (size - 1); i++) {
		MPI_Status status;
		MPI_Message message;
		int count;
		if (i % 2) {
			MPI_Mprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &message, &status);
			MPI_Mrecv(in, LONGEST, MPI_INT, &message, MPI_STATUS_IGNORE);
		} else {
			MPI_Recv(in, LONGEST, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &status);
		}
		MPI_Get_count(&status, MPI_INT, &count);
		CHECK(status.MPI_TAG == seen[status.MPI_SOURCE]++ && count == lengths[status.MPI_TAG]);
		CHECK(holds(in, status.MPI_SOURCE + status.MPI_TAG, count));
	}
	free(seen);
}

static void synchronous_sends(void)
{
	MPI_Request request;
	MPI_Status status;
	int done;
	fill(rank, 10);
	MPI_Issend(out, 10, MPI_INT, next, 7, WORLD, &request);
	MPI_Probe(previous, 7, WORLD, &status);
	MPI_Barrier(WORLD);
	MPI_Test(&request, &done, MPI_STATUS_IGNORE);
	CHECK(!done);
	MPI_Barrier(WORLD);
	MPI_Recv(in, 10, MPI_INT, previous, 7, WORLD, MPI_STATUS_IGNORE);
	MPI_Wait(&request, MPI_STATUS_IGNORE);
	CHECK(holds(in, previous, 10));

	MPI_Irecv(in, 1, MPI_INT, MPI_ANY_SOURCE, 99, WORLD, &request);
	MPI_Cancel(&request);
	MPI_Wait(&request, &status);
	MPI_Test_cancelled(&status, &done);
	CHECK(done);
}

static void collectives(void)
{
	for (int i = 0; i < LENGTHS; i++) {
		int length = lengths[i], share = length / size;
		fill(rank, length);
		MPI_Allreduce(out, in, length, MPI_INT, MPI_MAX, WORLD);
		CHECK(holds(in, size - 1, length));
		MPI_Allgather(out, share, MPI_INT, in, share, MPI_INT, WORLD);
		for (int from = 0; from < size; from++)
			CHECK(holds(in + from * share, from, share));
		MPI_Alltoall(out, share, MPI_INT, in, share, MPI_INT, WORLD);
		for (int at = 0; at < share * size; at++)
			CHECK(in[at] == at / share * 1000003 + rank * share + at % share);
		MPI_Bcast(out, length, MPI_INT, i % size, WORLD);
		CHECK(holds(out, i % size, length));
	}
}

static void puts_and_gets(void)
{
	int *memory;
	MPI_Win window;
	MPI_Win_allocate(sizeof in, sizeof *in, MPI_INFO_NULL, WORLD, &memory, &window);
	for (int i = 0; i < LENGTHS; i++) {
		fill(rank + i, lengths[i]);
		MPI_Win_fence(0, window);
		MPI_Put(out, lengths[i], MPI_INT, next, 0, lengths[i], MPI_INT, window);
		MPI_Win_fence(0, window);
		CHECK(holds(memory, previous + i, lengths[i]));
		MPI_Get(in, lengths[i], MPI_INT, next, 0, lengths[i], MPI_INT, window);
		MPI_Win_fence(MPI_MODE_NOSUCCEED, window);
		CHECK(holds(in, rank + i, lengths[i]));
	}
	MPI_Win_free(&window);
}

/* Word 0 is counted under a lock, 1 by fetching, 2 by swapping, and the rest by accumulating. */
static void count_under_locks(MPI_Info info)
{
	enum { WORDS = 100 };
	long words[WORDS] = { 0 }, ones[WORDS], one = 1, seen, last = -1;
	MPI_Win window;
	for (int i = 0; i < WORDS; i++)
		ones[i] = 1;
	MPI_Win_create(words, sizeof words, sizeof *words, info, WORLD, &window);
	for (int round = 0; round < ROUNDS; round++) {
		MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 0, 0, window);
		MPI_Get(&seen, 1, MPI_LONG, 0, 0, 1, MPI_LONG, window);
		MPI_Win_flush(0, window);
		seen++;
		MPI_Put(&seen, 1, MPI_LONG, 0, 0, 1, MPI_LONG, window);
		MPI_Win_unlock(0, window);

		MPI_Win_lock(MPI_LOCK_SHARED, 0, 0, window);
		MPI_Accumulate(ones, WORDS - 3, MPI_LONG, 0, 3, WORDS - 3, MPI_LONG, MPI_SUM, window);
		MPI_Fetch_and_op(&one, &seen, MPI_LONG, 0, 1, MPI_SUM, window);
		MPI_Win_flush(0, window);
		CHECK(seen > last);
		last = seen;
		for (long expected = -1, found = 0, wanted; found != expected;) {
			expected = found, wanted = found + 1;
			MPI_Compare_and_swap(&wanted, &expected, &found, MPI_LONG, 0, 2, window);
			MPI_Win_flush(0, window);
		}
		MPI_Win_unlock(0, window);
	}
	MPI_Barrier(WORLD);
	long all[WORDS];
	MPI_Win_lock(MPI_LOCK_SHARED, 0, 0, window);
	MPI_Get_accumulate(NULL, 0, MPI_LONG, all, WORDS, MPI_LONG, 0, 0, WORDS, MPI_LONG, MPI_NO_OP, window);
	MPI_Win_unlock(0, window);
	for (int i = 0; i < WORDS; i++)
		CHECK(all[i] == ROUNDS * size);
	MPI_Win_free(&window);
}

/* MPICH uses the provider's atomics only for a window with these hints. */
static void locks_and_accumulates(void)
{
	MPI_Info info;
	MPI_Info_create(&info);
	count_under_locks(info);
	MPI_Info_set(info, "accumulate_ops", "same_op");
	MPI_Info_set(info, "disable_shm_accumulate", "true");
	count_under_locks(info);
	MPI_Info_free(&info);
}

static void dynamic_window(void)
{
	MPI_Win window;
	MPI_Aint mine, theirs;
	MPI_Win_create_dynamic(MPI_INFO_NULL, WORLD, &window);
	MPI_Win_attach(window, in, sizeof in);
	MPI_Get_address(in, &mine);
	MPI_Sendrecv(&mine, 1, MPI_AINT, previous, 0, &theirs, 1, MPI_AINT, next, 0, WORLD, MPI_STATUS_IGNORE);
	fill(rank, 20000);
	MPI_Win_fence(0, window);
	MPI_Put(out, 20000, MPI_INT, next, theirs, 20000, MPI_INT, window);
	MPI_Win_fence(MPI_MODE_NOSUCCEED, window);
	CHECK(holds(in, previous, 20000));
	MPI_Win_detach(window, in);
	MPI_Win_free(&window);
}

int main(int argc, char **argv)
{
	static const struct {
		const char *name;
		void (*run)(void);
	} parts[] = {
#define PART(name) { #name, name }
		PART(ring),	     PART(wildcards),		  PART(synchronous_sends), PART(collectives),
		PART(puts_and_gets), PART(locks_and_accumulates), PART(dynamic_window),
	};
	MPI_Init(&argc, &argv);
	MPI_Comm_rank(WORLD, &rank);
	MPI_Comm_size(WORLD, &size);
	next = (rank + 1) % size, previous = (rank + size - 1) % size;
	for (size_t i = 0; i < sizeof parts / sizeof *parts; i++) {
		if (argc > 1 && strcmp(argv[1], parts[i].name))
			continue;
		parts[i].run();
		MPI_Barrier(WORLD);
		if (rank == 0)
			printf("%s passed on %d ranks\n", parts[i].name, size);
		fflush(stdout);
	}
	return MPI_Finalize();
}
