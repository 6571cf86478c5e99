#include "net/endpoint.h"

#include "base/file.h"
#include "base/text.h"
#include "base/thread.h"

#include <assert.h>
#include <errno.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define MAX_URL_FILE (4 * KIB)

spw_status url_load(const char *given, url *out, spw_error *err) {
    if (given[0] != '@')
        return url_parse((slice){(const uint8_t *)given, strlen(given)}, out, err);
    if (strstr(given, URL_SCHEME))
        return FAIL(err, SPW_INVALID, "@ goes before a file's path, not before a URL");
    buffer text = {0};
    spw_status status = file_load(given + 1, MAX_URL_FILE, &text, err);
    if (status == SPW_OK && (status = url_parse(buffer_slice(&text), out, err)))
        error_prefix(err, "%s", given + 1);
    buffer_free(&text);
    return status;
}

spw_status address_resolve(const address *a, endpoint_list *out, spw_error *err) {
    assert(blocking_is_allowed());
    char port[8];
    snprintf(port, sizeof port, "%u", a->port);
    struct addrinfo hints = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICSERV}, *found;
    out->count = 0;
    int failure = getaddrinfo(a->host, port, &hints, &found);
    if (failure)
        return FAIL(err, SPW_UNREACHABLE, "cannot look up %s: %s", a->host, gai_strerror(failure));
    for (const struct addrinfo *i = found; i && out->count < MAX_ENDPOINTS; i = i->ai_next) {
        endpoint *e = &out->items[out->count++];
        e->size = i->ai_addrlen;
        memcpy(&e->socket, i->ai_addr, i->ai_addrlen);
    }
    freeaddrinfo(found);
    return SPW_OK;
}

address address_of(const endpoint *e) {
    address out = {0};
    char port[8] = "";
    uint64_t number;
    getnameinfo((const struct sockaddr *)&e->socket, e->size, out.host, sizeof out.host, port,
                sizeof port, NI_NUMERICHOST | NI_NUMERICSERV);
    out.port = text_to_u64(port, &number) ? (uint16_t)number : 0;
    return out;
}

const char *address_of_everything(void) {
    const int fd = socket(AF_INET6, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (fd < 0)
        return "0.0.0.0:0";
    close(fd);
    return "[::]:0";
}

static int listen_at(const endpoint *at) {
    int fd = socket(at->socket.ss_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0), on = 1;
    if (fd >= 0 &&
        (setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) != 0 ||
         bind(fd, (const struct sockaddr *)&at->socket, at->size) != 0 || listen(fd, SOMAXCONN))) {
        int cause = errno;
        close(fd);
        errno = cause;
        return -1;
    }
    return fd;
}

spw_status address_listen(const address *at, int *fd, endpoint *bound, spw_error *err) {
    endpoint_list choices;
    *fd = -1;
    TRY(address_resolve(at, &choices, err));
    /* A port in use is an error: trying the name's next address would split the clients. */
    errno = 0;
    for (size_t i = 0; *fd < 0 && errno != EADDRINUSE && i < choices.count; i++)
        *fd = listen_at(&choices.items[i]);
    *bound = (endpoint){.size = sizeof bound->socket};
    if (*fd < 0 || getsockname(*fd, (struct sockaddr *)&bound->socket, &bound->size) != 0)
        return FAIL_ERRNO(err, SPW_IO, "cannot listen on %s", address_format(at).text);
    return SPW_OK;
}

void socket_tune_for_bulk(int fd) {
    /* Buffer sizes are left alone: setting one turns off the kernel's own tuning. */
    const char *wanted = getenv("SPARROW_CONGESTION");
    wanted = wanted && *wanted ? wanted : "bbr";
    setsockopt(fd, IPPROTO_TCP, TCP_CONGESTION, wanted, (socklen_t)strlen(wanted));
}
