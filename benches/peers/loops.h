/* The tests, written once for UCX and libfabric, in the shape of weft's own loops.
 *
 * With PACED set, a stream's receiver returns credits, so that no message finds its receive
 * missing. Without it the sender runs free. Either can be the faster.
 */
#include "measure.h"

enum { SMALL_RING = 8, CREDIT_SIZE = 8 };

/* What a library's driver provides. An operation sets `*done` when it completes. Remote accesses go
 * to the start of the other side's memory. */
static char *open_link(size_t bytes);
static void close_link(void);
static inline void progress(void);
static inline void post_send(char *bytes, size_t length, bool *done);
static inline void post_recv(char *bytes, size_t length, bool *done);
static inline void post_write(char *bytes, bool *done);
static inline void post_read(char *bytes, bool *done);
static inline void post_fetch_add(char *operand, char *old, bool *done);

/* Buffers that are used in turn. With a stride of 0 they are all the same one. */
static struct ring {
    char *base;
    size_t length, stride;
    long depth, next;
    bool done[MAX_DEPTH];
} tx, rx;

/* Sends `length` bytes to the other process, and puts the other's in `theirs`. */
static void trade(const void *ours, size_t length, void *theirs, size_t room) {
    SYSTEM(write(channel, ours, length));
    ssize_t got = read(channel, theirs, room);
    if (got <= 0) fail("the other process has gone", "its reason is above");
}

/* Keeps the library going until the other process is here too. */
static void meet(void) {
    char byte = 0;
    SYSTEM(write(channel, &byte, 1));
    while (recv(channel, &byte, 1, MSG_DONTWAIT) < 0)
        for (int i = 0; i < 1000; i++) progress();
}

static inline char *buffer(struct ring *ring) { return ring->base + ring->next * ring->stride; }

/* Waits for the next buffer's operation. */
static inline char *await(struct ring *ring) {
    while (!ring->done[ring->next]) progress();
    return buffer(ring);
}

/* Moves on, and returns the flag for a new operation on the buffer that was next. */
static inline bool *advance(struct ring *ring) {
    bool *done = &ring->done[ring->next];
    *done = false;
    if (++ring->next == ring->depth) ring->next = 0;
    return done;
}

static inline void send_next(void) {
    char *bytes = await(&tx);
    post_send(bytes, tx.length, advance(&tx));
}

static inline void recycle(void) {
    char *bytes = await(&rx);
    post_recv(bytes, rx.length, advance(&rx));
}

/* Each side sends first, and posts its receive again while the message travels. */
static inline void message_trip(void) {
    await(&rx);
    send_next();
    recycle();
}

static uint8_t marker;

static inline void write_marker(void) {
    char *bytes = await(&tx);
    bytes[size - 1] = marker;
    post_write(bytes, advance(&tx));
}

static inline void write_trip(void) {
    marker++;
    if (!server) write_marker();
    while (((volatile uint8_t *)rx.base)[size - 1] != marker) progress();
    if (server) write_marker();
}

static inline void read_trip(void) {
    post_read(tx.base, advance(&tx));
    await(&tx);
}

static inline void atomic_trip(void) {
    post_fetch_add(tx.base, rx.base, advance(&tx));
    await(&tx);
}

static void stream(long messages) {
    long step = getenv("PACED") ? (rx_depth + 3) / 4 : messages + 1, credits = 0;
    if (server) {
        for (long i = 0, due = step; i < messages; i++) {
            if (test == TOUCH) sum(await(&rx));
            recycle();
            if (--due == 0) send_next(), due = step;
        }
        send_next();
        return;
    }
    long allowed = step > messages ? messages : rx_depth;
    for (long i = 0; i < messages; i++) {
        if (i == allowed) recycle(), credits++, allowed += step;
        if (test == TOUCH) memset(await(&tx), (uint8_t)i, size);
        send_next();
    }
    for (; credits <= messages / step; credits++) recycle();
}

static size_t shape(struct ring *ring, size_t length, long depth, bool distinct) {
    size_t stride = (length + 63) / 64 * 64;
    *ring = (struct ring){.length = length, .stride = distinct ? stride : 0, .depth = depth};
    memset(ring->done, true, sizeof ring->done);
    return (stride * (distinct ? depth : 1) + 4095) / 4096 * 4096;
}

/* Untouched messages all use one buffer a side, which is kindest to the caches. */
static void open_rings(void) {
    size_t rx_bytes, tx_bytes;
    if (test < STREAM) {
        rx_bytes = shape(&rx, size, 2, false);
        tx_bytes = shape(&tx, size, test <= WRITE ? 2 : 1, test == WRITE);
    } else if (server) {
        rx_bytes = shape(&rx, size, rx_depth, test == TOUCH);
        tx_bytes = shape(&tx, CREDIT_SIZE, SMALL_RING, false);
    } else {
        rx_bytes = shape(&rx, CREDIT_SIZE, SMALL_RING, false);
        tx_bytes = shape(&tx, size, tx_depth, test == TOUCH);
    }
    rx.base = memset(open_link(rx_bytes + tx_bytes), 0, rx_bytes + tx_bytes);
    tx.base = memset(rx.base + rx_bytes, 1, tx_bytes);
    if (test == LATENCY || test >= STREAM)
        for (long i = 0; i < rx.depth; i++) recycle();
}

static void serve_trips(void) {
    if (test == LATENCY)
        for (long i = 0; i <= warm_up + count; i++) message_trip();
    if (test == WRITE)
        for (long i = 0; i < warm_up + count; i++) write_trip();
}

int main(int argc, char **argv) {
    read_arguments(argc, argv);
    split();
    open_rings();
    meet();
    if (test >= STREAM) time_stream(stream);
    else if (server) serve_trips();
    else if (test == LATENCY) send_next(), time_trips(message_trip, 0.5), await(&rx);
    else if (test == WRITE) time_trips(write_trip, 0.5);
    else if (test == READ) time_trips(read_trip, 1);
    else time_trips(atomic_trip, 1);
    meet();
    fflush(stdout);
    close_link();
    if (!server) wait(NULL);
    _exit(0);
}
