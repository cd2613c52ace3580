/* What every driver shares: its arguments, its two pinned processes, the clock and the statistics.
 *
 *   DRIVER VARIANT TEST SIZE COUNT TX_DEPTH RX_DEPTH
 *
 * latency, write    half a round trip     each prints the median and the 99.9th percentile of its
 * read, atomic      a whole round trip    trips, timed one by one, in microseconds
 * stream, touch     prints messages a second, up to the receiver's answer to the last
 */
#define _GNU_SOURCE
#include <errno.h>
#include <sched.h>
#include <signal.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum test { LATENCY, WRITE, READ, ATOMIC, STREAM, TOUCH, TESTS };
enum { MAX_DEPTH = 1024 };

static const char *variant;
static enum test test;
static size_t size;
static long count, warm_up, tx_depth, rx_depth;
static bool server;
/* A socket to the other process, for setting up. */
static int channel;

static _Noreturn void fail(const char *what, const char *why) {
    fprintf(stderr, "%s: %s\n", what, why);
    _exit(1);
}

#define SYSTEM(call) ((call) < 0 ? fail(#call, strerror(errno)) : (void)0)

static inline void *allocate(size_t bytes) {
    void *memory = aligned_alloc(4096, (bytes + 4095) / 4096 * 4096);
    if (!memory) fail("out of memory", "lower the size, the count or the depths");
    return memset(memory, 1, bytes);
}

static long number(const char *text, long most) {
    char *end;
    long value = strtol(text, &end, 10);
    if (*end || value < 1 || value > most) fail("a number is out of range", "see measure.h");
    return value;
}

static inline void read_arguments(int argc, char **argv) {
    static const char *names[] = {"latency", "write", "read", "atomic", "stream", "touch"};
    if (argc != 7) fail("usage", "DRIVER VARIANT TEST SIZE COUNT TX_DEPTH RX_DEPTH");
    variant = argv[1];
    while (strcmp(argv[2], names[test]))
        if (++test == TESTS) fail("no such test", "see measure.h");
    size = number(argv[3], 1 << 30);
    count = number(argv[4], 1L << 32);
    tx_depth = number(argv[5], MAX_DEPTH);
    rx_depth = number(argv[6], MAX_DEPTH);
    warm_up = count / 10 + 1;
}

static void on_server_exit(int signal, siginfo_t *info, void *context) {
    (void)signal, (void)context;
    if (info->si_status) _exit(1);
}

/* The first two CPUs allowed. */
static inline void find_cpus(int two[2]) {
    cpu_set_t cpus;
    SYSTEM(sched_getaffinity(0, sizeof cpus, &cpus));
    if (CPU_COUNT(&cpus) < 2) fail("only one CPU is allowed", "allow two");
    for (int cpu = 0, found = 0; found < 2; cpu++)
        if (CPU_ISSET(cpu, &cpus)) two[found++] = cpu;
}

static inline void pin(int cpu) {
    cpu_set_t cpus;
    CPU_ZERO(&cpus);
    CPU_SET(cpu, &cpus);
    SYSTEM(sched_setaffinity(0, sizeof cpus, &cpus));
}

/* Forks. The server takes the first CPU allowed, and the client the second. Neither outlives the
 * other's failure. */
static inline void split(void) {
    int pair[2], cpus[2];
    find_cpus(cpus);
    SYSTEM(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, pair));
    struct sigaction action = {.sa_sigaction = on_server_exit,
                               .sa_flags = SA_SIGINFO | SA_RESTART | SA_NOCLDSTOP};
    SYSTEM(sigaction(SIGCHLD, &action, NULL));
    pid_t child = fork();
    SYSTEM(child);
    server = child == 0;
    if (server) SYSTEM(prctl(PR_SET_PDEATHSIG, SIGKILL));
    channel = pair[server];
    close(pair[!server]);
    pin(cpus[!server]);
}

static inline uint64_t now_ns(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000ull + time.tv_nsec;
}

static int ascending(const void *a, const void *b) {
    uint64_t left = *(const uint64_t *)a, right = *(const uint64_t *)b;
    return (left > right) - (left < right);
}

/* As in weft, one reading of the clock ends a trip and starts the next, and percentiles are by
 * nearest rank. */
static inline __attribute__((always_inline)) void time_trips(void (*trip)(void), double share) {
    uint64_t *samples = allocate(count * sizeof *samples), last = now_ns();
    for (long i = -warm_up; i < count; i++) {
        trip();
        uint64_t now = now_ns();
        samples[i < 0 ? 0 : i] = now - last;
        last = now;
    }
    qsort(samples, count, sizeof *samples, ascending);
    printf("%.4f %.4f\n", samples[(count + 1) / 2 - 1] * share / 1e3,
           samples[(count * 999 + 999) / 1000 - 1] * share / 1e3);
    free(samples);
}

/* Both sides call it. `stream` returns, on the client, once the server has every message. */
static inline void time_stream(void (*stream)(long)) {
    stream(warm_up);
    uint64_t start = now_ns();
    stream(count);
    if (!server) printf("%.3f\n", count * 1e9 / (now_ns() - start));
}

/* Reads every byte, as weft's --touch does. */
static inline void sum(const char *bytes) {
    uint64_t total = 0, word;
    for (size_t at = 0; at + 8 <= size; at += 8) memcpy(&word, bytes + at, 8), total += word;
    for (size_t at = size / 8 * 8; at < size; at++) total += (uint8_t)bytes[at];
    __asm__ volatile("" : : "r"(total));
}
