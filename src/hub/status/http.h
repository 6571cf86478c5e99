/* A server for GET and HEAD, one request a connection, on a thread of its own. */
#pragma once

#include "base/thread.h"
#include "net/endpoint.h"

#define HTTP_MAX_CLIENTS 32
#define HTTP_MAX_REQUEST_BYTES 16384
#define HTTP_REQUEST_LIMIT_MS 5000
#define HTTP_RESPONSE_LIMIT_MS 30000

/* What is absent is empty. Nothing is percent-decoded. */
typedef struct {
    const char *path, *query, *host, *authorization;
} http_request;

typedef struct {
    const char *status;        /* such as "200 OK" */
    const char *type, *fields; /* each extra field ends in CRLF */
    buffer body;
} http_response;

typedef void (*http_handler)(void *owner, const http_request *request, http_response *response);

/* All zeros is a closed server. */
typedef struct {
    http_handler handle;
    void *owner;
    int listener, waker;
    endpoint bound;
    struct http_client *clients;
    pthread_t thread;
    bool started;
} http_server;

/* Call http_close() even if this fails. */
spw_status http_open(http_server *s, const address *at, http_handler handle, void *owner,
                     spw_error *err);
spw_status http_start(http_server *s, spw_error *err);
void http_close(http_server *s);

void http_answer_text(http_response *response, const char *status, const char *line);
