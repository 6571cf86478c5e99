#include "net/https.h"

#include "base/file.h"
#include "base/thread.h"
#include "net/endpoint.h"

#include <assert.h>
#include <curl/curl.h>
#include <inttypes.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

#define POLL_MS 100
#define CONNECT_SECONDS 30L
#define MOST_REDIRECTS 3L
/* A request is given up once it has moved less than this for that long. */
#define STALLED_BYTES_PER_SECOND 256L
#define STALLED_SECONDS 30L
/* Otherwise an upload would vanish into the kernel's buffer, and then look stalled. */
#define MOST_UNSENT_BYTES (64 * 1024)

typedef struct {
    CURL *easy;
    const https_request *request;
    https_response *response;
    size_t error_size;
    spw_error failure;
} exchange;

static void copy_header(slice line, const char *name, char *out, size_t capacity) {
    const char *text = (const char *)line.data;
    size_t at = strlen(name), end = line.size;
    if (end < at || strncasecmp(text, name, at) != 0)
        return;
    while (at < end && text[at] <= ' ')
        at++;
    for (size_t i = at; i < end; i++)
        end = text[i] < ' ' ? i : end;
    snprintf(out, capacity, "%.*s", (int)(end - at), text + at);
}

static size_t on_header(char *data, size_t one, size_t size, void *context) {
    https_response *r = ((exchange *)context)->response;
    const slice line = {(const uint8_t *)data, one * size};
    copy_header(line, "etag:", r->etag, sizeof r->etag);
    copy_header(line, "x-amz-bucket-region:", r->region, sizeof r->region);
    return line.size;
}

static size_t on_body(char *data, size_t one, size_t size, void *context) {
    exchange *x = context;
    const https_request *request = x->request;
    https_response *r = x->response;
    size *= one;
    curl_easy_getinfo(x->easy, CURLINFO_RESPONSE_CODE, &r->status);
    if (r->status / 100 != 2) {
        const size_t kept = min_u64(size, sizeof r->error_body - 1 - x->error_size);
        memcpy(r->error_body + x->error_size, data, kept);
        x->error_size += kept;
        return kept;
    }
    if (request->from && r->status != 206)
        error_set(&x->failure, SPW_UNREACHABLE, "it ignores ranges");
    else if (request->take)
        x->failure.status =
            request->take(request->owner, (slice){(const uint8_t *)data, size}, &x->failure);
    return x->failure.status == SPW_OK ? size : 0;
}

static int on_socket(void *unused, curl_socket_t fd, curlsocktype purpose) {
    (void)unused, (void)purpose;
    const int unsent = MOST_UNSENT_BYTES;
    socket_tune_for_bulk(fd);
    setsockopt(fd, IPPROTO_TCP, TCP_NOTSENT_LOWAT, &unsent, sizeof unsent);
    return CURL_SOCKOPT_OK;
}

/* NULL leaves the choice to the system's libcurl. */
static const char *trusted_certificates(const char *given) {
    const char *choices[] = {given, getenv("AWS_CA_BUNDLE"), getenv("SSL_CERT_FILE")};
    for (size_t i = 0; i < COUNT_OF(choices); i++)
        if (choices[i] && *choices[i])
            return choices[i];
#ifdef SPARROW_BUNDLE
    /* The wheel's libcurl cannot know which distribution it will run on. */
    static const char *const usual[] = {"/etc/ssl/certs/ca-certificates.crt",
                                        "/etc/pki/tls/certs/ca-bundle.crt",
                                        "/etc/ssl/ca-bundle.pem", "/etc/ssl/cert.pem"};
    for (size_t i = 0; i < COUNT_OF(usual); i++)
        if (path_exists(usual[i]))
            return usual[i];
#endif
    return NULL;
}

static void allow_protocols(CURL *easy, bool is_secure) {
#if LIBCURL_VERSION_NUM >= 0x075500
    curl_easy_setopt(easy, CURLOPT_PROTOCOLS_STR, is_secure ? "https" : "http,https");
#else
    curl_easy_setopt(easy, CURLOPT_PROTOCOLS,
                     (long)(CURLPROTO_HTTPS | (is_secure ? 0 : CURLPROTO_HTTP)));
#endif
}

static void set_options(exchange *x, struct curl_slist *headers) {
    const https_request *r = x->request;
    const char *certificates = trusted_certificates(r->ca_file);
    CURL *easy = x->easy;
    curl_easy_reset(easy);
    curl_easy_setopt(easy, CURLOPT_URL, r->url);
    curl_easy_setopt(easy, CURLOPT_CUSTOMREQUEST, r->method);
    curl_easy_setopt(easy, CURLOPT_HTTPHEADER, headers);
    curl_easy_setopt(easy, CURLOPT_USERAGENT, "sparrow/" SPARROW_RELEASE);
    curl_easy_setopt(easy, CURLOPT_HTTP_VERSION, (long)CURL_HTTP_VERSION_1_1);
    curl_easy_setopt(easy, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(easy, CURLOPT_CONNECTTIMEOUT, CONNECT_SECONDS);
    curl_easy_setopt(easy, CURLOPT_LOW_SPEED_LIMIT, STALLED_BYTES_PER_SECOND);
    curl_easy_setopt(easy, CURLOPT_LOW_SPEED_TIME, STALLED_SECONDS);
    curl_easy_setopt(easy, CURLOPT_FOLLOWLOCATION, (long)(strcmp(r->method, "GET") == 0));
    curl_easy_setopt(easy, CURLOPT_MAXREDIRS, MOST_REDIRECTS);
    curl_easy_setopt(easy, CURLOPT_SOCKOPTFUNCTION, on_socket);
    curl_easy_setopt(easy, CURLOPT_HEADERFUNCTION, on_header);
    curl_easy_setopt(easy, CURLOPT_HEADERDATA, x);
    curl_easy_setopt(easy, CURLOPT_WRITEFUNCTION, on_body);
    curl_easy_setopt(easy, CURLOPT_WRITEDATA, x);
    allow_protocols(easy, strncasecmp(r->url, "https:", strlen("https:")) == 0);
    if (certificates)
        curl_easy_setopt(easy, CURLOPT_CAINFO, certificates);
    if (strcmp(r->method, "PUT") == 0) {
        curl_easy_setopt(easy, CURLOPT_POSTFIELDSIZE_LARGE, (curl_off_t)r->body.size);
        curl_easy_setopt(easy, CURLOPT_POSTFIELDS, r->body.size ? (const char *)r->body.data : "");
    }
    char range[48];
    snprintf(range, sizeof range, "%" PRIu64 "-%" PRIu64, r->from, r->to - 1);
    if (r->to)
        curl_easy_setopt(easy, CURLOPT_RANGE, range);
}

static CURLcode run(https_client *c) {
    if (curl_multi_add_handle(c->multi, c->easy) != CURLM_OK)
        return CURLE_OUT_OF_MEMORY;
    int running;
    while (curl_multi_perform(c->multi, &running) == CURLM_OK && running &&
           !cancel_is_set(c->cancel))
        curl_multi_poll(c->multi, NULL, 0, POLL_MS, NULL);
    const CURLMsg *ended = curl_multi_info_read(c->multi, &running);
    const CURLcode code = ended ? ended->data.result : CURLE_ABORTED_BY_CALLBACK;
    curl_multi_remove_handle(c->multi, c->easy);
    return code;
}

static spw_status explain(const https_client *c, const exchange *x, CURLcode code, spw_error *err) {
    if (x->failure.status != SPW_OK)
        return error_copy(err, &x->failure);
    /* An error's body is cut off when it is too long. */
    if (code == CURLE_OK || code == CURLE_WRITE_ERROR)
        return SPW_OK;
    if (cancel_is_set(c->cancel))
        return FAIL(err, SPW_CANCELLED, "interrupted");
    if (code == CURLE_PEER_FAILED_VERIFICATION || code == CURLE_SSL_CACERT_BADFILE)
        return FAIL(err, SPW_DENIED,
                    "%s: install ca-certificates, or set AWS_CA_BUNDLE to a file of the "
                    "certificates to trust",
                    code == CURLE_SSL_CACERT_BADFILE
                        ? "the trusted certificates cannot be read"
                        : "its certificate is not trusted for that name");
    return FAIL(err, SPW_UNREACHABLE, "%s", curl_easy_strerror(code));
}

static void start_library(void) {
    curl_global_init(CURL_GLOBAL_DEFAULT);
}

/* libcurl would otherwise wait for "100 Continue", and call the body a form. */
static struct curl_slist *list_headers(const https_request *r) {
    static const char *const fixed[] = {"Expect:", "Content-Type:"};
    struct curl_slist *list = NULL;
    for (size_t i = 0; i < COUNT_OF(fixed) + COUNT_OF(r->headers); i++) {
        const char *line = i < COUNT_OF(fixed) ? fixed[i] : r->headers[i - COUNT_OF(fixed)];
        if (!line)
            break;
        struct curl_slist *longer = curl_slist_append(list, line);
        if (!longer) {
            curl_slist_free_all(list);
            return NULL;
        }
        list = longer;
    }
    return list;
}

spw_status https_perform(https_client *c, const https_request *request, https_response *out,
                         spw_error *err) {
    static pthread_once_t started = PTHREAD_ONCE_INIT;
    assert(blocking_is_allowed());
    pthread_once(&started, start_library);
    *out = (https_response){0};
    c->easy = c->easy ? c->easy : curl_easy_init();
    c->multi = c->multi ? c->multi : curl_multi_init();
    struct curl_slist *headers = c->easy && c->multi ? list_headers(request) : NULL;
    if (!headers)
        return FAIL_MEMORY(err);
    exchange x = {.easy = c->easy, .request = request, .response = out};
    set_options(&x, headers);
    const CURLcode code = run(c);
    curl_easy_getinfo(c->easy, CURLINFO_RESPONSE_CODE, &out->status);
    curl_easy_setopt(c->easy, CURLOPT_HEADERFUNCTION, NULL);
    curl_easy_setopt(c->easy, CURLOPT_HEADERDATA, NULL);
    curl_slist_free_all(headers);
    return explain(c, &x, code, err);
}

void https_close(https_client *c) {
    curl_easy_cleanup(c->easy);
    curl_multi_cleanup(c->multi);
    c->easy = c->multi = NULL;
}
