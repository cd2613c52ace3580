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

CASE(fi_cq_signal_ends_every_blocking_read_and_is_not_slept_through)
{
	open_shared_pair();
	pthread_t readers[] = {start(read_in_vain, NULL), start(read_in_vain, NULL)};
	usleep(10 * MOMENT_MS * 1000);
	OK(fi_cq_signal(b.rx));
	OK(pthread_join(readers[0], NULL) || pthread_join(readers[1], NULL));
	OK(fi_cq_signal(b.rx));
	IS(fi_trywait(b.fabric, &(struct fid *){&b.rx->fid}, 1), -FI_EAGAIN);
}

static void ignore(int signal) { (void)signal; }

CASE(a_signal_ends_a_blocking_read)
{
	open_shared_pair();
	signal(SIGUSR1, ignore);
	pthread_t reader = start(read_in_vain, NULL);
	driven_count = 0;
	UNTIL(!pthread_tryjoin_np(reader, NULL) || (pthread_kill(reader, SIGUSR1), usleep(5000), false));
}

static bool may_sleep_on(struct fid *handle) { return !fi_trywait(b.fabric, &handle, 1); }

static bool is_readable(struct fid *handle, int timeout_ms)
{
	struct pollfd watched = {.events = POLLIN};
	OK(fi_control(handle, FI_GETWAIT, &watched.fd));
	return poll(&watched, 1, timeout_ms) == 1;
}

CASE(an_endpoints_two_queues_are_slept_on_together)
{
	open_shared_pair();
	driven_count = 0;
	UNTIL(may_sleep_on(&b.tx->fid) && may_sleep_on(&b.rx->fid) && !is_readable(&b.tx->fid, MOMENT_MS) &&
	      !is_readable(&b.rx->fid, 0));
	/* Whatever takes the endpoint out of its sleep wakes both, though one goes back to it at once. */
	POST(fi_recv(b.ep, NULL, 0, NULL, FI_ADDR_UNSPEC, NULL));
	UNTIL(may_sleep_on(&b.tx->fid));
	TRUE(is_readable(&b.rx->fid, 0));
}

CASE(trywait_does_not_sleep_on_a_count_that_was_not_read)
{
	prepare(&a, hints_for(FI_MSG), 0);
	prepare(&b, a.info, FI_SELECTIVE_COMPLETION);
	OK(fi_ep_bind(b.ep, &(counter = open_counter(&b))->fid, FI_RECV));
	enable_pair();
	POST(fi_recv(b.ep, NULL, 0, NULL, FI_ADDR_UNSPEC, NULL));
	IS(fi_cntr_read(counter), 0);
	POST(fi_sendmsg(a.ep, &(struct fi_msg){.addr = a.peer}, FI_MATCH_COMPLETE));
	NEXT(a.tx);
	IS(fi_cntr_readerr(counter), 0);
	TRUE(!may_sleep_on(&counter->fid));
	IS(fi_cntr_read(counter), 1);
	UNTIL(may_sleep_on(&counter->fid));
}

CASE(a_sleeper_hears_of_an_endpoint_that_is_bound_or_enabled)
{
	open_domain(&b, hints_for(FI_MSG));
	b.rx = open_cq(&b);
	TRUE(may_sleep_on(&b.rx->fid) && !is_readable(&b.rx->fid, 0));
	OK(fi_endpoint(b.domain, b.info, &b.ep, NULL) || fi_ep_bind(b.ep, &b.av->fid, 0));
	OK(fi_ep_bind(b.ep, &b.rx->fid, FI_TRANSMIT | FI_RECV));
	TRUE(is_readable(&b.rx->fid, 0));
	TRUE(may_sleep_on(&b.rx->fid) && !is_readable(&b.rx->fid, 0));
	OK(fi_enable(b.ep));
	TRUE(is_readable(&b.rx->fid, 0));
}

CASE(a_region_closes_though_its_peer_has_called_trywait)
{
	uint64_t word = 0, one = 1;
	open_pair(hints_for(FI_RMA));
	struct fid_mr *mr = expose(&a, &word, 8, 1);
	POST(fi_write(b.ep, &one, 8, NULL, b.peer, 0, 1, NULL));
	NEXT(b.tx);
	UNTIL(may_sleep_on(&b.tx->fid));
	CLOSE(mr);
}
