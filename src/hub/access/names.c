#include "hub/access/names.h"

#include "base/text.h"

#include <netinet/in.h>

#define SHORT_ID_DIGITS 4
#define REGION_ID_BYTES 4

static bool is_taken(const roster *r, const peer *p) {
    for (size_t i = 0; i < r->count; i++) {
        const peer *other = r->peers[i];
        if (other != p && !peer_publishes(other) && strcmp(other->hello.name, p->hello.name) == 0)
            return true;
    }
    return false;
}

static bool was_renamed(const follower_names *names, uint64_t client) {
    for (size_t i = 0; i < min_u64(names->count, MAX_PEERS); i++)
        if (names->renamed[i] == client)
            return true;
    return false;
}

/* A long name loses whole characters from its end to make room. */
static void append_id(peer *p, size_t digits) {
    char *name = p->hello.name;
    size_t length = min_u64(strlen(name), MAX_NAME - 1 - digits);
    while (!text_is_utf8(name, length))
        length--;
    name[length] = '#';
    memcpy(name + length + 1, public_id_of(p->hello.client).text, digits);
    name[length + 1 + digits] = '\0';
}

void names_make_unique(follower_names *names, const roster *r, peer *p) {
    if (!was_renamed(names, p->hello.client)) {
        if (!is_taken(r, p))
            return;
        names->renamed[names->count++ % MAX_PEERS] = p->hello.client;
    }
    const msg_hello given = p->hello;
    append_id(p, SHORT_ID_DIGITS);
    if (is_taken(r, p)) {
        p->hello = given;
        append_id(p, sizeof(public_id) - 1);
    }
}

/* IPv6 has no NAT, so there the hosts of one LAN share only the first half of their addresses. */
static slice site_of(const endpoint *e) {
    const struct in_addr *v4 = &((const struct sockaddr_in *)&e->socket)->sin_addr;
    const struct in6_addr *v6 = &((const struct sockaddr_in6 *)&e->socket)->sin6_addr;
    if (e->socket.ss_family != AF_INET6)
        return (slice){(const uint8_t *)v4, sizeof *v4};
    return IN6_IS_ADDR_V4MAPPED(v6) ? (slice){v6->s6_addr + sizeof *v6 - sizeof *v4, sizeof *v4}
                                    : (slice){v6->s6_addr, sizeof *v6 / 2};
}

void names_choose_region(peer *p, const endpoint *from, const token *secret) {
    if (!p->hello.auto_region)
        return;
    const slice site = site_of(from);
    uint8_t salted[sizeof *secret + sizeof(struct in6_addr)] = {0};
    memcpy(salted, secret, sizeof *secret);
    memcpy(salted + sizeof *secret, site.data, site.size);
    const sha256 hash = sha256_of((slice){salted, sizeof salted});
    hex_encode(hash.bytes, REGION_ID_BYTES, stpcpy(p->hello.region, AUTO_REGION "-"));
    p->hello.offers_relay = true;
}
