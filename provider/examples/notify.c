/*
 * Notified RMA: a write that counts itself at its target, so that no message need follow it.
 * To be short, one endpoint is both ends. Peers would trade the name that fi_getname gives.
 *
 *     cc notify.c -lfabric -o notify && ./notify
 */

#include <rdma/fi_cm.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_ext_weftline.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define KEY 42
#define COUNTER 1

#define CHECK(call) do { \
	int result = (int)(call); \
	if (result < 0) { \
		fprintf(stderr, "%s: %s\n", #call, fi_strerror(-result)); \
		exit(1); \
	} \
} while (0)

int main(void)
{
	struct fi_info *hints = fi_allocinfo(), *info;
	struct fid_fabric *fabric;
	struct fid_domain *domain;
	struct fid_av *av;
	struct fid_cq *cq;
	struct fid_ep *ep;
	char name[64];
	fi_addr_t peer;

	hints->caps = FI_RMA;
	hints->ep_attr->type = FI_EP_RDM;
	hints->fabric_attr->prov_name = strdup("weftline");
	CHECK(fi_getinfo(FI_VERSION(1, 17), NULL, NULL, 0, hints, &info));
	CHECK(fi_fabric(info->fabric_attr, &fabric, NULL));
	CHECK(fi_domain(fabric, info, &domain, NULL));
	CHECK(fi_av_open(domain, &(struct fi_av_attr){.type = FI_AV_TABLE}, &av, NULL));
	CHECK(fi_cq_open(domain, &(struct fi_cq_attr){.wait_obj = FI_WAIT_UNSPEC}, &cq, NULL));
	CHECK(fi_endpoint(domain, info, &ep, NULL));
	CHECK(fi_ep_bind(ep, &av->fid, 0));
	CHECK(fi_ep_bind(ep, &cq->fid, FI_TRANSMIT | FI_RECV));
	CHECK(fi_enable(ep));
	CHECK(fi_getname(&ep->fid, name, &(size_t){sizeof(name)}));
	CHECK(fi_av_insert(av, name, 1, &peer, 0, NULL));

	struct fi_weftline_notify_ops *notify;
	CHECK(fi_open_ops(&domain->fid, FI_WEFTLINE_NOTIFY_OPS, 0, (void **)&notify, NULL));

	/* The target gives a region two counters. */
	char inbox[32] = "";
	struct fid_mr *mr;
	CHECK(fi_mr_reg(domain, inbox, sizeof(inbox), FI_REMOTE_WRITE, 0, KEY, 0, &mr, NULL));
	CHECK(notify->set_counters(mr, 2));

	/* The initiator writes, and names one of them. */
	char text[] = "hello";
	struct fi_msg_rma msg = {
		.msg_iov = &(struct iovec){text, sizeof(text)},
		.iov_count = 1,
		.addr = peer,
		.rma_iov = &(struct fi_rma_iov){.addr = 0, .len = sizeof(text), .key = KEY},
		.rma_iov_count = 1,
	};
	CHECK(notify->write(ep, &msg, COUNTER, 0));
	CHECK(fi_cq_sread(cq, &(struct fi_cq_entry){0}, 1, NULL, -1));

	/* Once the target reads the count, it has the data. */
	for (uint64_t count = 0; count == 0;)
		CHECK(notify->count(ep, mr, COUNTER, &count));
	printf("counter %d says that \"%s\" has arrived\n", COUNTER, inbox);

	struct fid *objects[] = {&mr->fid, &ep->fid, &cq->fid, &av->fid, &domain->fid, &fabric->fid};
	for (size_t i = 0; i < sizeof(objects) / sizeof(*objects); i++)
		CHECK(fi_close(objects[i]));
	fi_freeinfo(info);
	fi_freeinfo(hints);
	return 0;
}
