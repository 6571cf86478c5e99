#include "protocol/address.h"

#include "base/text.h"

#include <stdio.h>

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
