/* The steps of src/bin/counts.rs, with UCX: counts-ucx ROUNDS PAUSE_US. UCX_TLS chooses the transport.
 *
 * UCX gets its cheapest way: single-threaded workers, no callbacks, and requests in the caller's memory. */

#include <stdio.h>
#include <stdlib.h>
#include <ucp/api/ucp.h>
#include <unistd.h>
#include <valgrind/callgrind.h>

#define COUNTED __attribute__((noipa))
#define BATCHES 5

static void check(int holds, const char *what) {
    if (!holds) {
        fprintf(stderr, "counts-ucx: %s failed; run it with UCX_LOG_LEVEL=info\n", what);
        exit(1);
    }
}

COUNTED void counted_post_receive(ucp_worker_h worker, ucp_tag_t tag, void *buffer, void *request) {
    ucp_request_param_t param;
    param.op_attr_mask = UCP_OP_ATTR_FIELD_REQUEST;
    param.request = request;
    check(!UCS_PTR_IS_ERR(ucp_tag_recv_nbx(worker, buffer, 8, tag, ~0ull, &param)), "a receive");
}

/* A send that leaves at once has no request: its return is its completion. */
COUNTED void *counted_inject(ucp_ep_h to, ucp_tag_t tag, const void *bytes) {
    ucp_request_param_t param;
    param.op_attr_mask = 0;
    return ucp_tag_send_nbx(to, bytes, 8, tag, &param);
}

COUNTED unsigned counted_poll(ucp_worker_h worker) { return ucp_worker_progress(worker); }

COUNTED int counted_take_receive(void *request) {
    ucs_status_t status = ucp_request_check_status(request);
    check(status == UCS_OK || status == UCS_INPROGRESS, "a receive");
    return status == UCS_OK;
}

COUNTED void end_batch(const char *name) { puts(name); }

static ucp_worker_h open_worker(ucp_context_h context) {
    ucp_worker_params_t params = {.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                  .thread_mode = UCS_THREAD_MODE_SINGLE};
    ucp_worker_h worker;
    check(ucp_worker_create(context, &params, &worker) == UCS_OK, "making a worker");
    return worker;
}

static ucp_ep_h join(ucp_worker_h sender, ucp_worker_h receiver) {
    ucp_address_t *address;
    size_t len;
    ucp_ep_h to;
    check(ucp_worker_get_address(receiver, &address, &len) == UCS_OK, "getting an address");
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = address};
    check(ucp_ep_create(sender, &params, &to) == UCS_OK, "making an endpoint");
    void *flush = ucp_ep_flush_nbx(to, &(ucp_request_param_t){0});
    check(!UCS_PTR_IS_ERR(flush), "connecting");
    for (int tries = 0; flush && ucp_request_check_status(flush) == UCS_INPROGRESS; tries++) {
        check(tries < 20000, "connecting");
        ucp_worker_progress(sender);
        ucp_worker_progress(receiver);
        usleep(200);
    }
    return to;
}

int main(int argc, char **argv) {
    if (argc != 3) {
        fputs("counts-ucx: give the rounds in a batch, and a pause in microseconds\n", stderr);
        return 2;
    }
    int rounds = atoi(argv[1]), pause = atoi(argv[2]);
    ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_TAG};
    ucp_context_attr_t attr = {.field_mask = UCP_ATTR_FIELD_REQUEST_SIZE};
    ucp_context_h context;
    check(ucp_init(&params, NULL, &context) == UCS_OK, "starting UCX");
    check(ucp_context_query(context, &attr) == UCS_OK, "asking a request's size");
    ucp_worker_h sender = open_worker(context), receiver = open_worker(context);
    ucp_ep_h to = join(sender, receiver);
    char out[8] = {0}, in[8], *space = malloc(attr.request_size + 1);
    check(space != NULL, "allocating a request");
    void *request = space + attr.request_size;

    /* Instrumented, all of the above takes minutes in the guest. */
    CALLGRIND_START_INSTRUMENTATION;
    for (int batch = 0; batch < BATCHES; batch++) {
        for (int round = 0; round < rounds; round++) {
            counted_post_receive(receiver, 1, in, request);
            void *send = counted_inject(to, 1, out);
            check(!UCS_PTR_IS_ERR(send), "a send");
            check(!send || batch == 0, "sending at once");
            do {
                usleep(pause);
                counted_poll(receiver);
                counted_poll(sender);
            } while (!counted_take_receive(request));
            if (send) ucp_request_free(send);
        }
        end_batch("inject");
    }
    for (int batch = 0; batch < BATCHES; batch++) {
        for (int round = 0; round < rounds; round++) counted_poll(receiver);
        end_batch("idle");
    }
    return 0;
}
