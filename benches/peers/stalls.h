/* A small message's latency while its endpoint, the hub, has other things to do. It is written once
 * for UCX and libfabric, and follows benches/gauges/src/bin/limits/stalls.rs step for step.
 *
 *   DRIVER VARIANT LOAD MILLISECONDS
 *
 * alone       nothing else
 * same        the partner streams 1 MiB messages to the hub
 * other       another endpoint does, from another thread
 * visitors    processes connect, send one message, and end without closing anything
 *
 * One thread on the first CPU drives the hub and its partner, and everything else has the second.
 * It prints the median, the 99.9th percentile and the worst half round trip in microseconds, then
 * the number of trips, and the stream's MiB/s.
 */
#include "measure.h"

#include <pthread.h>
#include <spawn.h>
#include <stdatomic.h>

enum load { ALONE, SAME, OTHER, VISITS, LOADS };
enum tag { SMALL = 1, BULK, GREETING };
enum { SMALL_SIZE = 8, BULK_SIZE = 1 << 20, WINDOW = 4, VISITORS = 10, WARM_UP_NS = 20000000 };

struct address {
    char bytes[2048];
};

/* An endpoint that shares nothing with the others, and sends to one peer. */
struct end {
    struct library *library;
    struct address address;
    /* WINDOW bulk buffers, each with whether its operation has completed. */
    char *bulk;
    bool done[WINDOW];
};

/* What a library's driver provides. An operation sets `*done` when it completes. A send returns false
 * if there is no room for it yet. */
static void open_end(struct end *end, size_t bulk_bytes);
static void connect_end(struct end *end, const struct address *peer);
static inline void progress(struct end *end);
static inline void post_recv(struct end *end, enum tag tag, char *bytes, size_t length, bool *done);
static inline bool send_small(struct end *end);
static inline bool send_bulk(struct end *end, char *bytes, bool *done);
/* It completes once the sender may exit. */
static bool send_greeting(struct end *end, bool *done);

static char zeros[SMALL_SIZE];
static struct end hub, partner;
static enum load load;
static uint64_t turn_ns;
static int cpus[2];
static bool is_streaming, is_greeted;
static long bulk_received, greetings;
static atomic_bool are_ready, has_finished;

static void open_streamer(struct end *end) {
    open_end(end, WINDOW * BULK_SIZE);
    memset(end->bulk, 1, WINDOW * BULK_SIZE);
    memset(end->done, true, sizeof end->done);
}

static inline void pump(struct end *end) {
    for (int i = 0; i < WINDOW; i++) {
        if (!end->done[i]) continue;
        end->done[i] = false;
        if (!send_bulk(end, end->bulk + i * BULK_SIZE, &end->done[i])) end->done[i] = true;
    }
}

/* Says that it is ready, and goes when its input closes. */
static _Noreturn void visit(void) {
    static struct end end;
    bool done = false;
    char byte;
    if (read(0, &hub.address, sizeof hub.address) != sizeof hub.address)
        fail("a visitor has no address", "let the driver start it");
    SYSTEM(prctl(PR_SET_PDEATHSIG, SIGKILL));
    open_end(&end, 0);
    SYSTEM(write(0, "", 1));
    SYSTEM(read(0, &byte, 1));
    connect_end(&end, &hub.address);
    while (!send_greeting(&end, &done)) progress(&end), usleep(100);
    while (progress(&end), !done) usleep(100);
    _exit(0);
}

/* Returns a socket to the visitor, once it is ready. */
static int start_visitor(pid_t *pid) {
    char *words[] = {"visitor", (char *)variant, NULL}, byte;
    int pair[2];
    posix_spawn_file_actions_t actions;
    SYSTEM(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, pair));
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, pair[1], 0);
    int error = posix_spawn(pid, "/proc/self/exe", &actions, NULL, words, environ);
    if (error) fail("a visitor could not start", strerror(error));
    posix_spawn_file_actions_destroy(&actions);
    close(pair[1]);
    SYSTEM(write(pair[0], &hub.address, sizeof hub.address));
    if (read(pair[0], &byte, 1) != 1) fail("a visitor could not start", "its reason is above");
    return pair[0];
}

/* All start before the turn, so that their pace does not depend on how long a start takes. */
static void send_visitors(void) {
    pid_t pids[VISITORS];
    int sockets[VISITORS], status;
    for (int i = 0; i < VISITORS; i++) sockets[i] = start_visitor(&pids[i]);
    are_ready = true;
    uint64_t start = now_ns();
    for (int i = 0; i < VISITORS; i++) {
        uint64_t due = start + turn_ns * (i + 1) / (VISITORS + 1), now = now_ns();
        if (now < due) usleep((due - now) / 1000);
        close(sockets[i]);
        SYSTEM(waitpid(pids[i], &status, 0));
        if (status) fail("a visitor could not connect", "its reason is above");
    }
}

/* A stream goes on until the process ends. */
static void *run_others(void *unused) {
    static _Alignas(128) struct end end;
    pin(cpus[1]);
    if (load == VISITS) send_visitors();
    if (load == OTHER) {
        open_streamer(&end);
        connect_end(&end, &hub.address);
        for (;;) pump(&end), progress(&end);
    }
    has_finished = true;
    return unused;
}

static inline void await_bulk(int i) {
    hub.done[i] = false;
    post_recv(&hub, BULK, hub.bulk + i * BULK_SIZE, BULK_SIZE, &hub.done[i]);
}

static void await_greeting(void) {
    static char bytes[SMALL_SIZE];
    is_greeted = false;
    post_recv(&hub, GREETING, bytes, SMALL_SIZE, &is_greeted);
}

static inline void poll_both(void) {
    progress(&partner);
    progress(&hub);
    if (is_streaming) pump(&partner);
    for (int i = 0; i < WINDOW; i++)
        if (hub.done[i]) bulk_received++, await_bulk(i);
    if (is_greeted) greetings++, await_greeting();
}

static inline void pass(struct end *from, struct end *to) {
    static char bytes[SMALL_SIZE];
    static bool done;
    done = false;
    post_recv(to, SMALL, bytes, SMALL_SIZE, &done);
    /* A refused message takes the next room, ahead of the stream, which could starve it. */
    while (!send_small(from)) progress(&partner), progress(&hub);
    do poll_both();
    while (!done);
}

static uint64_t *times;
static long trip_count;

/* Makes round trips until `is_done`, which is told the time so far, and keeps their `times`. */
static inline __attribute__((always_inline)) void trips(bool (*is_done)(uint64_t)) {
    static long room;
    uint64_t first = now_ns(), end;
    trip_count = 0;
    do {
        if (trip_count == room && !(times = realloc(times, (room = 2 * room + 1) * sizeof *times)))
            fail("out of memory", "shorten the turn");
        uint64_t start = now_ns();
        pass(&partner, &hub);
        pass(&hub, &partner);
        end = now_ns();
        times[trip_count++] = end - start;
    } while (!is_done(end - first));
}

static bool is_warm(uint64_t time) { return time >= WARM_UP_NS; }

static bool is_loaded(uint64_t time) {
    (void)time;
    return load == ALONE ? has_finished : load == VISITS ? are_ready : bulk_received >= 4 * WINDOW;
}

static bool is_over(uint64_t time) {
    return time >= turn_ns && (load != VISITS || (greetings == VISITORS && has_finished));
}

/* A library's own threads inherit the second CPU, where they do not disturb the hub. */
static void open_scene(void) {
    find_cpus(cpus);
    pin(cpus[1]);
    open_streamer(&hub);
    open_streamer(&partner);
    connect_end(&partner, &hub.address);
    connect_end(&hub, &partner.address);
    pin(cpus[0]);
    for (int i = 0; i < WINDOW; i++) await_bulk(i);
    await_greeting();
}

int main(int argc, char **argv) {
    static const char *names[] = {"alone", "same", "other", "visitors"};
    if (argc == 2 && !strcmp(argv[0], "visitor")) variant = argv[1], visit();
    if (argc != 4) fail("usage", "DRIVER VARIANT LOAD MILLISECONDS");
    variant = argv[1];
    while (strcmp(argv[2], names[load]))
        if (++load == LOADS) fail("no such load", "see stalls.h");
    turn_ns = number(argv[3], 65535) * 1000000;

    open_scene();
    trips(is_warm);
    is_streaming = load == SAME;
    pthread_t thread;
    int error = pthread_create(&thread, NULL, run_others, NULL);
    if (error) fail("a thread could not start", strerror(error));
    trips(is_loaded);
    uint64_t start = now_ns();
    long before = bulk_received;
    trips(is_over);
    double bandwidth = (bulk_received - before) * 1e9 / (now_ns() - start);

    qsort(times, trip_count, sizeof *times, ascending);
    printf("%.4f %.4f %.4f %ld %.4f\n", times[trip_count / 2] / 2e3,
           times[trip_count * 999 / 1000] / 2e3, times[trip_count - 1] / 2e3, trip_count, bandwidth);
    fflush(stdout);
    _exit(0);
}
