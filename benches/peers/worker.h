/* What UCX's drivers share: completions and memory. VARIANT is `allocated`, for memory from UCX,
 * which its shared-memory transports can map, or `heap`. It follows measure.h.
 */
#include <ucp/api/ucp.h>

static inline void check(ucs_status_t status) {
    if (status != UCS_OK) fail("UCX", ucs_status_string(status));
}

static void on_done(void *request, ucs_status_t status, void *done) {
    check(status);
    *(bool *)done = true;
    ucp_request_free(request);
}

static void on_received(void *request, ucs_status_t status, const ucp_tag_recv_info_t *info,
                        void *done) {
    (void)info;
    on_done(request, status, done);
}

static inline void posted(ucs_status_ptr_t request, bool *done) {
    if (!request) *done = true;
    else if (UCS_PTR_IS_ERR(request)) check(UCS_PTR_STATUS(request));
}

static char *map_memory(ucp_context_h context, size_t bytes, ucp_mem_h *region) {
    bool heap = !strcmp(variant, "heap");
    ucp_mem_map_params_t params = {
        .field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                      UCP_MEM_MAP_PARAM_FIELD_FLAGS,
        .address = heap ? allocate(bytes) : NULL,
        .length = bytes,
        .flags = heap ? 0 : UCP_MEM_MAP_ALLOCATE,
    };
    ucp_mem_attr_t attributes = {.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS};
    check(ucp_mem_map(context, &params, region));
    check(ucp_mem_query(*region, &attributes));
    return attributes.address;
}
