/* sparrow://TOKEN@HOST:PORT/FINGERPRINT: all that a client needs. No error quotes a URL. */
#pragma once

#include "protocol/address.h"

#define URL_SCHEME "sparrow://"

typedef struct {
    uint8_t bytes[32];
} sha256;

static inline bool sha256_equal(const sha256 *a, const sha256 *b) {
    return memcmp(a, b, sizeof *a) == 0;
}

typedef struct {
    uint8_t bytes[16];
} token;

/* Compares in constant time, so that timing reveals nothing about a token. */
bool token_equal(const token *a, const token *b);

typedef struct {
    address address;
    token token;
    sha256 fingerprint;
} url;

typedef struct {
    char text[sizeof(address_text) + 128];
} url_text;

url_text url_format(const url *u);
spw_status url_parse(slice text, url *out, spw_error *err);

/* Masks the token of every URL in a message, in case a URL was given in place of a path. */
void url_hide_tokens(char *text);
