/* fi_setname, fi_av_straddr, fi_av_insertsvc, fi_av_insertsym and fi_av_remove. */

#include <rdma/fi_cm.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define CHECK(claim) \
    ((claim) ? (void)0 : (fprintf(stderr, "line %d: %s\n", __LINE__, #claim), exit(1)))

static struct fid_av *av;

static struct fi_info *source(const char *node, enum fi_ep_type type)
{
    struct fi_info *hints = fi_allocinfo(), *info;
    hints->caps = FI_MSG;
    hints->ep_attr->type = type;
    CHECK(!fi_getinfo(FI_VERSION(1, 17), node, NULL, FI_SOURCE, hints, &info));
    fi_freeinfo(hints);
    return info;
}

static const char *printed(const void *name)
{
    static char text[100];
    size_t len = sizeof text;
    CHECK(fi_av_straddr(av, name, text, &len) == text && len == strlen(text) + 1);
    return text;
}

static int is_at(fi_addr_t address, const char *text)
{
    char name[64];
    size_t len = sizeof name;
    return !fi_av_lookup(av, address, name, &len) && !strcmp(printed(name), text);
}

static void inserts(void)
{
    fi_addr_t at[4];
    int errors[2];
    CHECK(fi_av_insertsym(av, "127.0.0.1", 2, "5000", 2, at, 0, NULL) == 4);
    CHECK(is_at(at[0], "weftline://127.0.0.1:5000") && is_at(at[1], "weftline://127.0.0.1:5001"));
    CHECK(is_at(at[2], "weftline://127.0.0.2:5000") && is_at(at[3], "weftline://127.0.0.2:5001"));
    CHECK(!fi_av_remove(av, at, 4, 0) && !is_at(at[0], "weftline://127.0.0.1:5000"));
    CHECK(fi_av_insertsym(av, "127.0.0.1", 1, "65535", 2, at, FI_SYNC_ERR, errors) == 1);
    CHECK(at[0] == 0 && !errors[0] && at[1] == FI_ADDR_NOTAVAIL && errors[1] == FI_EINVAL);
    CHECK(!fi_av_remove(av, at, 1, 0));
    CHECK(fi_av_insertsym(av, "127.0.0.1", SIZE_MAX, "1", 2, at, 0, NULL) == -FI_EINVAL);
}

/* Moves an endpoint, and then has it reach itself by its printed name. */
static void moves(struct fid_domain *domain, enum fi_ep_type type)
{
    struct fi_info *first = source("127.0.0.1", type), *second = source("127.0.0.2", type);
    struct fi_cq_attr attr = {.format = FI_CQ_FORMAT_CONTEXT};
    struct fi_cq_entry entry;
    struct fid_ep *ep, *twin;
    struct fid_cq *cq;
    char name[64], got[3] = "";
    size_t len = sizeof name;
    fi_addr_t self;
    ssize_t count;

    CHECK(!fi_endpoint(domain, first, &ep, NULL) && !fi_cq_open(domain, &attr, &cq, NULL));
    CHECK(fi_setname(&ep->fid, name, 3) == -FI_EINVAL);
    CHECK(!fi_setname(&ep->fid, second->src_addr, second->src_addrlen));
    CHECK(!fi_ep_bind(ep, &av->fid, 0) && !fi_ep_bind(ep, &cq->fid, FI_TRANSMIT | FI_RECV));
    CHECK(!fi_enable(ep) && !fi_getname(&ep->fid, name, &len));
    CHECK(fi_setname(&ep->fid, first->src_addr, first->src_addrlen) == -FI_EOPBADSTATE);
    memcpy(first->src_addr, name, len);
    CHECK(fi_endpoint(domain, first, &twin, NULL) == -FI_EADDRNOTAVAIL);

    CHECK(strstr(printed(name), "weftline://127.0.0.2:"));
    CHECK(fi_av_insertsvc(av, printed(name), NULL, &self, 0, NULL) == 1);
    CHECK(!fi_recv(ep, got, sizeof got, NULL, FI_ADDR_UNSPEC, NULL));
    CHECK(!fi_inject(ep, "hi", 3, self));
    while ((count = fi_cq_read(cq, &entry, 1)) == -FI_EAGAIN)
        ;
    CHECK(count == 1 && !strcmp(got, "hi"));
    CHECK(!fi_close(&ep->fid) && !fi_close(&cq->fid) && !fi_av_remove(av, &self, 1, 0));
    fi_freeinfo(first);
    fi_freeinfo(second);
}

int main(void)
{
    struct fi_av_attr attr = {.type = FI_AV_TABLE};
    struct fid_fabric *fabric;
    struct fid_domain *domain;
    struct fi_info *info;

    alarm(120);
    setenv("FI_WEFTLINE_KEY", "the key of the names test", 1);
    info = source("127.0.0.1", FI_EP_RDM);
    CHECK(!fi_fabric(info->fabric_attr, &fabric, NULL) && !fi_domain(fabric, info, &domain, NULL));
    CHECK(!fi_av_open(domain, &attr, &av, NULL));
    inserts();
    moves(domain, FI_EP_RDM);
    if (!strcmp(getenv("WEFTLINE_TRANSPORT"), "tcp"))
        moves(domain, FI_EP_DGRAM);
    CHECK(!fi_close(&av->fid) && !fi_close(&domain->fid) && !fi_close(&fabric->fid));
    fi_freeinfo(info);
    return 0;
}
