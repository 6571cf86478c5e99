#include "bucket/s3.h"

#include "base/pool.h"
#include "base/text.h"
#include "base/thread.h"
#include "bucket/s3_xml.h"
#include "bucket/signing.h"

#include <openssl/evp.h>
#include <stdio.h>
#include <unistd.h>

#define FIRST_RETRY_MS 50
#define LONGEST_RETRY_MS 2000
#define PARALLEL_REQUESTS 8
#define MAX_PAGE_BYTES (8 * MIB)
#define MAX_PAGES 10000

/* ---- One request ----------------------------------------------------------------------------- */

typedef struct {
    s3_call call;
    slice sent;
    buffer *received; /* may be NULL */
    uint64_t limit;
    https_response response;
    s3_error_code code;
} exchange;

static spw_status take_body(void *owner, slice data, spw_error *err) {
    const exchange *x = owner;
    if (x->received->size + data.size > x->limit)
        return FAIL(err, SPW_FORMAT, "it sends more than the limit of %s",
                    human_bytes(x->limit).text);
    buffer_put(x->received, data.data, data.size);
    return buffer_status(x->received, err);
}

static const char *advice_for(const char *code) {
    static const char *const advice[][2] = {
        {"NoSuchBucket", "create the bucket, or check its name and AWS_ENDPOINT_URL"},
        {"InvalidAccessKeyId", "check AWS_ACCESS_KEY_ID and AWS_ENDPOINT_URL"},
        {"SignatureDoesNotMatch", "check AWS_SECRET_ACCESS_KEY"},
        {"Unauthorized", "check AWS_ACCESS_KEY_ID and AWS_ENDPOINT_URL"},
        {"ExpiredRequest", "set this machine's clock"},
        {"ExpiredToken", "renew the session token"},
        {"InvalidToken", "renew the session token"},
        {"InvalidTokenId", "renew the session token"},
        {"AuthorizationQueryParametersError", "check AWS_REGION"},
        {"RequestTimeTooSkewed", "set this machine's clock"},
        {"NotImplemented", "Sparrow needs a store that has conditional writes"},
        {"AccessDenied", "the keys must be current and may get, put, delete and list there, and "
                         "this machine's clock must be right"}};
    for (size_t i = 0; i < COUNT_OF(advice); i++)
        if (strcmp(code, advice[i][0]) == 0)
            return advice[i][1];
    return "";
}

static bool says(const exchange *x, const char *code) {
    return strcmp(x->code.text, code) == 0;
}

static bool is_missing(const exchange *x) {
    return x->response.status == 404 && !says(x, "NoSuchBucket") && x->call.key;
}

static spw_status judge(const bucket_settings *b, exchange *x, spw_error *err) {
    const long status = x->response.status;
    x->code = s3_xml_read_error(x->response.error_body);
    if (status / 100 == 2 || status == 304 || is_missing(x))
        return SPW_OK;
    if (status == 412)
        return FAIL(err, SPW_MISMATCH, "another has written %s", x->call.key);
    if ((status == 301 || status == 400) && x->response.region[0] &&
        strcmp(x->response.region, b->region) != 0)
        return FAIL(err, SPW_DENIED, "it is not in the region %s: set AWS_REGION=%s", b->region,
                    x->response.region);
    const bool may_pass = status / 100 == 3 || status == 408 || status == 409 || status == 429 ||
                          (status >= 500 && status != 501) || says(x, "RequestTimeout") ||
                          says(x, "BadDigest") || says(x, "IncompleteBody") ||
                          says(x, "ClientDisconnect");
    const char *advice = advice_for(x->code.text);
    return FAIL(err, may_pass ? SPW_UNREACHABLE : SPW_DENIED, "it answers a %s with %ld%s%s%s%s",
                x->call.method, status, x->code.text[0] ? " " : "", x->code.text,
                *advice ? ": " : "", advice);
}

static spw_status try_once(const s3_session *s, exchange *x, buffer *url, spw_error *err) {
    char lines[COUNT_OF(x->call.headers)][192];
    signing_write_url(s->settings, &x->call, time(NULL), url);
    TRY(buffer_status(url, err));
    https_request request = {x->call.method,
                             (const char *)url->data,
                             .body = x->sent,
                             .ca_file = s->settings->ca_file,
                             .take = x->received ? take_body : NULL,
                             .owner = x};
    for (size_t i = 0; i < COUNT_OF(lines) && x->call.headers[i].name; i++) {
        snprintf(lines[i], sizeof lines[i], "%s: %s", x->call.headers[i].name,
                 x->call.headers[i].value);
        request.headers[i] = lines[i];
    }
    if (x->received)
        buffer_clear(x->received);
    TRY(https_perform(s->client, &request, &x->response, err));
    return judge(s->settings, x, err);
}

static spw_status try_patiently(const s3_session *s, exchange *x, spw_error *err) {
    const int64_t deadline = clock_ms() + s->patience_ms;
    buffer url = {0};
    spw_status status;
    for (uint64_t wait_ms = FIRST_RETRY_MS;
         (status = try_once(s, x, &url, err)) == SPW_UNREACHABLE &&
         clock_ms() + (int64_t)wait_ms < deadline;
         wait_ms = min_u64(2 * wait_ms, LONGEST_RETRY_MS))
        for (uint64_t slept = 0; slept < wait_ms && !cancel_is_set(s->client->cancel);
             slept += FIRST_RETRY_MS)
            usleep(FIRST_RETRY_MS * 1000);
    buffer_free(&url);
    return status;
}

/* A long download may outlast the session token that it began with. */
static spw_status perform(const s3_session *s, exchange *x, spw_error *err) {
    const spw_status status = try_patiently(s, x, err);
    if (status != SPW_DENIED || !s->patience_ms)
        return status;
    bucket_settings renewed = *s->settings;
    if (bucket_keys_load(&renewed.keys, NULL) != SPW_OK ||
        strcmp(renewed.keys.session_token, s->settings->keys.session_token) == 0)
        return status;
    return try_patiently(&(s3_session){&renewed, s->client, s->patience_ms}, x, err);
}

static spw_status take_tag(const exchange *x, s3_tag *out, spw_error *err) {
    memcpy(out->text, x->response.etag, sizeof out->text);
    return out->text[0] ? SPW_OK : FAIL(err, SPW_UNREACHABLE, "its answer has no ETag");
}

/* ---- Objects --------------------------------------------------------------------------------- */

/* A signature in the query does not cover the body, so Content-MD5 does. */
spw_status s3_put(const s3_session *s, const char *key, slice body, const s3_tag *condition,
                  s3_tag *out, spw_error *err) {
    uint8_t md5[16], encoded[32];
    if (!EVP_Digest(body.data, body.size, md5, NULL, EVP_md5(), NULL))
        return FAIL(err, SPW_DENIED, "this OpenSSL has no MD5, with which a bucket checks uploads");
    EVP_EncodeBlock(encoded, md5, sizeof md5);
    exchange x = {{"PUT", key, .headers = {{"content-md5", (const char *)encoded}}}, .sent = body};
    if (condition)
        x.call.headers[1] = condition->text[0] ? (name_value){"if-match", condition->text}
                                               : (name_value){"if-none-match", "*"};
    TRY(perform(s, &x, err));
    if (x.response.status / 100 != 2)
        return FAIL(err, condition ? SPW_MISMATCH : SPW_UNREACHABLE, "it answers a PUT with %ld",
                    x.response.status);
    return out ? take_tag(&x, out, err) : SPW_OK;
}

spw_status s3_get(const s3_session *s, const char *key, uint64_t limit, buffer *body, s3_tag *tag,
                  spw_error *err) {
    exchange x = {{.method = "GET", .key = key}, .received = body, .limit = limit};
    if (tag->text[0])
        x.call.headers[0] = (name_value){"if-none-match", tag->text};
    TRY(perform(s, &x, err));
    if (is_missing(&x))
        *tag = (s3_tag){0};
    return x.response.status / 100 == 2 ? take_tag(&x, tag, err) : SPW_OK;
}

spw_status s3_delete(const s3_session *s, const char *key, spw_error *err) {
    return perform(s, &(exchange){.call = {.method = "DELETE", .key = key}}, err);
}

/* ---- Listing --------------------------------------------------------------------------------- */

typedef struct {
    char prefix[MAX_BUCKET_PREFIX + 32];
    s3_visitor visit;
    void *context;
} listing;

static spw_status visit_key(void *context, const char *key, spw_error *err) {
    const listing *l = context;
    return text_starts_with(key, l->prefix) ? l->visit(l->context, key + strlen(l->prefix), err)
                                            : SPW_OK;
}

static spw_status list_pages(const s3_session *s, listing *l, buffer *body, spw_error *err) {
    s3_page page = {0};
    for (size_t count = 0; count < MAX_PAGES; count++) {
        exchange x = {{.method = "GET"}, .received = body, .limit = MAX_PAGE_BYTES};
        name_value *parameter = x.call.query;
        if (count)
            *parameter++ = (name_value){"continuation-token", page.next};
        *parameter++ = (name_value){"list-type", "2"};
        *parameter = (name_value){"prefix", l->prefix};
        TRY(perform(s, &x, err));
        TRY(s3_xml_read_page(buffer_slice(body), visit_key, l, &page, err));
        if (!page.is_truncated)
            return SPW_OK;
    }
    return FAIL(err, SPW_FORMAT, "its listing has over %d pages", MAX_PAGES);
}

spw_status s3_list(const s3_session *s, const char *folder, s3_visitor visit, void *context,
                   spw_error *err) {
    listing l = {.visit = visit, .context = context};
    buffer body = {0};
    snprintf(l.prefix, sizeof l.prefix, "%s%s", s->settings->prefix, folder);
    const spw_status status = list_pages(s, &l, &body, err);
    buffer_free(&body);
    return status;
}

/* ---- Many requests --------------------------------------------------------------------------- */

typedef struct {
    const s3_session *session;
    s3_task task;
    void *context;
    https_client clients[PARALLEL_REQUESTS];
} parallel_work;

static spw_status run_one(void *context, size_t index, unsigned thread, spw_error *err) {
    parallel_work *w = context;
    s3_session own = *w->session;
    w->clients[thread].cancel = own.client->cancel;
    own.client = thread ? &w->clients[thread] : own.client;
    return w->task(&own, w->context, index, err);
}

spw_status s3_in_parallel(const s3_session *s, size_t count, s3_task task, void *context,
                          spw_error *err) {
    parallel_work w = {.session = s, .task = task, .context = context};
    pool *threads;
    if (!count)
        return SPW_OK;
    TRY(pool_open((unsigned)min_u64(count, PARALLEL_REQUESTS), &threads, err));
    const spw_status status = pool_run(threads, count, run_one, &w, err);
    pool_close(threads);
    for (size_t i = 0; i < PARALLEL_REQUESTS; i++)
        https_close(&w.clients[i]);
    return status;
}
