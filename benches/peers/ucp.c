/* UCX's side of loops.h.
 *
 * ucx_perftest will not do: its percentile covers only the last 2,048 trips, and it cannot touch
 * its buffers.
 */
#include "loops.h"

#include "worker.h"

enum { TAG = 1, ROOM = 8192, ZERO_COPY_SIZE = 1024 };

static ucp_worker_h worker;
static ucp_ep_h ep;
static ucp_mem_h region;
static ucp_rkey_h key;
static uint64_t remote;

static inline void progress(void) { ucp_worker_progress(worker); }

/* Only the fields that the mask names are set. Naming the region saves UCX a look-up. */
static inline void prepare(ucp_request_param_t *param, size_t length, bool *done) {
    param->op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA |
                          (length >= ZERO_COPY_SIZE ? UCP_OP_ATTR_FIELD_MEMH : 0);
    param->cb.send = on_done;
    param->user_data = done;
    param->memh = region;
}

static inline void post_send(char *bytes, size_t length, bool *done) {
    ucp_request_param_t param;
    prepare(&param, length, done);
    if (test >= STREAM) param.op_attr_mask |= UCP_OP_ATTR_FLAG_MULTI_SEND;
    posted(ucp_tag_send_nbx(ep, bytes, length, TAG, &param), done);
}

static inline void post_recv(char *bytes, size_t length, bool *done) {
    ucp_request_param_t param;
    prepare(&param, length, done);
    param.cb.recv = on_received;
    posted(ucp_tag_recv_nbx(worker, bytes, length, TAG, ~0ull, &param), done);
}

static inline void post_write(char *bytes, bool *done) {
    ucp_request_param_t param;
    prepare(&param, size, done);
    posted(ucp_put_nbx(ep, bytes, size, remote, key, &param), done);
}

static inline void post_read(char *bytes, bool *done) {
    ucp_request_param_t param;
    prepare(&param, size, done);
    posted(ucp_get_nbx(ep, bytes, size, remote, key, &param), done);
}

static inline void post_fetch_add(char *operand, char *old, bool *done) {
    ucp_request_param_t param;
    prepare(&param, 8, done);
    param.op_attr_mask |= UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_REPLY_BUFFER;
    param.datatype = ucp_dt_make_contig(8);
    param.reply_buffer = old;
    posted(ucp_atomic_op_nbx(ep, UCP_ATOMIC_OP_ADD, operand, 1, remote, key, &param), done);
}

static char *open_link(size_t bytes) {
    bool tagged = test == LATENCY || test >= STREAM;
    ucp_params_t params = {
        .field_mask = UCP_PARAM_FIELD_FEATURES,
        .features = tagged ? UCP_FEATURE_TAG : test == ATOMIC ? UCP_FEATURE_AMO64 : UCP_FEATURE_RMA,
    };
    ucp_worker_params_t alone = {.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                 .thread_mode = UCS_THREAD_MODE_SINGLE};
    ucp_context_h context;
    check(ucp_init(&params, NULL, &context));
    check(ucp_worker_create(context, &alone, &worker));
    char *memory = map_memory(context, bytes, &region);

    static char theirs[ROOM];
    ucp_address_t *address;
    size_t length;
    check(ucp_worker_get_address(worker, &address, &length));
    trade(address, length, theirs, ROOM);
    ucp_ep_params_t to = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = (void *)theirs};
    check(ucp_ep_create(worker, &to, &ep));
    if (!tagged) {
        void *packed;
        check(ucp_rkey_pack(context, region, &packed, &length));
        trade(packed, length, theirs, ROOM);
        trade(&(uint64_t){(uintptr_t)memory}, sizeof remote, &remote, sizeof remote);
        check(ucp_ep_rkey_unpack(ep, theirs, &key));
    }
    bool connected = false;
    ucp_request_param_t param;
    prepare(&param, 0, &connected);
    posted(ucp_worker_flush_nbx(worker, &param), &connected);
    while (!connected) progress();
    return memory;
}

/* UCX's shared memory has no name, so it goes with the process. */
static void close_link(void) {}
