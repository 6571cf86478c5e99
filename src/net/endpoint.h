/* Loads URLs, resolves addresses, and opens listening sockets. */
#pragma once

#include "protocol/url.h"

#include <sys/socket.h>

#define MAX_ENDPOINTS 8

/* What an address resolves to. */
typedef struct {
    struct sockaddr_storage socket;
    socklen_t size;
} endpoint;

typedef struct {
    endpoint items[MAX_ENDPOINTS];
    size_t count;
} endpoint_list;

/* Takes a URL, or "@FILE". */
spw_status url_load(const char *given, url *out, spw_error *err);

/* Blocks for as long as the system's resolver allows. */
spw_status address_resolve(const address *a, endpoint_list *out, spw_error *err);
address address_of(const endpoint *e);
/* A free port on every address of this host: of both families if it has IPv6. */
const char *address_of_everything(void);
/* Opens a socket that does not block. The caller closes `fd` unless it is negative. */
spw_status address_listen(const address *at, int *fd, endpoint *bound, spw_error *err);

void socket_tune_for_bulk(int fd);
