/* What libfabric's drivers ask of it. VARIANT is the provider, and FABRIC_NODE the address to bind,
 * if it needs one. It follows measure.h.
 */
#include <rdma/fabric.h>
#include <rdma/fi_atomic.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>

#define TRY(call)                                          \
    do {                                                   \
        long status = (call);                              \
        if (status < 0) fail(#call, fi_strerror(-status)); \
    } while (0)

/* FI_PROGRESS_CONTROL_UNIFIED, which older headers lack. With it libfabric can drop its locks. */
enum { CONTROL_UNIFIED = FI_PROGRESS_MANUAL + 1 };

/* It asks for no more than the test needs, since each capability and ordering may cost. */
static struct fi_info *choose(bool tagged) {
    struct fi_info *info, *hints = fi_allocinfo();
    hints->caps = tagged ? FI_TAGGED : test == ATOMIC ? FI_ATOMIC : FI_RMA;
    hints->ep_attr->type = FI_EP_RDM;
    hints->tx_attr->msg_order = hints->rx_attr->msg_order = tagged ? FI_ORDER_SAS : 0;
    hints->domain_attr->threading = FI_THREAD_DOMAIN;
    hints->domain_attr->data_progress = FI_PROGRESS_MANUAL;
    hints->domain_attr->control_progress = (enum fi_progress)CONTROL_UNIFIED;
    hints->domain_attr->mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
    hints->fabric_attr->prov_name = strdup(variant);
    const char *node = getenv("FABRIC_NODE");
    TRY(fi_getinfo(FI_VERSION(1, 17), node, NULL, node ? FI_SOURCE : 0, hints, &info));
    return info;
}
