#include "hub/status/http.h"

#include "base/text.h"

#include <errno.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>
#include <sys/eventfd.h>
#include <unistd.h>

#define TICK_MS 250
/* When all slots are taken, a client that has had this long is evicted. */
#define GRACE_MS 1000
#define LINGER_MS 1000

typedef enum {
    VACANT,
    READING,
    WRITING,
    /* Closing on unread bytes would reset the connection, and could lose the answer. */
    LINGERING
} client_stage;

typedef struct http_client {
    client_stage stage;
    int fd;
    int64_t since, deadline;
    char request[HTTP_MAX_REQUEST_BYTES + 1];
    size_t received, sent;
    buffer answer;
} http_client;

void http_answer_text(http_response *response, const char *status, const char *line) {
    response->status = status;
    response->type = "text/plain; charset=utf-8";
    buffer_clear(&response->body);
    buffer_put(&response->body, line, strlen(line));
    buffer_put_u8(&response->body, '\n');
}

static void drop(http_client *c) {
    if (c->stage != VACANT)
        close(c->fd);
    buffer_free(&c->answer);
    c->stage = VACANT;
}

/* Ends `*text` at the separator, moves it past that, and returns what came before. */
static char *cut(char **text, char separator) {
    char *start = *text, *end = strchrnul(start, separator);
    *text = *end ? end + 1 : end;
    *end = '\0';
    return start;
}

static char *trimmed(char *text) {
    text += strspn(text, " \t");
    for (size_t length = strlen(text); length && strchr(" \t\r", text[length - 1]);)
        text[--length] = '\0';
    return text;
}

/* Returns the method, or NULL if this is no request. */
static const char *parse(char *text, http_request *out) {
    char *line = cut(&text, '\n'), *method = cut(&line, ' '), *target = cut(&line, ' ');
    if (target[0] != '/' || !text_starts_with(line, "HTTP/1."))
        return NULL;
    *out = (http_request){.path = cut(&target, '?'), .host = "", .authorization = ""};
    out->query = target;
    while (*(line = trimmed(cut(&text, '\n')))) {
        const char *name = cut(&line, ':');
        if (strcasecmp(name, "host") == 0)
            out->host = trimmed(line);
        else if (strcasecmp(name, "authorization") == 0)
            out->authorization = trimmed(line);
    }
    return method;
}

static void queue_answer(http_client *c, const http_response *r, bool with_body) {
    char head[1024];
    snprintf(head, sizeof head,
             "HTTP/1.1 %s\r\nContent-Type: %s\r\nContent-Length: %zu\r\nConnection: close\r\n"
             "Cache-Control: no-store\r\nX-Content-Type-Options: nosniff\r\n%s\r\n",
             r->status, r->type, r->body.size, r->fields);
    buffer_put(&c->answer, head, strlen(head));
    if (with_body)
        buffer_put(&c->answer, r->body.data, r->body.size);
    c->stage = WRITING;
    c->deadline = clock_ms() + HTTP_RESPONSE_LIMIT_MS;
    if (r->body.failed || c->answer.failed)
        drop(c);
}

static void answer(const http_server *s, http_client *c, bool is_whole) {
    http_request request;
    http_response response = {.fields = ""};
    const char *method = is_whole ? parse(c->request, &request) : NULL;
    const bool is_head = method && strcmp(method, "HEAD") == 0;
    if (!is_whole) {
        http_answer_text(&response, "431 Request Header Fields Too Large",
                         "the request is too long");
    } else if (!method) {
        http_answer_text(&response, "400 Bad Request", "this port speaks plain HTTP/1");
    } else if (is_head || strcmp(method, "GET") == 0) {
        s->handle(s->owner, &request, &response);
    } else {
        http_answer_text(&response, "405 Method Not Allowed", "everything here is read-only");
        response.fields = "Allow: GET, HEAD\r\n";
    }
    queue_answer(c, &response, !is_head);
    buffer_free(&response.body);
}

/* False if nothing moved. A client that has gone is dropped. */
static bool moved(http_client *c, ssize_t count) {
    if (count == 0 || (count < 0 && errno != EAGAIN))
        drop(c);
    return count > 0;
}

static void read_request(const http_server *s, http_client *c) {
    ssize_t count = recv(c->fd, c->request + c->received, HTTP_MAX_REQUEST_BYTES - c->received, 0);
    if (!moved(c, count))
        return;
    c->received += (size_t)count;
    c->request[c->received] = '\0';
    /* A NUL, as in a TLS handshake, means that this is not HTTP, so answer at once. */
    bool is_whole = strstr(c->request, "\n\r\n") || strstr(c->request, "\n\n") ||
                    strlen(c->request) < c->received;
    if (is_whole || c->received == HTTP_MAX_REQUEST_BYTES)
        answer(s, c, is_whole);
}

static void write_answer(http_client *c) {
    ssize_t count = send(c->fd, c->answer.data + c->sent, c->answer.size - c->sent, MSG_NOSIGNAL);
    if (!moved(c, count))
        return;
    c->sent += (size_t)count;
    if (c->sent < c->answer.size)
        return;
    shutdown(c->fd, SHUT_WR);
    c->stage = LINGERING;
    c->deadline = clock_ms() + LINGER_MS;
}

static void serve(const http_server *s, http_client *c) {
    if (c->stage == READING)
        read_request(s, c);
    else if (c->stage == WRITING)
        write_answer(c);
    else
        moved(c, recv(c->fd, c->request, sizeof c->request, 0));
}

/* Returns a free slot, or else the oldest client's if its grace period is over. */
static http_client *find_place(const http_server *s) {
    http_client *oldest = s->clients;
    for (http_client *c = s->clients; c < s->clients + HTTP_MAX_CLIENTS; c++) {
        if (c->stage == VACANT)
            return c;
        oldest = c->since < oldest->since ? c : oldest;
    }
    return clock_ms() - oldest->since >= GRACE_MS ? oldest : NULL;
}

/* Returns false if no client could be accepted, as when descriptors have run out. */
static bool admit(const http_server *s) {
    http_client *c = find_place(s);
    int fd = c ? accept4(s->listener, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC) : -1;
    if (fd < 0)
        return false;
    drop(c);
    c->stage = READING;
    c->fd = fd;
    c->since = clock_ms();
    c->deadline = c->since + HTTP_REQUEST_LIMIT_MS;
    c->received = c->sent = 0;
    return true;
}

static void *run(void *argument) {
    const http_server *s = argument;
    struct pollfd watched[HTTP_MAX_CLIENTS + 2];
    struct pollfd *waker = &watched[HTTP_MAX_CLIENTS], *listener = waker + 1;
    /* After a failed accept, skip the listener for one poll, or this thread would spin on it. */
    for (bool admits = true;; admits = !listener->revents || admit(s)) {
        for (size_t i = 0; i < HTTP_MAX_CLIENTS; i++) {
            http_client *c = &s->clients[i];
            if (c->stage != VACANT && clock_ms() > c->deadline)
                drop(c);
            watched[i] = (struct pollfd){.fd = c->stage == VACANT ? -1 : c->fd,
                                         .events = c->stage == WRITING ? POLLOUT : POLLIN};
        }
        *waker = (struct pollfd){.fd = s->waker, .events = POLLIN};
        *listener = (struct pollfd){.fd = admits ? s->listener : -1, .events = POLLIN};
        poll(watched, COUNT_OF(watched), TICK_MS);
        if (waker->revents)
            return NULL;
        for (size_t i = 0; i < HTTP_MAX_CLIENTS; i++)
            if (watched[i].revents)
                serve(s, &s->clients[i]);
    }
}

spw_status http_open(http_server *s, const address *at, http_handler handle, void *owner,
                     spw_error *err) {
    *s = (http_server){.handle = handle,
                       .owner = owner,
                       .listener = -1,
                       .clients = calloc(HTTP_MAX_CLIENTS, sizeof(http_client)),
                       .waker = eventfd(0, EFD_CLOEXEC)};
    if (!s->clients || s->waker < 0)
        return FAIL_ERRNO(err, SPW_IO, "cannot create an HTTP server");
    return address_listen(at, &s->listener, &s->bound, err);
}

spw_status http_start(http_server *s, spw_error *err) {
    TRY(thread_start(&s->thread, run, s, err));
    s->started = true;
    return SPW_OK;
}

void http_close(http_server *s) {
    if (!s->handle)
        return;
    if (s->started) {
        eventfd_write(s->waker, 1);
        pthread_join(s->thread, NULL);
    }
    for (size_t i = 0; s->clients && i < HTTP_MAX_CLIENTS; i++)
        drop(&s->clients[i]);
    free(s->clients);
    if (s->listener >= 0)
        close(s->listener);
    if (s->waker >= 0)
        close(s->waker);
    *s = (http_server){0};
}
