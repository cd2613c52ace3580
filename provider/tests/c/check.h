/*
 * What the C tests are written with. Each file is a program, whose argument names one CASE.
 * A node has a domain of its own, so two of them share no more than two processes would.
 */

#define _GNU_SOURCE
#include <poll.h>
#include <pthread.h>
#include <rdma/fi_atomic.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>
#include <sched.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define VERSION FI_VERSION(1, 17)
#define PATIENCE_MS 60000
/* How long a test watches for what must not happen. */
#define MOMENT_MS 50
/* Longer than any message that is sent before it has matched. */
#define LONG (100 << 10)
#define NAME_LEN 64
#define REMOTE (FI_REMOTE_READ | FI_REMOTE_WRITE)
#define COUNT(array) (sizeof(array) / sizeof(*(array)))
/* An operation's context, made of a number. */
#define ID(number) ((void *)(uintptr_t)(number))

#define FAIL(...) (fprintf(stderr, "%s:%d: ", __FILE__, __LINE__), fprintf(stderr, __VA_ARGS__), _exit(1))
#define IS(actual, expected) do { \
	long long is_ = (long long)(actual), want_ = (long long)(expected); \
	if (is_ != want_) \
		FAIL("%s is %lld (%#llx), not %s\n", #actual, is_, is_, #expected); \
} while (0)
#define OK(call) IS(call, 0)
#define TRUE(condition) IS(!!(condition), 1)
#define UNTIL(condition) \
	for (long end_ = now_ms() + PATIENCE_MS; !(condition); progress()) \
		if (now_ms() > end_) \
			FAIL("gave up waiting until %s\n", #condition)
#define POST(...) do { ssize_t posted_; UNTIL((posted_ = (__VA_ARGS__)) != -FI_EAGAIN); OK(posted_); } while (0)
#define CLOSE(object) OK(fi_close(&(object)->fid))
/* The next entry, which must be a success or that error. */
#define NEXT(cq) ({ struct outcome next_ = take(cq); \
	if (next_.error.err) \
		FAIL("%s\n", fi_cq_strerror(cq, next_.error.prov_errno, next_.error.err_data, NULL, 0)); \
	next_.entry; })
#define FAILURE(cq, code) ({ struct outcome next_ = take(cq); IS(next_.error.err, code); next_.error; })
#define QUIET(cq) do { linger(); IS(fi_cq_read(cq, &(struct fi_cq_tagged_entry){0}, 1), -FI_EAGAIN); } while (0)

static const char *chosen;
static void (*chosen_case)(void);

#define CASE(name) \
	static void name(void); \
	__attribute__((constructor)) static void offer_##name(int argc, char **argv) { \
		chosen = argc == 2 ? argv[1] : ""; \
		chosen_case = strcmp(chosen, #name) ? chosen_case : name; \
	} \
	static void name(void)

struct node {
	struct fi_info *info;
	struct fid_fabric *fabric;
	struct fid_domain *domain;
	struct fid_av *av;
	struct fid_ep *ep;
	struct fid_cq *tx, *rx;
	/* Its address for the node that it last met. */
	fi_addr_t peer;
};

struct outcome {
	struct fi_cq_tagged_entry entry;
	struct fi_cq_err_entry error;
	fi_addr_t source;
};

/* The queues that this thread makes progress on while it waits. */
static __thread struct fid_cq *driven[64];
static __thread size_t driven_count;
static struct node a, b;

static inline long now_ms(void)
{
	struct timespec now;
	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

static inline void progress(void)
{
	for (size_t i = 0; i < driven_count; i++)
		fi_cq_read(driven[i], NULL, 0);
	sched_yield();
}

static inline void linger(void)
{
	for (long end = now_ms() + MOMENT_MS; now_ms() < end; usleep(500))
		progress();
}

static inline struct outcome take(struct fid_cq *cq)
{
	struct outcome next = {0};
	ssize_t read;
	UNTIL((read = fi_cq_readfrom(cq, &next.entry, 1, &next.source)) != -FI_EAGAIN);
	IS(read == -FI_EAVAIL ? fi_cq_readerr(cq, &next.error, 0) : read, 1);
	return next;
}

static inline struct fi_info *hints_for(uint64_t caps)
{
	struct fi_info *hints = fi_allocinfo();
	hints->caps = caps;
	hints->ep_attr->type = FI_EP_RDM;
	hints->domain_attr->threading = FI_THREAD_DOMAIN;
	hints->fabric_attr->prov_name = strdup("weftline");
	return hints;
}

static inline struct fid_cq *open_cq(struct node *node)
{
	struct fi_cq_attr attr = {.format = FI_CQ_FORMAT_TAGGED, .wait_obj = FI_WAIT_FD};
	struct fid_cq *cq;
	OK(fi_cq_open(node->domain, &attr, &cq, NULL));
	return driven[driven_count++] = cq;
}

static inline struct fid_cntr *open_counter(struct node *node)
{
	struct fid_cntr *counter;
	OK(fi_cntr_open(node->domain, &(struct fi_cntr_attr){.wait_obj = FI_WAIT_UNSPEC}, &counter, NULL));
	return counter;
}

static inline void open_domain(struct node *node, struct fi_info *hints)
{
	OK(fi_getinfo(VERSION, NULL, NULL, 0, hints, &node->info));
	OK(fi_fabric(node->info->fabric_attr, &node->fabric, NULL));
	OK(fi_domain(node->fabric, node->info, &node->domain, NULL));
	struct fi_av_attr attr = {.type = node->info->domain_attr->av_type};
	attr.rx_ctx_bits = node->info->ep_attr->rx_ctx_cnt > 1 ? 4 : 0;
	OK(fi_av_open(node->domain, &attr, &node->av, NULL));
}

/* All but fi_enable. `flags` are for binding the queues. */
static inline void prepare(struct node *node, struct fi_info *hints, uint64_t flags)
{
	open_domain(node, hints);
	OK(fi_endpoint(node->domain, node->info, &node->ep, NULL));
	OK(fi_ep_bind(node->ep, &node->av->fid, 0));
	OK(fi_ep_bind(node->ep, &(node->tx = open_cq(node))->fid, FI_TRANSMIT | flags));
	OK(fi_ep_bind(node->ep, &(node->rx = open_cq(node))->fid, FI_RECV | flags));
}

static inline void open_node(struct node *node, struct fi_info *hints)
{
	prepare(node, hints, 0);
	OK(fi_enable(node->ep));
}

static inline fi_addr_t meet(struct node *node, struct node *other)
{
	char name[NAME_LEN];
	OK(fi_getname(&other->ep->fid, name, &(size_t){sizeof(name)}));
	IS(fi_av_insert(node->av, name, 1, &node->peer, 0, NULL), 1);
	return node->peer;
}

static inline void enable_pair(void)
{
	OK(fi_enable(a.ep));
	OK(fi_enable(b.ep));
	meet(&a, &b);
	meet(&b, &a);
}

static inline void open_pair(struct fi_info *hints)
{
	prepare(&a, hints, 0);
	prepare(&b, hints, 0);
	enable_pair();
}

/* A scalable endpoint with that many contexts of each kind, none of them made yet. */
static inline void open_scalable(struct node *node, struct fi_info *hints, size_t contexts)
{
	hints->ep_attr->tx_ctx_cnt = hints->ep_attr->rx_ctx_cnt = contexts;
	open_domain(node, hints);
	OK(fi_scalable_ep(node->domain, node->info, &node->ep, NULL));
	OK(fi_scalable_ep_bind(node->ep, &node->av->fid, 0));
	OK(fi_enable(node->ep));
}

/* An enabled context, for FI_TRANSMIT or FI_RECV, with a queue of its own. */
static inline struct fid_ep *open_context(struct node *node, uint64_t way, int index, struct fid_cq **cq)
{
	struct fid_ep *ep;
	OK(way == FI_RECV ? fi_rx_context(node->ep, index, NULL, &ep, NULL) :
			    fi_tx_context(node->ep, index, NULL, &ep, NULL));
	OK(fi_ep_bind(ep, &(*cq = open_cq(node))->fid, way));
	OK(fi_enable(ep));
	return ep;
}

static inline struct fid_mr *expose(struct node *node, void *start, size_t len, uint64_t key)
{
	struct fid_mr *mr;
	OK(fi_mr_reg(node->domain, start, len, REMOTE, 0, key, 0, &mr, NULL));
	return mr;
}

static inline char *pattern(size_t seed, size_t len)
{
	char *bytes = malloc(len + 1);
	for (size_t i = 0; i < len; i++)
		bytes[i] = (char)(1 + (seed * 31 + i * 7 + i / 251) % 255);
	return bytes;
}

/* Arguments for the message forms, from a to b. They last until the end of the caller's block. */
#define IOV(start, len) (&(struct iovec){(void *)(start), len})
#define TAGGED(start, len, tag_, id) (&(struct fi_msg_tagged){ \
	.msg_iov = IOV(start, len), .iov_count = 1, .addr = a.peer, .tag = tag_, .context = ID(id)})
#define ACCESS(start, len, address, key, id) (&(struct fi_msg_rma){ \
	.msg_iov = IOV(start, len), .iov_count = 1, .addr = a.peer, .context = ID(id), \
	.rma_iov = &(struct fi_rma_iov){address, len, key}, .rma_iov_count = 1})

int main(void)
{
	if (!chosen_case)
		FAIL("there is no case '%s'\n", chosen);
	alarm(3 * PATIENCE_MS / 1000);
	chosen_case();
	return 0;
}
