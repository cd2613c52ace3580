/* fi_getinfo, what is unsupported, and the lives of objects. */

#include "check.h"
#include <rdma/fi_collective.h>
#include <sys/mman.h>

/* libfabric logs to stderr, so that is a file meanwhile. */
static void check_refusal(struct fi_info *hints, const char *hint)
{
	static char log[1 << 16];
	int file = memfd_create("log", 0), kept = dup(2);
	struct fi_info *info;
	dup2(file, 2);
	int result = fi_getinfo(VERSION, NULL, NULL, 0, hints, &info);
	dup2(kept, 2);
	log[pread(file, log, sizeof(log) - 1, 0)] = 0;
	if (result != -FI_ENODATA || !strstr(log, hint))
		FAIL("%s gave %d, and the log: %s\n", hint, result, log);
}

#define REFUSED(hint, value) do { \
	struct fi_info *hints = hints_for(FI_MSG); \
	hints->hint = value; \
	check_refusal(hints, #hint); \
} while (0)

CASE(a_refused_hint_is_named_in_the_log)
{
	REFUSED(caps, FI_MSG | FI_COLLECTIVE);
	REFUSED(caps, FI_MSG | FI_HMEM);
	REFUSED(addr_format, FI_SOCKADDR_IB);
	REFUSED(ep_attr->type, FI_EP_MSG);
	REFUSED(ep_attr->rx_ctx_cnt, 100000);
	REFUSED(ep_attr->max_msg_size, SIZE_MAX);
	REFUSED(tx_attr->inject_size, 1 << 20);
	REFUSED(tx_attr->iov_limit, 1000);
	REFUSED(tx_attr->op_flags, FI_COMMIT_COMPLETE);
	REFUSED(rx_attr->comp_order, FI_ORDER_STRICT);
	REFUSED(domain_attr->cq_data_size, 16);
	REFUSED(domain_attr->data_progress, FI_PROGRESS_AUTO);
}

CASE(hints_get_what_they_ask_for_and_no_other_primary_capability)
{
	struct fi_info *hints = hints_for(FI_TAGGED), *info;
	hints->mode = FI_CONTEXT;
	hints->tx_attr->msg_order = FI_ORDER_SAS;
	hints->ep_attr->mem_tag_format = 0x0000ffff0000ffff;
	hints->domain_attr->av_type = FI_AV_MAP;
	OK(fi_getinfo(VERSION, NULL, NULL, 0, hints, &info));
	IS(info->caps & (FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC | FI_DIRECTED_RECV), FI_TAGGED);
	IS(info->caps & (FI_SEND | FI_RECV), FI_SEND | FI_RECV);
	IS((info->tx_attr->caps | info->rx_attr->caps) & ~info->caps, 0);
	IS(info->mode, 0);
	IS(info->domain_attr->mr_mode, 0);
	TRUE(info->tx_attr->msg_order & FI_ORDER_SAS);
	IS(info->ep_attr->mem_tag_format, hints->ep_attr->mem_tag_format);
	IS(info->domain_attr->av_type, FI_AV_MAP);
	IS(info->domain_attr->threading, FI_THREAD_DOMAIN);
	/* What was granted is granted again. */
	OK(fi_getinfo(VERSION, NULL, NULL, 0, info, &hints));
	IS(hints->caps, info->caps);
}

CASE(what_is_unsupported_says_so)
{
	struct fid_pep *passive;
	struct fid_wait *wait;
	struct fid_poll *set;
	struct fid_stx *shared;
	struct fid_ep *ep;
	struct fid_cq *cq;
	struct fid_mc *group;
	void *ops;
	open_pair(hints_for(FI_MSG));
	IS(fi_passive_ep(a.fabric, a.info, &passive, NULL), -FI_ENOSYS);
	IS(fi_wait_open(a.fabric, &(struct fi_wait_attr){0}, &wait), -FI_ENOSYS);
	IS(fi_poll_open(a.domain, &(struct fi_poll_attr){0}, &set), -FI_ENOSYS);
	IS(fi_stx_context(a.domain, a.info->tx_attr, &shared, NULL), -FI_ENOSYS);
	IS(fi_srx_context(a.domain, a.info->rx_attr, &ep, NULL), -FI_ENOSYS);
	IS(fi_cq_open(a.domain, &(struct fi_cq_attr){.wait_obj = FI_WAIT_MUTEX_COND}, &cq, NULL), -FI_ENOSYS);
	IS(fi_ep_alias(a.ep, &ep, FI_TRANSMIT), -FI_ENOSYS);
	IS(fi_connect(a.ep, "", NULL, 0), -FI_ENOSYS);
	IS(fi_shutdown(a.ep, 0), -FI_ENOSYS);
	IS(fi_join(a.ep, "", 0, &group, NULL), -FI_ENOSYS);
	IS(fi_barrier(a.ep, 0, NULL), -FI_ENOSYS);
	IS(fi_open_ops(&a.domain->fid, "another", 0, &ops, NULL), -FI_ENOSYS);
	IS(fi_tsend(a.ep, "", 1, NULL, a.peer, 0, NULL), -FI_EOPNOTSUPP);
	IS(fi_sendmsg(a.ep, &(struct fi_msg){.addr = a.peer}, FI_COMMIT_COMPLETE), -FI_EBADFLAGS);
}

CASE(an_object_in_use_does_not_close)
{
	char byte;
	open_pair(hints_for(FI_MSG | FI_RMA));
	struct fid_mr *mr = expose(&a, &byte, 1, 1);
	POST(fi_recv(a.ep, &byte, 1, NULL, FI_ADDR_UNSPEC, NULL));
	struct fid *used[] = {&a.tx->fid, &a.rx->fid, &a.av->fid, &a.domain->fid, &a.fabric->fid};
	for (size_t i = 0; i < COUNT(used); i++)
		IS(fi_close(used[i]), -FI_EBUSY);
	CLOSE(a.ep);
	QUIET(a.rx);
	CLOSE(mr);
	for (size_t i = 0; i < COUNT(used); i++)
		OK(fi_close(used[i]));
}

/* An enabled endpoint with a queue only for `ways`. */
static void open_one_way(struct node *node, struct fi_info *hints, uint64_t ways)
{
	open_domain(node, hints);
	OK(fi_endpoint(node->domain, node->info, &node->ep, NULL));
	OK(fi_ep_bind(node->ep, &node->av->fid, 0));
	OK(fi_ep_bind(node->ep, &(node->tx = node->rx = open_cq(node))->fid, ways));
	OK(fi_enable(node->ep));
}

CASE(a_sender_and_a_receiver_need_one_queue_each)
{
	open_one_way(&a, hints_for(FI_MSG | FI_SEND), FI_TRANSMIT);
	open_one_way(&b, hints_for(FI_MSG | FI_RECV), FI_RECV);
	POST(fi_recv(b.ep, NULL, 0, NULL, FI_ADDR_UNSPEC, ID(1)));
	POST(fi_inject(a.ep, NULL, 0, meet(&a, &b)));
	IS(NEXT(b.rx).op_context, 1);
	IS(fi_recv(a.ep, NULL, 0, NULL, FI_ADDR_UNSPEC, NULL), -FI_EOPNOTSUPP);
	IS(fi_inject(b.ep, NULL, 0, meet(&b, &a)), -FI_EOPNOTSUPP);
}

CASE(an_initiator_serves_no_region_and_a_target_starts_nothing)
{
	char words[2] = {0};
	open_one_way(&a, hints_for(FI_RMA | FI_WRITE), FI_TRANSMIT);
	open_one_way(&b, hints_for(FI_RMA | FI_REMOTE_WRITE), FI_RECV);
	expose(&a, &words[0], 1, 1);
	expose(&b, &words[1], 1, 1);
	POST(fi_write(a.ep, "a", 1, NULL, meet(&a, &a), 0, 1, NULL));
	FAILURE(a.tx, FI_EACCES);
	POST(fi_write(a.ep, "b", 1, NULL, meet(&a, &b), 0, 1, NULL));
	NEXT(a.tx);
	UNTIL(words[1] == 'b');
	IS(words[0], 0);
	IS(fi_write(b.ep, "c", 1, NULL, meet(&b, &a), 0, 1, NULL), -FI_EOPNOTSUPP);
}

CASE(a_half_may_name_only_its_direction)
{
	struct fi_info *hints = hints_for(FI_TAGGED | FI_SEND | FI_RECV);
	hints->tx_attr->caps = FI_SEND;
	hints->rx_attr->caps = FI_RECV;
	open_pair(hints);
	POST(fi_trecv(b.ep, NULL, 0, NULL, FI_ADDR_UNSPEC, 3, 0, NULL));
	POST(fi_tinject(a.ep, NULL, 0, a.peer, 3));
	IS(NEXT(b.rx).tag, 3);
}
