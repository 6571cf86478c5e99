#include "wire/address.h"

#include "base/text.h"

#include <errno.h>
#include <netdb.h>
#include <netinet/in.h>
#include <stdio.h>
#include <unistd.h>

#define NAME_CHARACTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789.-_"

spw_status address_parse(const char *text, address *out, spw_error *err) {
    bool bracketed = text[0] == '[';
    const char *host = text + bracketed;
    size_t length = strspn(host, bracketed ? NAME_CHARACTERS ":%" : NAME_CHARACTERS);
    const char *separator = bracketed ? "]:" : ":";
    uint64_t port;
    if (length == 0 || length > MAX_HOST || !text_starts_with(host + length, separator) ||
        !text_to_u64(host + length + strlen(separator), &port) || port > UINT16_MAX)
        return FAIL(err, SPW_INVALID, "an address is HOST:PORT, as in 10.0.0.5:7400 or [::1]:7400");
    *out = (address){.port = (uint16_t)port};
    memcpy(out->host, host, length);
    return SPW_OK;
}

address_text address_format(const address *a) {
    address_text out;
    snprintf(out.text, sizeof out.text, strchr(a->host, ':') ? "[%s]:%u" : "%s:%u", a->host,
             a->port);
    return out;
}

bool address_is_wildcard(const address *a) {
    return strcmp(a->host, "0.0.0.0") == 0 || strcmp(a->host, "::") == 0;
}

spw_status address_resolve(const address *a, endpoint_list *out, spw_error *err) {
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
    /* A port in use is final: taking the name's other address would split its clients. */
    errno = 0;
    for (size_t i = 0; *fd < 0 && errno != EADDRINUSE && i < choices.count; i++)
        *fd = listen_at(&choices.items[i]);
    *bound = (endpoint){.size = sizeof bound->socket};
    if (*fd < 0 || getsockname(*fd, (struct sockaddr *)&bound->socket, &bound->size) != 0)
        return FAIL_ERRNO(err, SPW_IO, "cannot listen on %s", address_format(at).text);
    return SPW_OK;
}
