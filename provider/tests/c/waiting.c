/* Blocking reads, descriptors and counters. */

#include "check.h"

/* A sleeper looks around once a second, so a lost wake-up shows as this many seconds, near enough. */
#define ROUNDS 20
#define CHECK_PROMPT(began) TRUE(now_ms() - (began) < ROUNDS * 700)

static struct fid_cntr *counter;

static void open_shared_pair(void)
{
	struct fi_info *hints = hints_for(FI_MSG);
	hints->domain_attr->threading = FI_THREAD_SAFE;
	open_pair(hints);
}

static pthread_t start(void *(*body)(void *), void *argument)
{
	pthread_t thread;
	OK(pthread_create(&thread, NULL, body, argument));
	return thread;
}

static void *send_soon(void *unused)
{
	usleep(3000);
	POST(fi_inject(a.ep, NULL, 0, a.peer));
	return unused;
}

CASE(a_blocking_read_ends_with_an_entry_or_its_timeout)
{
	struct fi_cq_tagged_entry entry;
	struct fid_cq *plain;
	open_shared_pair();
	long began = now_ms();
	IS(fi_cq_sread(b.rx, &entry, 1, NULL, 30), -FI_EAGAIN);
	TRUE(now_ms() - began >= 30);
	for (int i = 0; i < ROUNDS; i++) {
		POST(fi_recv(b.ep, NULL, 0, NULL, FI_ADDR_UNSPEC, ID(i)));
		pthread_t sender = start(send_soon, NULL);
		IS(fi_cq_sread(b.rx, &entry, 1, NULL, -1), 1);
		IS(entry.op_context, i);
		OK(pthread_join(sender, NULL));
	}
	CHECK_PROMPT(began);
	OK(fi_cq_open(b.domain, &(struct fi_cq_attr){.wait_obj = FI_WAIT_NONE}, &plain, NULL));
	IS(fi_cq_sread(plain, &entry, 1, NULL, -1), -FI_EINVAL);
}

static void *read_in_vain(void *unused)
{
	IS(fi_cq_sread(b.rx, &(struct fi_cq_tagged_entry){0}, 1, NULL, -1), -FI_EAGAIN);
	return unused;
}

CASE(fi_cq_signal_ends_a_blocking_read)
{
	open_shared_pair();
	long began = now_ms();
	for (int i = 0; i < ROUNDS; i++) {
		pthread_t reader = start(read_in_vain, NULL);
		usleep(i % 4 * 1000);
		OK(fi_cq_signal(b.rx));
		OK(pthread_join(reader, NULL));
	}
	CHECK_PROMPT(began);
}

CASE(after_trywait_the_descriptor_shows_an_arrival)
{
	struct pollfd watched = {.events = POLLIN};
	struct fi_cq_tagged_entry entry;
	open_shared_pair();
	struct fid *queue = &b.rx->fid;
	OK(fi_control(queue, FI_GETWAIT, &watched.fd));
	driven_count = 0;
	UNTIL(!fi_trywait(b.fabric, &queue, 1) && !poll(&watched, 1, MOMENT_MS));
	for (int i = 0; i < ROUNDS; i++) {
		POST(fi_recv(b.ep, NULL, 0, NULL, FI_ADDR_UNSPEC, NULL));
		pthread_t sender = start(send_soon, NULL);
		while (fi_cq_read(b.rx, NULL, 0) == -FI_EAGAIN)
			if (!fi_trywait(b.fabric, &queue, 1))
				IS(poll(&watched, 1, PATIENCE_MS), 1);
		IS(fi_trywait(b.fabric, &queue, 1), -FI_EAGAIN);
		IS(fi_cq_read(b.rx, &entry, 1), 1);
		OK(pthread_join(sender, NULL));
	}
}

static void *wait_for(void *threshold)
{
	OK(fi_cntr_wait(counter, (uintptr_t)threshold, -1));
	return NULL;
}

CASE(threads_that_wait_on_one_counter_each_wake)
{
	open_shared_pair();
	counter = open_counter(&b);
	long began = now_ms();
	for (int i = 0; i < ROUNDS; i++) {
		pthread_t waiter = start(wait_for, ID(i + 1));
		usleep(2000);
		/* Another thread comes and goes meanwhile. */
		IS(fi_cntr_wait(counter, i + 1, 1), -FI_ETIMEDOUT);
		OK(fi_cntr_add(counter, 1));
		OK(pthread_join(waiter, NULL));
	}
	CHECK_PROMPT(began);
}

CASE(counters_count_each_kind_of_operation_and_its_errors)
{
	uint64_t word = 0, old, one = 1;
	prepare(&a, hints_for(FI_MSG | FI_RMA | FI_ATOMIC | FI_RMA_EVENT), FI_SELECTIVE_COMPLETION);
	prepare(&b, a.info, FI_SELECTIVE_COMPLETION);
	struct { struct node *node; uint64_t kind, expected; struct fid_cntr *counter; } all[] = {
		{&a, FI_SEND, 2, NULL}, {&a, FI_WRITE, 3, NULL}, {&a, FI_READ, 2, NULL},
		/* The target counts every atomic as a write, where the man page has a fetch as a read. */
		{&b, FI_RECV, 2, NULL}, {&b, FI_REMOTE_WRITE, 4, NULL}, {&b, FI_REMOTE_READ, 1, NULL},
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
