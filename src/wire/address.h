/* HOST:PORT, where the host is a name, an IPv4 address, or an IPv6 address in brackets. */
#pragma once

#include "base/bytes.h"

#include <sys/socket.h>

#define MAX_HOST 253
#define MAX_ENDPOINTS 8

typedef struct {
    char host[MAX_HOST + 1];
    uint16_t port;
} address;

/* What an address resolves to. */
typedef struct {
    struct sockaddr_storage socket;
    socklen_t size;
} endpoint;

typedef struct {
    endpoint items[MAX_ENDPOINTS];
    size_t count;
} endpoint_list;

/* Returned by value, so that `address_format(&a).text` can be an argument. */
typedef struct {
    char text[MAX_HOST + 9];
} address_text;

spw_status address_parse(const char *text, address *out, spw_error *err);
address_text address_format(const address *a);
/* Whether it stands for every interface, and so cannot be dialled. */
bool address_is_wildcard(const address *a);
/* Blocks for as long as the system's resolver allows. */
spw_status address_resolve(const address *a, endpoint_list *out, spw_error *err);
address address_of(const endpoint *e);
/* Opens a socket that does not block. The caller closes `fd` unless it is negative. */
spw_status address_listen(const address *at, int *fd, endpoint *bound, spw_error *err);
