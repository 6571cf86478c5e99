#include "hub/status/web.h"

#include "base/text.h"
#include "checkpoint/json.h"
#include "hub/status/metrics.h"
#include "hub/status/status.h"
#include "hub/status/timeline.h"

#include <arpa/inet.h>
#include <openssl/evp.h>
#include <stdio.h>
#include <strings.h>

#define DEFAULT_PORT 7490
/* A snapshot is reused for this many times as long as it took, however often it is asked for. */
#define REUSE_FACTOR 20
#define LONGEST_REUSE_MS 2000
#define STUCK_AFTER_MS 5000

static const uint8_t page_html[] = {
#include "page.html.bytes"
};
static const uint8_t page_script[] = {
#include "page.js.bytes"
};

/* ---- Access ---------------------------------------------------------------------------------- */

static bool is_loopback(const char *host) {
    struct in_addr v4;
    return strcasecmp(host, "localhost") == 0 || strcmp(host, "::1") == 0 ||
           (inet_pton(AF_INET, host, &v4) == 1 && ntohl(v4.s_addr) >> 24 == IN_LOOPBACKNET);
}

/* Guards against DNS rebinding, in which the browser sends the other site's name as Host. */
static bool names_loopback(const char *field) {
    char with_port[sizeof(address_text)];
    address named;
    snprintf(with_port, sizeof with_port, "%s:80", field);
    return !*field || ((address_parse(field, &named, NULL) == SPW_OK ||
                        address_parse(with_port, &named, NULL) == SPW_OK) &&
                       is_loopback(named.host));
}

/* The file is read each time, so a rotation takes effect at once. */
static bool shows_token(const web *w, const http_request *request) {
    static const char bearer[] = "Bearer ", parameter[] = "token=";
    const char *hex = strncasecmp(request->authorization, bearer, strlen(bearer)) == 0
                          ? request->authorization + strlen(bearer)
                      : text_starts_with(request->query, parameter)
                          ? request->query + strlen(parameter)
                          : "";
    token shown, wanted;
    return strcspn(hex, "&") == 2 * sizeof shown && hex_decode(hex, sizeof shown, shown.bytes) &&
           identity_load_status_token(w->folder, &wanted, NULL) == SPW_OK &&
           token_equal(&shown, &wanted);
}

/* ---- Routes ---------------------------------------------------------------------------------- */

void web_tick(web *w) {
    monitor_lock(&w->lock);
    if (w->wanted) {
        const int64_t began = clock_ms();
        w->wanted->value = w->wanted->describe(w);
        const int64_t ended = clock_ms();
        w->wanted->stale_at =
            ended + (int64_t)min_u64(REUSE_FACTOR * (uint64_t)(ended - began), LONGEST_REUSE_MS);
        w->wanted = NULL;
        monitor_notify(&w->lock);
    }
    monitor_unlock(&w->lock);
}

/* Asks the loop for the snapshot, since a busy loop could withhold its lock for a long time. */
static bool refresh(web *w, web_snapshot *s, http_response *response) {
    if (s->value && clock_ms() < s->stale_at)
        return true;
    json_decref(s->value);
    s->value = NULL;
    const int64_t deadline = clock_ms() + STUCK_AFTER_MS;
    monitor_lock(&w->lock);
    w->wanted = s;
    loop_wake(w->loop);
    while (w->wanted && monitor_wait_until(&w->lock, deadline)) {
    }
    w->wanted = NULL;
    monitor_unlock(&w->lock);
    if (!s->value)
        http_answer_text(response, "503 Service Unavailable", "the hub is stuck or stopping");
    return s->value != NULL;
}

/* Only the weights' worker has tasks that take long on a disk that works. */
static json_t *describe_health(const web *w) {
    for (worker_kind kind = 0; kind < HUB_WORKERS; kind++)
        if (kind != WORKER_WEIGHTS && worker_task_ms(&w->loop->workers[kind]) >= STUCK_AFTER_MS)
            return NULL;
    return json_true();
}

static json_t *describe_status(const web *w) {
    return status_describe(w->activity, w->page);
}

static json_t *describe_timeline(const web *w) {
    return timeline_describe(w->activity);
}

static void serve_json(web *w, web_snapshot *s, http_response *response) {
    if (!refresh(w, s, response))
        return;
    response->type = "application/json";
    json_append(&response->body, s->value,
                JSON_COMPACT | JSON_ENSURE_ASCII | JSON_REAL_PRECISION(9));
}

static void serve_metrics(web *w, http_response *response) {
    if (!refresh(w, &w->status, response))
        return;
    response->type = "text/plain; version=0.0.4; charset=utf-8";
    metrics_write(w->status.value, &response->body);
}

static void serve_health(web *w, http_response *response) {
    if (refresh(w, &w->health, response))
        http_answer_text(response, "200 OK", "ok");
}

/* The script goes inside the page, so that one token in the address bar is enough. */
static void serve_page(const web *w, http_response *response) {
    static const char before[] = "<script>", after[] = "</script>\n";
    response->type = "text/html; charset=utf-8";
    response->fields = w->page_fields;
    buffer_put(&response->body, page_html, sizeof page_html);
    buffer_put(&response->body, before, strlen(before));
    buffer_put(&response->body, page_script, sizeof page_script);
    buffer_put(&response->body, after, strlen(after));
}

static void handle(void *owner, const http_request *request, http_response *response) {
    web *w = owner;
    response->status = "200 OK";
    if (w->needs_token && !shows_token(w, request)) {
        http_answer_text(response, "401 Unauthorized",
                         "add ?token= or a bearer token, from the run's " STATUS_TOKEN_FILE);
        response->fields = "WWW-Authenticate: Bearer\r\n";
    } else if (!w->needs_token && !names_loopback(request->host)) {
        http_answer_text(response, "403 Forbidden", "ask for this host as localhost or 127.0.0.1");
    } else if (strcmp(request->path, "/") == 0) {
        serve_page(w, response);
    } else if (strcmp(request->path, "/healthz") == 0) {
        serve_health(w, response);
    } else if (strcmp(request->path, "/metrics") == 0) {
        serve_metrics(w, response);
    } else if (strcmp(request->path, "/status.json") == 0) {
        serve_json(w, &w->status, response);
    } else if (strcmp(request->path, "/page/timeline.json") == 0) {
        serve_json(w, &w->timeline, response);
    } else {
        http_answer_text(response, "404 Not Found",
                         "there are /, /status.json, /metrics and /healthz");
    }
}

/* ---- Opening --------------------------------------------------------------------------------- */

/* The browser is to run the page's own script and no other, and to fetch only from the hub. */
static void write_page_fields(web *w) {
    const sha256 hash = sha256_of((slice){page_script, sizeof page_script});
    unsigned char base64[2 * sizeof hash];
    EVP_EncodeBlock(base64, hash.bytes, sizeof hash);
    snprintf(w->page_fields, sizeof w->page_fields,
             "Content-Security-Policy: default-src 'none'; script-src 'sha256-%s'; "
             "style-src 'unsafe-inline'; connect-src 'self'; img-src data:; base-uri 'none'; "
             "frame-ancestors 'none'\r\nReferrer-Policy: no-referrer\r\n",
             base64);
}

/* Another hub may have the default port, so fall back to any port, and then to no page. */
static void listen_by_default(web *w) {
    static const uint16_t ports[] = {DEFAULT_PORT, 0};
    spw_error err;
    for (size_t i = 0; i < COUNT_OF(ports); i++) {
        if (http_open(&w->server, &(address){"127.0.0.1", ports[i]}, handle, w, &err) == SPW_OK)
            return;
        http_close(&w->server);
    }
    log_line(w->log, "there is no status page: %s", err.message);
}

spw_status web_open(web *w, const char *at, spw_error *err) {
    w->status.describe = describe_status;
    w->timeline.describe = describe_timeline;
    w->health.describe = describe_health;
    monitor_init(&w->lock);
    if (!at) {
        listen_by_default(w);
        return SPW_OK;
    }
    address given;
    TRY(address_parse(at, &given, err));
    return http_open(&w->server, &given, handle, w, err);
}

static spw_status require_token(const char *run, spw_error *err) {
    char path[PATH_MAX];
    TRY(path_join(path, run, STATUS_TOKEN_FILE, err));
    if (!path_exists(path))
        return identity_renew_status_token(run, err);
    return identity_load_status_token(run, &(token){0}, err);
}

spw_status web_start(web *w, const address *advertised, spw_error *err) {
    if (!w->server.handle)
        return SPW_OK;
    address bound = address_of(&w->server.bound);
    w->needs_token = !is_loopback(bound.host);
    if (w->needs_token)
        TRY(require_token(w->folder, err));
    if (address_is_wildcard(&bound))
        memcpy(bound.host, advertised->host, sizeof bound.host);
    snprintf(w->page, sizeof w->page, "http://%s/", address_format(&bound).text);
    write_page_fields(w);
    if (w->needs_token)
        log_line(w->log, "the status page is at %s?token=TOKEN; the token is in %s/%s", w->page,
                 w->folder, STATUS_TOKEN_FILE);
    else
        log_line(w->log, "the status page is at %s", w->page);
    return http_start(&w->server, err);
}

void web_stop(web *w) {
    http_close(&w->server);
}

void web_close(web *w) {
    if (!w->status.describe)
        return;
    monitor_destroy(&w->lock);
    json_decref(w->status.value);
    json_decref(w->timeline.value);
}
