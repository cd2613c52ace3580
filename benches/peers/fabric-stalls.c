/* libfabric's side of stalls.h. Each end has a fabric and a domain of its own.
 *
 * The shm provider leaves a file in /dev/shm for each endpoint that is not closed. Their names start
 * with FABRIC_FILES, so that the caller can remove them.
 */
#include "stalls.h"

#include "provider.h"

enum { BATCH = 64 };

struct library {
    struct fid_ep *ep;
    struct fid_cq *cq;
    struct fid_av *av;
    fi_addr_t peer;
    void *descriptor;
};

static void name_file(struct fid_ep *ep) {
    static int opened;
    const char *prefix = getenv("FABRIC_FILES");
    char name[128];
    if (!prefix || strcmp(variant, "shm")) return;
    snprintf(name, sizeof name, "%s-%d-%d", prefix, getpid(), opened++);
    TRY(fi_setname(&ep->fid, name, strlen(name) + 1));
}

static void open_end(struct end *end, size_t bulk_bytes) {
    struct library *own = end->library = allocate(sizeof *own);
    struct fi_info *info = choose(true);
    struct fi_cq_attr queue = {.format = FI_CQ_FORMAT_CONTEXT, .size = 2 * MAX_DEPTH};
    struct fid_fabric *fabric;
    struct fid_domain *domain;
    struct fid_mr *region;
    if (info->domain_attr->mr_mode & FI_MR_LOCAL)
        fail("this provider needs every buffer registered", "use tcp or shm");
    TRY(fi_fabric(info->fabric_attr, &fabric, NULL));
    TRY(fi_domain(fabric, info, &domain, NULL));
    TRY(fi_av_open(domain, &(struct fi_av_attr){.type = FI_AV_TABLE}, &own->av, NULL));
    TRY(fi_cq_open(domain, &queue, &own->cq, NULL));
    TRY(fi_endpoint(domain, info, &own->ep, NULL));
    name_file(own->ep);
    TRY(fi_ep_bind(own->ep, &own->av->fid, 0));
    TRY(fi_ep_bind(own->ep, &own->cq->fid, FI_TRANSMIT | FI_RECV));
    TRY(fi_enable(own->ep));
    TRY(fi_getname(&own->ep->fid, &end->address, &(size_t){sizeof end->address}));
    if (!bulk_bytes) return;
    end->bulk = allocate(bulk_bytes);
    TRY(fi_mr_reg(domain, end->bulk, bulk_bytes, FI_SEND | FI_RECV, 0, 0, 0, &region, NULL));
    own->descriptor = fi_mr_desc(region);
}

/* The shm provider never turns on its single copy for a name that it knows to be of this process.
 * With a slash in front, the name leads to the same file, and is treated as another process's. */
static void connect_end(struct end *end, const struct address *peer) {
    struct address alias;
    if (!strcmp(variant, "shm") && (load == SAME || load == OTHER)) {
        const char *scheme = strstr(peer->bytes, "://");
        snprintf(alias.bytes, sizeof alias, "/%.255s", scheme ? scheme + 3 : peer->bytes);
        peer = &alias;
    }
    TRY(fi_av_insert(end->library->av, peer, 1, &end->library->peer, 0, NULL));
}

static inline void progress(struct end *end) {
    struct fi_cq_entry entries[BATCH];
    long taken = fi_cq_read(end->library->cq, entries, BATCH);
    if (taken != -FI_EAGAIN) TRY(taken);
    for (long i = 0; i < taken; i++) *(bool *)entries[i].op_context = true;
}

static inline void post_recv(struct end *end, enum tag tag, char *bytes, size_t length, bool *done) {
    void *descriptor = tag == BULK ? end->library->descriptor : NULL;
    TRY(fi_trecv(end->library->ep, bytes, length, descriptor, FI_ADDR_UNSPEC, tag, 0, done));
}

static inline bool accepted(long sent) {
    if (sent != -FI_EAGAIN) TRY(sent);
    return sent == 0;
}

static inline bool send_small(struct end *end) {
    return accepted(fi_tinject(end->library->ep, zeros, SMALL_SIZE, end->library->peer, SMALL));
}

static inline bool send_bulk(struct end *end, char *bytes, bool *done) {
    struct library *own = end->library;
    return accepted(fi_tsend(own->ep, bytes, BULK_SIZE, own->descriptor, own->peer, BULK, done));
}

static bool send_greeting(struct end *end, bool *done) {
    struct fi_msg_tagged message = {.msg_iov = &(struct iovec){zeros, SMALL_SIZE},
                                    .iov_count = 1,
                                    .addr = end->library->peer,
                                    .tag = GREETING,
                                    .context = done};
    return accepted(fi_tsendmsg(end->library->ep, &message, FI_COMPLETION | FI_TRANSMIT_COMPLETE));
}
