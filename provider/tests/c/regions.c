/* Memory regions: each mr_mode, keys and rights. */

#include "check.h"

/* How a write ends. What succeeds is at the target. */
static int put(const void *bytes, size_t len, uint64_t address, uint64_t key)
{
	POST(fi_writemsg(a.ep, ACCESS(bytes, len, address, key, 0), FI_DELIVERY_COMPLETE));
	return take(a.tx).error.err;
}

static int get(void *bytes, size_t len, uint64_t address, uint64_t key)
{
	POST(fi_read(a.ep, bytes, len, NULL, a.peer, address, key, NULL));
	return take(a.tx).error.err;
}

/* No mode is ever required, so a program that wants one sets it in what fi_getinfo gave. */
static void open_pair_in_mode(int mode)
{
	struct node *nodes[] = {&a, &b};
	struct fi_info *info;
	OK(fi_getinfo(VERSION, NULL, NULL, 0, hints_for(FI_RMA | FI_MSG), &info));
	info->domain_attr->mr_mode = mode;
	for (int i = 0; i < 2; i++) {
		struct node *node = nodes[i];
		OK(fi_fabric(info->fabric_attr, &node->fabric, NULL));
		OK(fi_domain(node->fabric, info, &node->domain, NULL));
		OK(fi_av_open(node->domain, &(struct fi_av_attr){0}, &node->av, NULL));
		OK(fi_endpoint(node->domain, info, &node->ep, NULL));
		OK(fi_ep_bind(node->ep, &node->av->fid, 0));
		OK(fi_ep_bind(node->ep, &(node->tx = node->rx = open_cq(node))->fid, FI_TRANSMIT | FI_RECV));
	}
	enable_pair();
}

static void check_mode(int mode, bool is_virtual, bool has_our_key)
{
	static char theirs[LONG + 2], got[LONG];
	char *bytes = pattern(1, LONG);
	open_pair_in_mode(mode);
	uint64_t key = fi_mr_key(expose(&b, theirs + 1, LONG, ~1ULL)), base = is_virtual ? (uintptr_t)theirs + 1 : 0;
	IS(key == ~1ULL, has_our_key);
	OK(put(bytes, LONG, base, key));
	OK(memcmp(theirs + 1, bytes, LONG));
	OK(get(got, LONG - 5, base + 5, key));
	OK(memcmp(got, bytes + 5, LONG - 5));
	IS(put("xx", 2, base + LONG - 1, key), FI_EACCES);
	IS(put("xx", 2, base - 1, key), FI_EACCES);
	IS(put("xx", 2, base, key ^ 2), FI_EACCES);
	OK(theirs[0] || theirs[LONG + 1] || memcmp(theirs + 1, bytes, LONG));
	OK(put("y", 1, base, key));
}

CASE(by_default_keys_are_requested_and_addresses_are_offsets) { check_mode(0, false, true); }
CASE(fi_mr_scalable_is_the_default) { check_mode(FI_MR_SCALABLE, false, true); }
CASE(fi_mr_basic_has_provider_keys_and_virtual_addresses) { check_mode(FI_MR_BASIC, true, false); }
CASE(fi_mr_prov_key_ignores_the_requested_key) { check_mode(FI_MR_PROV_KEY, false, false); }
CASE(fi_mr_virt_addr_takes_pointers) { check_mode(FI_MR_VIRT_ADDR | FI_MR_ALLOCATED, true, true); }

CASE(one_region_covers_the_address_space)
{
	char on_stack[8] = "stack", got[8], *bytes = pattern(1, LONG);
	open_pair(hints_for(FI_RMA));
	struct fid_mr *mr = expose(&b, NULL, SIZE_MAX, 0);
	char *made_later = malloc(64 << 20);
	OK(put(bytes, LONG, (uintptr_t)made_later, 0));
	OK(memcmp(made_later, bytes, LONG));
	OK(get(got, 8, (uintptr_t)on_stack, 0));
	OK(strcmp(got, "stack"));
	IS(get(got, 8, 0, 0), FI_EACCES);
	CLOSE(mr);
	IS(get(got, 8, (uintptr_t)on_stack, 0), FI_EACCES);
}

CASE(a_key_is_free_again_once_its_region_closes)
{
	char bytes[4] = {0};
	struct fid_mr *twin;
	open_pair(hints_for(FI_RMA));
	for (int i = 0; i < 4; i++) {
		struct fid_mr *mr = expose(&b, &bytes[i], 1, 1);
		IS(fi_mr_reg(b.domain, bytes, 1, REMOTE, 0, 1, 0, &twin, NULL), -FI_ENOKEY);
		OK(put(&"abcd"[i], 1, 0, 1));
		CLOSE(mr);
		if (i % 2)
			IS(put("x", 1, 0, 1), FI_EACCES);
	}
	OK(memcmp(bytes, "abcd", 4));
}

CASE(a_region_gives_only_the_access_that_it_names)
{
	uint64_t access[] = {FI_REMOTE_READ, FI_REMOTE_WRITE, FI_READ | FI_WRITE};
	char bytes[] = "rwl", got;
	struct fid_mr *mr;
	open_pair(hints_for(FI_RMA));
	for (int i = 0; i < 3; i++) {
		OK(fi_mr_reg(b.domain, &bytes[i], 1, access[i], 0, i, 0, &mr, NULL));
		for (int again = 0; again < 2; again++) {
			IS(get(&got, 1, 0, i), i == 0 ? 0 : FI_EACCES);
			IS(put("x", 1, 0, i), i == 1 ? 0 : FI_EACCES);
		}
	}
	OK(strcmp(bytes, "rxl"));
}

CASE(an_endpoint_gives_only_the_access_that_it_names)
{
	char byte = 'r', got;
	prepare(&a, hints_for(FI_RMA), 0);
	prepare(&b, hints_for(FI_RMA | FI_REMOTE_READ), 0);
	/* A region may be older than its endpoint. */
	expose(&b, &byte, 1, 1);
	enable_pair();
	OK(get(&got, 1, 0, 1));
	IS(put("x", 1, 0, 1), FI_EACCES);
	TRUE(got == 'r' && byte == 'r');
}

CASE(local_buffers_may_be_registered)
{
	static char got[LONG];
	char *bytes = pattern(1, LONG);
	struct fid_mr *from, *to;
	open_pair_in_mode(FI_MR_LOCAL);
	OK(fi_mr_reg(a.domain, bytes, LONG, FI_SEND, 0, 1, 0, &from, NULL));
	OK(fi_mr_reg(b.domain, got, LONG, FI_RECV, 0, 1, 0, &to, NULL));
	POST(fi_recv(b.ep, got + 2, LONG - 2, fi_mr_desc(to), FI_ADDR_UNSPEC, NULL));
	POST(fi_send(a.ep, bytes + 9, LONG - 9, fi_mr_desc(from), a.peer, NULL));
	IS(NEXT(b.rx).len, LONG - 9);
	NEXT(a.tx);
	OK(memcmp(got + 2, bytes + 9, LONG - 9));
	CLOSE(from);
	CLOSE(to);
}

CASE(a_descriptor_may_be_anything)
{
	static char got[LONG], other[LONG];
	char *bytes = pattern(1, LONG);
	open_pair(hints_for(FI_MSG));
	struct fid_mr *closed = expose(&a, bytes, LONG, 1);
	void *descriptors[] = {ID(0xdead), fi_mr_desc(closed), fi_mr_desc(expose(&a, other, LONG, 2))};
	CLOSE(closed);
	for (size_t i = 0; i < COUNT(descriptors); i++) {
		POST(fi_recv(b.ep, memset(got, 0, LONG), LONG, descriptors[i], FI_ADDR_UNSPEC, NULL));
		POST(fi_send(a.ep, bytes, LONG, descriptors[i], a.peer, NULL));
		NEXT(a.tx);
		NEXT(b.rx);
		OK(memcmp(got, bytes, LONG));
	}
}

CASE(a_raw_key_is_mapped_and_used)
{
	uint8_t raw[9], theirs = 0;
	uint64_t base, key;
	size_t len = 8;
	open_pair(hints_for(FI_RMA));
	OK(fi_mr_raw_attr(expose(&b, &theirs, 1, 77), &base, raw + 1, &len, 0));
	IS(fi_mr_map_raw(a.domain, base, raw + 1, 7, &key, 0), -FI_EINVAL);
	OK(fi_mr_map_raw(a.domain, base, raw + 1, len, &key, 0));
	POST(fi_inject_write(a.ep, "x", 1, a.peer, base, key));
	UNTIL(theirs == 'x');
	OK(fi_mr_unmap_key(a.domain, key));
}

CASE(a_region_closes_though_every_receive_is_posted)
{
	size_t posted = 0;
	open_node(&a, hints_for(FI_RMA | FI_MSG));
	struct fid_mr *mr = expose(&a, &posted, 8, 1);
	while (!fi_recv(a.ep, NULL, 0, NULL, FI_ADDR_UNSPEC, NULL))
		posted++;
	TRUE(posted >= a.info->rx_attr->size);
	CLOSE(mr);
}
