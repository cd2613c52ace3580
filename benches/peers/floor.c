/* What the machine itself costs, with no library in between. VARIANT is `tcp` or `shm`.
 *
 * tcp spins on non-blocking calls over loopback. On shm, `latency` bounces one word whatever the
 * size, and `stream` is one memcpy a message on one core. The depths are not used.
 */
#include "measure.h"

#include <arpa/inet.h>
#include <netinet/tcp.h>
#include <stdatomic.h>
#include <sys/mman.h>

static int connection;
static char *source, *target;
static struct {
    _Alignas(128) _Atomic long sequence;
} *lines;

static size_t moved(ssize_t result) {
    if (result == 0) fail("the other process has gone", "its reason is above");
    if (result < 0 && errno != EAGAIN) fail("TCP", strerror(errno));
    return result < 0 ? 0 : result;
}

static void tcp_send(size_t length) {
    for (size_t at = 0; at < length;) at += moved(send(connection, source + at, length - at, MSG_DONTWAIT));
}

static void tcp_recv(size_t length) {
    for (size_t at = 0; at < length;) at += moved(recv(connection, target + at, length - at, MSG_DONTWAIT));
}

/* As in the libraries' loops, the client reads the clock while its message travels. */
static inline void tcp_trip(void) { tcp_recv(size), tcp_send(size); }

static inline void shm_trip(void) {
    static long seen;
    seen++;
    while (atomic_load_explicit(&lines[!server].sequence, memory_order_acquire) != seen) {}
    atomic_store_explicit(&lines[server].sequence, seen + !server, memory_order_release);
}

static void tcp_stream(long messages) {
    for (long i = 0; i < messages; i++) {
        if (test == TOUCH && !server) memset(source, (uint8_t)i, size);
        (server ? tcp_recv : tcp_send)(size);
        if (test == TOUCH && server) sum(target);
    }
    (server ? tcp_send : tcp_recv)(1);
}

static void copy_stream(long messages) {
    for (long i = 0; i < messages && !server; i++) {
        memcpy(target, source, size);
        __asm__ volatile("" : : "r"(target) : "memory");
    }
}

static void split_over_tcp(void) {
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    socklen_t length = sizeof address;
    int listener = socket(AF_INET, SOCK_STREAM, 0);
    SYSTEM(bind(listener, (void *)&address, length));
    SYSTEM(listen(listener, 1));
    SYSTEM(getsockname(listener, (void *)&address, &length));
    split();
    SYSTEM(connection = server ? accept(listener, NULL, NULL) : socket(AF_INET, SOCK_STREAM, 0));
    if (!server) SYSTEM(connect(connection, (void *)&address, length));
    SYSTEM(setsockopt(connection, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int)));
}

int main(int argc, char **argv) {
    read_arguments(argc, argv);
    bool tcp = !strcmp(variant, "tcp");
    if (test != LATENCY && test != STREAM && !(test == TOUCH && tcp))
        fail("the bare transport has no such test", "see floor.c");
    lines = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (lines == MAP_FAILED) fail("mmap", strerror(errno));
    (tcp ? split_over_tcp : split)();
    source = allocate(size), target = allocate(size);

    if (test != LATENCY) time_stream(tcp ? tcp_stream : copy_stream);
    else if (server)
        for (long i = 0; i <= warm_up + count; i++) tcp ? tcp_trip() : shm_trip();
    else if (tcp) tcp_send(size), time_trips(tcp_trip, 0.5), tcp_recv(size);
    else atomic_store(&lines[0].sequence, 1), time_trips(shm_trip, 0.5);
    if (!server) wait(NULL);
}
