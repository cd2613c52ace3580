/* libfabric's side of loops.h. Whatever fits is injected. */
#include "loops.h"

#include "provider.h"

#define POST(call)                                         \
    do {                                                   \
        long result;                                       \
        while ((result = (call)) == -FI_EAGAIN) progress(); \
        if (result < 0) fail(#call, fi_strerror(-result)); \
    } while (0)

enum { TAG = 1, BATCH = 64 };

static struct fid_ep *ep;
static struct fid_cq *cq;
static fi_addr_t peer;
static void *descriptor;
static size_t inject_size;
static struct card {
    char name[256];
    uint64_t address, key;
} remote;

static inline void progress(void) {
    struct fi_cq_entry entries[BATCH];
    long taken = fi_cq_read(cq, entries, BATCH);
    if (taken != -FI_EAGAIN) TRY(taken);
    for (long i = 0; i < taken; i++) *(bool *)entries[i].op_context = true;
}

static inline void post_send(char *bytes, size_t length, bool *done) {
    *done = length <= inject_size;
    if (*done) POST(fi_tinject(ep, bytes, length, peer, TAG));
    else POST(fi_tsend(ep, bytes, length, descriptor, peer, TAG, done));
}

static inline void post_recv(char *bytes, size_t length, bool *done) {
    POST(fi_trecv(ep, bytes, length, descriptor, FI_ADDR_UNSPEC, TAG, 0, done));
}

static inline void post_write(char *bytes, bool *done) {
    *done = size <= inject_size;
    if (*done) POST(fi_inject_write(ep, bytes, size, peer, remote.address, remote.key));
    else POST(fi_write(ep, bytes, size, descriptor, peer, remote.address, remote.key, done));
}

static inline void post_read(char *bytes, bool *done) {
    POST(fi_read(ep, bytes, size, descriptor, peer, remote.address, remote.key, done));
}

static inline void post_fetch_add(char *operand, char *old, bool *done) {
    POST(fi_fetch_atomic(ep, operand, 1, descriptor, old, descriptor, peer, remote.address,
                         remote.key, FI_UINT64, FI_SUM, done));
}

static char *open_link(size_t bytes) {
    bool tagged = test == LATENCY || test >= STREAM;
    struct fi_info *info = choose(tagged);
    struct fi_cq_attr queue = {.format = FI_CQ_FORMAT_CONTEXT, .size = 2 * MAX_DEPTH};
    struct fid_fabric *fabric;
    struct fid_domain *domain;
    struct fid_av *av;
    struct fid_mr *region;
    inject_size = info->tx_attr->inject_size;
    TRY(fi_fabric(info->fabric_attr, &fabric, NULL));
    TRY(fi_domain(fabric, info, &domain, NULL));
    TRY(fi_av_open(domain, &(struct fi_av_attr){.type = FI_AV_TABLE}, &av, NULL));
    TRY(fi_cq_open(domain, &queue, &cq, NULL));
    TRY(fi_endpoint(domain, info, &ep, NULL));
    TRY(fi_ep_bind(ep, &av->fid, 0));
    TRY(fi_ep_bind(ep, &cq->fid, FI_TRANSMIT | FI_RECV));
    TRY(fi_enable(ep));

    char *memory = allocate(bytes);
    uint64_t access = tagged ? FI_SEND | FI_RECV : FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE;
    TRY(fi_mr_reg(domain, memory, bytes, access, 0, 0, 0, &region, NULL));
    descriptor = fi_mr_desc(region);

    struct card own = {.key = fi_mr_key(region)};
    if (info->domain_attr->mr_mode & FI_MR_VIRT_ADDR) own.address = (uintptr_t)memory;
    TRY(fi_getname(&ep->fid, own.name, &(size_t){sizeof own.name}));
    trade(&own, sizeof own, &remote, sizeof remote);
    TRY(fi_av_insert(av, remote.name, 1, &peer, 0, NULL));
    return memory;
}

/* This removes the shm provider's file. */
static void close_link(void) { fi_close(&ep->fid); }
