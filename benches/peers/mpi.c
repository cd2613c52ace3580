/*
 * Latency, message rate and bandwidth between two MPI ranks. Rank 0 prints a line for each: its name and its figure.
 *
 * Latency is half the median round trip. A stream is windows of nonblocking sends, each answered by one short message.
 */

#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { TRIPS = 20000, WINDOW = 64 };
static int rank;

static int by_value(const void *a, const void *b)
{
	return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static double latency_us(void)
{
	static double times[TRIPS];
	char bytes[8] = { 0 };
	for (int trip = -TRIPS / 10; trip < TRIPS; trip++) {
		double start = MPI_Wtime();
		if (rank == 0)
			MPI_Send(bytes, sizeof bytes, MPI_BYTE, 1, 0, MPI_COMM_WORLD);
		MPI_Recv(bytes, sizeof bytes, MPI_BYTE, !rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
		if (rank == 1)
			MPI_Send(bytes, sizeof bytes, MPI_BYTE, 0, 0, MPI_COMM_WORLD);
		times[trip < 0 ? 0 : trip] = MPI_Wtime() - start;
	}
	qsort(times, TRIPS, sizeof *times, by_value);
	return times[TRIPS / 2] / 2 * 1e6;
}

/* Messages a second. Each of a window's receives has a buffer of its own. */
static double stream(size_t len, int window, int windows)
{
	char *bytes = malloc(len * window);
	MPI_Request requests[WINDOW];
	MPI_Status statuses[WINDOW];
	double start = 0;
	memset(bytes, 1, len * window);
	for (int round = -windows / 10; round < windows; round++) {
		if (round == 0)
			start = MPI_Wtime();
		for (int i = 0; i < window; i++) {
			if (rank == 0)
				MPI_Isend(bytes, len, MPI_BYTE, 1, 1, MPI_COMM_WORLD, &requests[i]);
			else
				MPI_Irecv(bytes + i * len, len, MPI_BYTE, 0, 1, MPI_COMM_WORLD, &requests[i]);
		}
		MPI_Waitall(window, requests, statuses);
		if (rank == 0)
			MPI_Recv(NULL, 0, MPI_BYTE, 1, 2, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
		else
			MPI_Send(NULL, 0, MPI_BYTE, 0, 2, MPI_COMM_WORLD);
	}
	double rate = (double)window * windows / (MPI_Wtime() - start);
	free(bytes);
	return rate;
}

int main(int argc, char **argv)
{
	MPI_Init(&argc, &argv);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	double latency = latency_us(), rate = stream(8, WINDOW, 1000) / 1e6;
	double medium = stream(1 << 16, WINDOW, 200) / 16, large = stream(1 << 20, 16, 60);
	if (rank == 0)
		printf("latency %f\nrate %f\n64k %f\n1m %f\n", latency, rate, medium, large);
	return MPI_Finalize();
}
