/* The threading levels. */

#include "check.h"
#include <stdatomic.h>

#define THREADS 4
#define ROUNDS 300
#define KEY 1

static struct worker {
	int index;
	struct fid_ep *tx, *rx;
	struct fid_cq *tx_cq, *rx_cq;
} workers[THREADS];
static atomic_int working = THREADS;
static uint64_t total;

static void run_all(void *(*body)(void *), void (*meanwhile)(void))
{
	pthread_t threads[THREADS];
	driven_count = 0;
	for (int i = 0; i < THREADS; i++) {
		workers[i].index = i;
		OK(pthread_create(&threads[i], NULL, body, &workers[i]));
	}
	do
		meanwhile();
	while (working);
	for (int i = 0; i < THREADS; i++)
		OK(pthread_join(threads[i], NULL));
	IS(total, THREADS * ROUNDS);
}

/* Calls that any thread may make at any time. They reach every context. */
static void change_regions_and_addresses(void)
{
	char bytes[64], name[NAME_LEN];
	fi_addr_t twin;
	struct fid_mr *mr = expose(&a, bytes, sizeof(bytes), KEY + 1);
	OK(fi_getname(&a.ep->fid, name, &(size_t){NAME_LEN}));
	IS(fi_av_insert(a.av, name, 1, &twin, 0, NULL), 1);
	usleep(200);
	OK(fi_av_remove(a.av, &twin, 1, 0));
	CLOSE(mr);
}

static void *pass_round_the_ring(void *argument)
{
	struct worker *self = argument;
	fi_addr_t next = fi_rx_addr(a.peer, (self->index + 1) % THREADS, 4);
	driven[driven_count++] = self->tx_cq;
	driven[driven_count++] = self->rx_cq;
	for (int round = 0; round < ROUNDS; round++) {
		int got, sent = round * THREADS + self->index;
		uint64_t old;
		POST(fi_trecv(self->rx, &got, sizeof(got), NULL, FI_ADDR_UNSPEC, round, 0, NULL));
		POST(fi_tinject(self->tx, &sent, sizeof(sent), next, round));
		POST(fi_fetch_atomic(self->tx, &(uint64_t){1}, 1, NULL, &old, NULL, next, 0, KEY, FI_UINT64, FI_SUM, NULL));
		NEXT(self->tx_cq);
		NEXT(self->rx_cq);
		IS(got, round * THREADS + (self->index + THREADS - 1) % THREADS);
	}
	working--;
	return NULL;
}

CASE(four_threads_share_a_scalable_endpoint)
{
	struct fi_info *hints = hints_for(FI_TAGGED | FI_ATOMIC | FI_NAMED_RX_CTX);
	hints->domain_attr->threading = FI_THREAD_COMPLETION;
	open_scalable(&a, hints, THREADS);
	meet(&a, &a);
	expose(&a, &total, sizeof(total), KEY);
	for (int i = 0; i < THREADS; i++) {
		workers[i].tx = open_context(&a, FI_TRANSMIT, i, &workers[i].tx_cq);
		workers[i].rx = open_context(&a, FI_RECV, i, &workers[i].rx_cq);
	}
	run_all(pass_round_the_ring, change_regions_and_addresses);
}

/* Any thread may read any entry, whose context is a count of its owner's. */
static void read_any(struct fid_cq *cq)
{
	struct fi_cq_tagged_entry entries[4];
	ssize_t count = fi_cq_read(cq, entries, COUNT(entries));
	TRUE(count > 0 || count == -FI_EAGAIN);
	for (ssize_t i = 0; i < count; i++)
		++*(atomic_int *)entries[i].op_context;
}

static void *use_the_one_endpoint(void *argument)
{
	struct worker *self = argument;
	atomic_int ended = 0;
	for (int round = 0; round < ROUNDS; round++) {
		int got = -1;
		uint64_t old;
		POST(fi_trecv(b.ep, &got, sizeof(got), NULL, FI_ADDR_UNSPEC, self->index, 0, &ended));
		POST(fi_tsend(a.ep, &round, sizeof(round), NULL, a.peer, self->index, &ended));
		POST(fi_fetch_atomic(a.ep, &(uint64_t){1}, 1, NULL, &old, NULL, a.peer, 0, KEY, FI_UINT64, FI_SUM, &ended));
		UNTIL((read_any(a.tx), read_any(b.rx), ended == 3 * (round + 1)));
		IS(got, round);
	}
	working--;
	return NULL;
}

CASE(four_threads_share_a_thread_safe_endpoint)
{
	struct fi_info *hints = hints_for(FI_TAGGED | FI_ATOMIC);
	hints->domain_attr->threading = FI_THREAD_SAFE;
	open_pair(hints);
	expose(&b, &total, sizeof(total), KEY);
	run_all(use_the_one_endpoint, change_regions_and_addresses);
}

static void *open_and_close(void *ended)
{
	for (int i = 0; i < 10; i++) {
		struct fid_ep *ep;
		OK(fi_endpoint(a.domain, a.info, &ep, NULL) || fi_ep_bind(ep, &a.av->fid, 0));
		OK(fi_ep_bind(ep, &a.tx->fid, FI_TRANSMIT | FI_RECV) || fi_enable(ep));
		CLOSE(ep);
	}
	__atomic_fetch_add((int *)ended, 1, __ATOMIC_RELEASE);
	return NULL;
}

CASE(control_calls_are_thread_safe_under_fi_thread_domain)
{
	pthread_t threads[3];
	int ended = 0;
	open_node(&a, hints_for(FI_MSG));
	for (size_t i = 0; i < COUNT(threads); i++)
		OK(pthread_create(&threads[i], NULL, open_and_close, &ended));
	while (__atomic_load_n(&ended, __ATOMIC_ACQUIRE) < (int)COUNT(threads))
		IS(fi_cq_read(a.tx, NULL, 0), -FI_EAGAIN);
}
