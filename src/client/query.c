#include "client/query.h"

#include "client/link.h"

typedef struct {
    loop loop;
    hub_link link;
    buffer *answer;
    bool answered;
} query;

static void on_change(void *owner) {
    (void)owner;
}

static spw_status on_message(void *owner, const message *m, spw_error *err) {
    query *q = owner;
    if (m->type != MSG_STATUS)
        return message_unexpected(m->type, err);
    if (!q->answered)
        buffer_put(q->answer, m->status.data, m->status.size);
    q->answered = true;
    return SPW_OK;
}

static void tick(void *owner) {
    query *q = owner;
    if (!q->answered)
        link_tick(&q->link);
}

static spw_status run(query *q, const char *hub_url, spw_error *err) {
    TRY(loop_open(&q->loop, tick, q, err));
    TRY(link_open(&q->link, hub_url, err));
    TRY(tls_open_client(&q->link.tls, err));
    TRY(loop_start(&q->loop, CLIENT_WORKERS, err));
    int64_t deadline = clock_ms() + q->link.timeout_ms + ANSWER_LIMIT_MS;
    loop_lock(&q->loop);
    while (!q->answered && q->link.failure.status == SPW_OK &&
           monitor_wait_until(&q->loop.lock, deadline)) {
    }
    spw_status status = q->answered ? buffer_status(q->answer, err)
                        : q->link.failure.status
                            ? error_copy(err, &q->link.failure)
                            : FAIL(err, SPW_TIMEOUT, "the hub does not answer");
    loop_unlock(&q->loop);
    return status;
}

spw_status query_status(const char *hub_url, uint32_t timeout_ms, buffer *answer, spw_error *err) {
    static const link_handler handler = {on_change, on_change, on_message};
    query q = {.answer = answer};
    q.link = (hub_link){.loop = &q.loop,
                        .handler = &handler,
                        .owner = &q,
                        .hello.purpose = FOR_STATUS,
                        .timeout_ms = timeout_ms};
    spw_status status = run(&q, hub_url, err);
    loop_close(&q.loop);
    tls_close(q.link.tls);
    link_close(&q.link);
    return status;
}

spw_status query_status_object(const char *hub_url, uint32_t timeout_ms, json_t **out,
                               spw_error *err) {
    buffer answer = {0};
    spw_status status = query_status(hub_url, timeout_ms, &answer, err);
    if (status == SPW_OK)
        status = json_parse_object(buffer_slice(&answer), out, err);
    buffer_free(&answer);
    return status;
}

spw_status spw_check_trainer_url(const char *hub, uint32_t timeout_ms, spw_error *err) {
    json_t *status;
    TRY(query_status_object(hub, timeout_ms, &status, err));
    const bool is_refused = json_is_false(json_object_get(status, "may_publish"));
    json_decref(status);
    return is_refused ? FAIL(err, SPW_DENIED, "an actor's token cannot publish: use trainer.url")
                      : SPW_OK;
}
