#include "bucket/signing.h"

#include "base/text.h"
#include "net/tls.h"

#include <ctype.h>
#include <openssl/hmac.h>
#include <stdio.h>

#define ALGORITHM "AWS4-HMAC-SHA256"

static void put(buffer *out, const char *text) {
    buffer_put(out, text, strlen(text));
}

static void put_escaped(buffer *out, const char *text, bool keeps_slashes) {
    for (const unsigned char *c = (const unsigned char *)text; *c; c++) {
        char escaped[4];
        snprintf(escaped, sizeof escaped, "%%%02X", *c);
        if ((*c < 128 && isalnum(*c)) || strchr(keeps_slashes ? "-._~/" : "-._~", *c))
            buffer_put(out, c, 1);
        else
            put(out, escaped);
    }
}

static void put_hex(buffer *out, sha256 hash) {
    char hex[2 * sizeof hash + 1];
    hex_encode(hash.bytes, sizeof hash, hex);
    put(out, hex);
}

static void put_path(buffer *out, const bucket_settings *b, const char *key) {
    const size_t length = strlen(b->path);
    buffer_put(out, b->path, key || length == 1 ? length : length - 1);
    if (!key)
        return;
    put_escaped(out, b->prefix, true);
    put_escaped(out, key, true);
}

static void put_parameter(buffer *out, const char *name, const char *value) {
    put(out, "&");
    put(out, name);
    put(out, "=");
    put_escaped(out, value, false);
}

/* What a signature is bound to, apart from the call. */
typedef struct {
    char moment[24], day[16], scope[128], header_names[128];
    name_value headers[4];
} signature_terms;

static signature_terms terms_of(const bucket_settings *b, const s3_call *call, time_t now) {
    signature_terms t = {0};
    struct tm fields;
    gmtime_r(&now, &fields);
    strftime(t.moment, sizeof t.moment, "%Y%m%dT%H%M%SZ", &fields);
    strftime(t.day, sizeof t.day, "%Y%m%d", &fields);
    snprintf(t.scope, sizeof t.scope, "%s/%s/s3/aws4_request", t.day, b->region);
    size_t count = 0;
    for (; count < COUNT_OF(call->headers) && call->headers[count].name; count++)
        t.headers[count] = call->headers[count];
    for (; count && strcmp(t.headers[count - 1].name, "host") > 0; count--)
        t.headers[count] = t.headers[count - 1];
    t.headers[count] = (name_value){"host", b->host};
    for (size_t i = 0, at = 0; i < COUNT_OF(t.headers) && t.headers[i].name; i++)
        at += (size_t)snprintf(t.header_names + at, sizeof t.header_names - at, "%s%s",
                               i ? ";" : "", t.headers[i].name);
    return t;
}

static void put_query(buffer *out, const bucket_settings *b, const s3_call *call,
                      const signature_terms *t) {
    char credential[sizeof b->keys.id + sizeof t->scope], seconds[16];
    snprintf(credential, sizeof credential, "%s/%s", b->keys.id, t->scope);
    snprintf(seconds, sizeof seconds, "%d", SIGNATURE_SECONDS);
    put(out, "X-Amz-Algorithm=" ALGORITHM);
    put_parameter(out, "X-Amz-Credential", credential);
    put_parameter(out, "X-Amz-Date", t->moment);
    put_parameter(out, "X-Amz-Expires", seconds);
    if (b->keys.session_token[0])
        put_parameter(out, "X-Amz-Security-Token", b->keys.session_token);
    put_parameter(out, "X-Amz-SignedHeaders", t->header_names);
    for (size_t i = 0; i < COUNT_OF(call->query) && call->query[i].name; i++)
        put_parameter(out, call->query[i].name, call->query[i].value);
}

static void put_canonical_request(buffer *out, const bucket_settings *b, const s3_call *call,
                                  const signature_terms *t) {
    put(out, call->method);
    put(out, "\n");
    put_path(out, b, call->key);
    put(out, "\n");
    put_query(out, b, call, t);
    put(out, "\n");
    for (size_t i = 0; i < COUNT_OF(t->headers) && t->headers[i].name; i++) {
        put(out, t->headers[i].name);
        put(out, ":");
        put(out, t->headers[i].value);
        put(out, "\n");
    }
    put(out, "\n");
    put(out, t->header_names);
    put(out, "\nUNSIGNED-PAYLOAD");
}

static sha256 keyed_hash(const void *key, size_t key_size, const char *text) {
    sha256 out = {0};
    HMAC(EVP_sha256(), key, (int)key_size, (const uint8_t *)text, strlen(text), out.bytes, NULL);
    return out;
}

static sha256 sign(const bucket_settings *b, const signature_terms *t, sha256 request) {
    char secret[sizeof b->keys.secret + 4], hex[2 * sizeof request + 1], text[320];
    snprintf(secret, sizeof secret, "AWS4%s", b->keys.secret);
    hex_encode(request.bytes, sizeof request, hex);
    snprintf(text, sizeof text, ALGORITHM "\n%s\n%s\n%s", t->moment, t->scope, hex);
    const char *const steps[] = {b->region, "s3", "aws4_request", text};
    sha256 key = keyed_hash(secret, strlen(secret), t->day);
    for (size_t i = 0; i < COUNT_OF(steps); i++)
        key = keyed_hash(key.bytes, sizeof key, steps[i]);
    return key;
}

void signing_write_url(const bucket_settings *b, const s3_call *call, time_t now, buffer *out) {
    const signature_terms t = terms_of(b, call, now);
    buffer_clear(out);
    put_canonical_request(out, b, call, &t);
    if (out->failed)
        return;
    const sha256 signature = sign(b, &t, sha256_of(buffer_slice(out)));
    buffer_clear(out);
    put(out, b->is_secure ? "https://" : "http://");
    put(out, b->host);
    put_path(out, b, call->key);
    put(out, "?");
    put_query(out, b, call, &t);
    put(out, "&X-Amz-Signature=");
    put_hex(out, signature);
    buffer_put_u8(out, 0);
}
