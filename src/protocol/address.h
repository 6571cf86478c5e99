/* HOST:PORT, where the host is a name, an IPv4 address, or an IPv6 address in brackets. */
#pragma once

#include "base/bytes.h"

#define MAX_HOST 253

typedef struct {
    char host[MAX_HOST + 1];
    uint16_t port;
} address;

/* Returned by value, so that `address_format(&a).text` can be an argument. */
typedef struct {
    char text[MAX_HOST + 9];
} address_text;

spw_status address_parse(const char *text, address *out, spw_error *err);
address_text address_format(const address *a);
/* Whether it is the wildcard address, which can be listened on but not dialled. */
bool address_is_wildcard(const address *a);
