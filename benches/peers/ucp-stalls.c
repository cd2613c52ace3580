/* UCX's side of stalls.h. Each end has a context and a worker of its own. */
#include "stalls.h"

#include "worker.h"

struct library {
    ucp_worker_h worker;
    ucp_ep_h ep;
    ucp_mem_h region;
};

static void open_end(struct end *end, size_t bulk_bytes) {
    struct library *own = end->library = allocate(sizeof *own);
    ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_TAG};
    ucp_worker_params_t alone = {.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                 .thread_mode = UCS_THREAD_MODE_SINGLE};
    ucp_context_h context;
    check(ucp_init(&params, NULL, &context));
    check(ucp_worker_create(context, &alone, &own->worker));
    if (bulk_bytes) end->bulk = map_memory(context, bulk_bytes, &own->region);

    ucp_address_t *address;
    size_t length;
    check(ucp_worker_get_address(own->worker, &address, &length));
    if (length > sizeof end->address) fail("UCX's address is too long", "name fewer in UCX_TLS");
    memcpy(&end->address, address, length);
}

static void connect_end(struct end *end, const struct address *peer) {
    ucp_ep_params_t to = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = (void *)peer};
    check(ucp_ep_create(end->library->worker, &to, &end->library->ep));
}

static inline void progress(struct end *end) { ucp_worker_progress(end->library->worker); }

/* Only the fields that the mask names are set. Naming the region saves UCX a look-up. */
static inline void prepare(ucp_request_param_t *param, struct end *end, enum tag tag, bool *done) {
    param->op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA |
                          (tag == BULK ? UCP_OP_ATTR_FIELD_MEMH : 0);
    param->cb.send = on_done;
    param->user_data = done;
    param->memh = end->library->region;
}

static inline void post_recv(struct end *end, enum tag tag, char *bytes, size_t length, bool *done) {
    ucp_request_param_t param;
    prepare(&param, end, tag, done);
    param.cb.recv = on_received;
    posted(ucp_tag_recv_nbx(end->library->worker, bytes, length, tag, ~0ull, &param), done);
}

/* UCX queues what it has no room for. */
static inline bool post_send(struct end *end, enum tag tag, char *bytes, size_t length, bool *done) {
    ucp_request_param_t param;
    prepare(&param, end, tag, done);
    posted(ucp_tag_send_nbx(end->library->ep, bytes, length, tag, &param), done);
    return true;
}

static bool ignored;

static inline bool send_small(struct end *end) {
    return post_send(end, SMALL, zeros, SMALL_SIZE, &ignored);
}

static inline bool send_bulk(struct end *end, char *bytes, bool *done) {
    return post_send(end, BULK, bytes, BULK_SIZE, done);
}

static bool send_greeting(struct end *end, bool *done) {
    ucp_request_param_t param;
    post_send(end, GREETING, zeros, SMALL_SIZE, &ignored);
    prepare(&param, end, GREETING, done);
    posted(ucp_ep_flush_nbx(end->library->ep, &param), done);
    return true;
}
