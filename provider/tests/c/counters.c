/* What counters count, on endpoints and on regions. */

#include "check.h"

static struct fid_cntr *counter;

CASE(counters_count_each_kind_of_operation_and_its_errors)
{
	uint64_t word = 0, old, one = 1;
	prepare(&a, hints_for(FI_MSG | FI_RMA | FI_ATOMIC | FI_RMA_EVENT), FI_SELECTIVE_COMPLETION);
	prepare(&b, a.info, FI_SELECTIVE_COMPLETION);
	struct { struct node *node; uint64_t kind, expected; struct fid_cntr *counter; } all[] = {
		{&a, FI_SEND, 2, NULL}, {&a, FI_WRITE, 3, NULL}, {&a, FI_READ, 2, NULL},
		{&b, FI_RECV, 2, NULL}, {&b, FI_REMOTE_WRITE, 3, NULL}, {&b, FI_REMOTE_READ, 2, NULL},
	};
	for (size_t i = 0; i < COUNT(all); i++)
		OK(fi_ep_bind(all[i].node->ep, &(all[i].counter = open_counter(all[i].node))->fid, all[i].kind));
	enable_pair();
	expose(&b, &word, 8, 1);
	for (int i = 0; i < 2; i++)
		POST(fi_recv(b.ep, NULL, 0, NULL, FI_ADDR_UNSPEC, NULL));
	POST(fi_send(a.ep, NULL, 0, NULL, a.peer, NULL));
	POST(fi_inject(a.ep, NULL, 0, a.peer));
	POST(fi_write(a.ep, &one, 8, NULL, a.peer, 0, 1, NULL));
	POST(fi_inject_write(a.ep, &one, 8, a.peer, 0, 1));
	POST(fi_inject_atomic(a.ep, &one, 1, a.peer, 0, 1, FI_UINT64, FI_SUM));
	POST(fi_read(a.ep, &(uint64_t){0}, 0, NULL, a.peer, 0, 1, NULL));
	POST(fi_fetch_atomic(a.ep, &one, 1, NULL, &old, NULL, a.peer, 0, 1, FI_UINT64, FI_SUM, NULL));
	for (size_t i = 0; i < COUNT(all); i++)
		OK(fi_cntr_wait(all[i].counter, all[i].expected, PATIENCE_MS));
	QUIET(a.tx);
	QUIET(b.rx);
	for (size_t i = 0; i < COUNT(all); i++)
		IS(fi_cntr_read(all[i].counter), all[i].expected);

	counter = all[1].counter;
	POST(fi_write(a.ep, &one, 8, NULL, a.peer, 0, 404, NULL));
	IS(fi_cntr_wait(counter, 4, PATIENCE_MS), -FI_EAVAIL);
	TRUE(fi_cntr_read(counter) == 3 && fi_cntr_readerr(counter) == 1);
	OK(fi_cntr_set(counter, 10) || fi_cntr_add(counter, 2) || fi_cntr_seterr(counter, 0));
	TRUE(fi_cntr_read(counter) == 12 && fi_cntr_readerr(counter) == 0);
	IS(fi_cntr_wait(counter, 13, 10), -FI_ETIMEDOUT);
	IS(fi_close(&counter->fid), -FI_EBUSY);
}

CASE(a_regions_counter_counts_what_changes_that_region)
{
	uint64_t words[2] = {0}, one = 1, got;
	struct fid_mr *mr;
	open_pair(hints_for(FI_RMA | FI_ATOMIC | FI_RMA_EVENT));
	OK(fi_mr_reg(b.domain, &words[0], 8, REMOTE, 0, 1, FI_RMA_EVENT, &mr, NULL));
	OK(fi_mr_bind(mr, &(counter = open_counter(&b))->fid, FI_REMOTE_WRITE));
	OK(fi_mr_enable(mr));
	expose(&b, &words[1], 8, 2);
	POST(fi_write(a.ep, &one, 8, NULL, a.peer, 0, 1, NULL));
	OK(fi_cntr_wait(counter, 1, PATIENCE_MS));
	IS(words[0], 1);
	POST(fi_write(a.ep, &one, 8, NULL, a.peer, 0, 2, NULL));
	POST(fi_read(a.ep, &got, 8, NULL, a.peer, 0, 1, NULL));
	POST(fi_fetch_atomic(a.ep, &one, 1, NULL, &got, NULL, a.peer, 0, 1, FI_UINT64, FI_SUM, NULL));
	for (int i = 0; i < 4; i++)
		NEXT(a.tx);
	linger();
	IS(fi_close(&counter->fid), -FI_EBUSY);
	CLOSE(mr);
	IS(fi_cntr_read(counter), 2);
	CLOSE(counter);
}

CASE(reads_make_no_entries_where_writes_are_counted)
{
	uint64_t word = 0, got;
	prepare(&a, hints_for(FI_RMA | FI_RMA_EVENT), 0);
	prepare(&b, a.info, 0);
	OK(fi_ep_bind(b.ep, &(counter = open_counter(&b))->fid, FI_REMOTE_WRITE));
	enable_pair();
	expose(&b, &word, 8, 1);
	POST(fi_read(a.ep, &got, 8, NULL, a.peer, 0, 1, NULL));
	NEXT(a.tx);
	POST(fi_inject_write(a.ep, &got, 8, a.peer, 0, 1));
	UNTIL(fi_cntr_read(counter) == 1);
	QUIET(b.rx);
}

CASE(a_closed_regions_last_events_go_to_its_own_counter)
{
	uint64_t word = 0, one = 1;
	open_pair(hints_for(FI_RMA | FI_RMA_EVENT));
	struct fid_cntr *next = open_counter(&b);
	struct fid_mr *mr = expose(&b, &word, 8, 1);
	OK(fi_mr_bind(mr, &(counter = open_counter(&b))->fid, FI_REMOTE_WRITE));
	/* Only a's queues, so that the event is still unread when the region closes. */
	driven_count = 2;
	POST(fi_writemsg(a.ep, ACCESS(&one, 8, 0, 1, 0), FI_DELIVERY_COMPLETE));
	NEXT(a.tx);
	CLOSE(mr);
	OK(fi_mr_bind(expose(&b, &word, 8, 1), &next->fid, FI_REMOTE_WRITE));
	TRUE(fi_cntr_read(counter) == 1 && fi_cntr_read(next) == 0);
	QUIET(b.rx);
}
