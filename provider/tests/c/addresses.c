/* Address vectors, sources and directed receives. */

#include "check.h"

static struct node c;

static void check_reaches(fi_addr_t address, struct node *node)
{
	char got = 0;
	POST(fi_recv(node->ep, &got, 1, NULL, FI_ADDR_UNSPEC, NULL));
	POST(fi_inject(a.ep, "x", 1, address));
	NEXT(node->rx);
	IS(got, 'x');
}

static void check_vector(enum fi_av_type type)
{
	struct fi_info *hints = hints_for(FI_MSG);
	char name[NAME_LEN], found[NAME_LEN];
	size_t len = 1;
	hints->domain_attr->av_type = type;
	open_pair(hints);
	open_node(&c, hints);
	fi_addr_t to_b = a.peer, to_c = meet(&a, &c);
	TRUE(type == FI_AV_MAP || (to_b == 0 && to_c == 1));
	check_reaches(to_b, &b);
	check_reaches(to_c, &c);
	IS(fi_getname(&c.ep->fid, name, &len), -FI_ETOOSMALL);
	OK(fi_getname(&c.ep->fid, name, &len));
	OK(fi_av_lookup(a.av, to_c, found, &len));
	OK(memcmp(name, found, len));

	OK(fi_av_remove(a.av, &to_b, 1, 0));
	IS(fi_inject(a.ep, "x", 1, to_b), -FI_EINVAL);
	IS(fi_av_lookup(a.av, to_b, found, &len), -FI_EINVAL);
	check_reaches(to_c, &c);
	/* A table gives the lowest free index, which now stands for another peer. */
	TRUE(meet(&a, &a) == 0 || type == FI_AV_MAP);
	check_reaches(a.peer, &a);
	check_reaches(meet(&a, &b), &b);
}

CASE(a_table_inserts_looks_up_and_removes) { check_vector(FI_AV_TABLE); }
CASE(a_map_inserts_looks_up_and_removes) { check_vector(FI_AV_MAP); }

CASE(a_bad_name_fails_alone)
{
	char names[2][NAME_LEN] = {"not a name"};
	fi_addr_t addresses[2];
	int errors[2];
	open_pair(hints_for(FI_MSG));
	OK(fi_getname(&b.ep->fid, names[1], &(size_t){NAME_LEN}));
	IS(fi_av_insert(a.av, names, 2, addresses, FI_SYNC_ERR, errors), 1);
	IS(addresses[0], FI_ADDR_NOTAVAIL);
	TRUE(errors[0] && !errors[1]);
	check_reaches(addresses[1], &b);
}

CASE(a_receive_gives_its_source_once_that_is_inserted)
{
	open_pair(hints_for(FI_MSG | FI_SOURCE));
	open_node(&c, a.info);
	meet(&c, &b);
	struct node *senders[] = {&a, &c, &c};
	for (int i = 0; i < 3; i++) {
		fi_addr_t expected = i == 0 ? b.peer : i == 1 ? FI_ADDR_NOTAVAIL : meet(&b, &c);
		POST(fi_recv(b.ep, NULL, 0, NULL, FI_ADDR_UNSPEC, NULL));
		POST(fi_inject(senders[i]->ep, NULL, 0, senders[i]->peer));
		IS(take(b.rx).source, expected);
	}
}

static void check_direction(uint64_t caps, int first_taker)
{
	char got[2];
	open_pair(hints_for(FI_MSG | caps));
	open_node(&c, a.info);
	fi_addr_t from_a = b.peer, from_c = meet(&b, &c);
	POST(fi_recv(b.ep, &got[0], 1, NULL, from_c, ID(0)));
	POST(fi_recv(b.ep, &got[1], 1, NULL, from_a, ID(1)));
	POST(fi_inject(a.ep, "a", 1, a.peer));
	IS(NEXT(b.rx).op_context, first_taker);
	meet(&c, &b);
	POST(fi_inject(c.ep, "c", 1, c.peer));
	NEXT(b.rx);
	TRUE(got[first_taker] == 'a' && got[!first_taker] == 'c');
}

CASE(a_directed_receive_takes_only_its_source) { check_direction(FI_DIRECTED_RECV, 1); }
CASE(without_directed_receives_the_source_is_ignored) { check_direction(0, 0); }

CASE(a_peer_that_is_inserted_by_its_service_after_it_spoke_is_a_source)
{
	char name[NAME_LEN], text[200];
	struct fi_info *hints = hints_for(FI_MSG | FI_SOURCE);
	hints->ep_attr->auth_key = (uint8_t *)strdup("a key that only this test has");
	hints->ep_attr->auth_key_size = strlen((char *)hints->ep_attr->auth_key);
	open_node(&a, hints);
	open_node(&b, hints);
	POST(fi_inject(a.ep, NULL, 0, meet(&a, &b)));
	POST(fi_recv(b.ep, NULL, 0, NULL, FI_ADDR_UNSPEC, NULL));
	IS(take(b.rx).source, FI_ADDR_NOTAVAIL);
	OK(fi_getname(&a.ep->fid, name, &(size_t){sizeof(name)}));
	fi_av_straddr(a.av, name, text, &(size_t){sizeof(text)});
	for (int i = 0; i < 2; i++) {
		IS(fi_av_insertsvc(b.av, text, NULL, &b.peer, 0, NULL), 1);
		POST(fi_send(b.ep, NULL, 0, NULL, b.peer, NULL));
		NEXT(b.tx);
		POST(fi_inject(a.ep, NULL, 0, a.peer));
		POST(fi_recv(b.ep, NULL, 0, NULL, FI_ADDR_UNSPEC, NULL));
		IS(take(b.rx).source, b.peer);
		OK(fi_av_remove(b.av, &b.peer, 1, 0));
	}
}
