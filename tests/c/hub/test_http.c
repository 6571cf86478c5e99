/* The HTTP server under the sanitizers. test_watch_http.py has what the routes say. */
#include "base/text.h"
#include "held_worker.h"
#include "hub/assembly.h"
#include "hub/status/http.h"
#include "job_rig.h"

#include <stdio.h>
#include <unistd.h>

#define LARGE_BYTES (32 * MIB) /* more than the kernel holds for a client that does not read */

static int ask(const endpoint *server, const char *path) {
    int fd = socket(server->socket.ss_family, SOCK_STREAM, 0);
    assert_true(fd >= 0 &&
                connect(fd, (const struct sockaddr *)&server->socket, server->size) == 0);
    assert_true(dprintf(fd, "GET %s HTTP/1.1\r\nHost: localhost\r\n\r\n", path) > 0);
    return fd;
}

/* Returns the size of the body, which must have these words. */
static size_t read_answer(int fd, const char *words) {
    buffer all = {0};
    char chunk[65536];
    for (ssize_t count; (count = read(fd, chunk, sizeof chunk)) > 0;)
        buffer_put(&all, chunk, (size_t)count);
    close(fd);
    buffer_put_u8(&all, 0);
    const char *text = (const char *)all.data, *gap = strstr(text, "\r\n\r\n");
    assert_true(text_starts_with(text, "HTTP/1.1 200 ") && gap && strstr(gap, words));
    size_t size = all.size - 1 - (size_t)(gap + 4 - text);
    buffer_free(&all);
    return size;
}

static void answer_at_length(void *owner, const http_request *request, http_response *response) {
    (void)owner;
    http_answer_text(response, "200 OK", request->path);
    if (strcmp(request->path, "/large") == 0)
        memset(buffer_extend(&response->body, LARGE_BYTES), '.', LARGE_BYTES);
}

static void a_client_that_does_not_read_holds_up_no_other(void **state) {
    (void)state;
    http_server server;
    assert_ok(http_open(&server, &(address){"127.0.0.1", 0}, answer_at_length, NULL, &test_error));
    assert_ok(http_start(&server, &test_error));
    int late = ask(&server.bound, "/large"), never = ask(&server.bound, "/large");
    close(ask(&server.bound, "/large"));
    assert_int_equal(read_answer(ask(&server.bound, "/small?x"), "/small\n"), strlen("/small\n"));
    assert_int_equal(read_answer(late, "/large\n"), strlen("/large\n") + LARGE_BYTES);
    http_close(&server);
    close(never);
}

static endpoint find_page(rig *r) {
    char text[64];
    address page;
    endpoint_list found;
    const char *shown = json_string_value(json_object_get(rig_status(r), "page"));
    assert_int_equal(sscanf(shown, "http://%63[^/]", text), 1);
    assert_ok(address_parse(text, &page, &test_error));
    assert_ok(address_resolve(&page, &found, &test_error));
    return found.items[0];
}

static size_t count_followers(rig *r) {
    return json_array_size(json_object_get(rig_status(r), "followers"));
}

/* More versions and departures than the timeline remembers. */
static void every_route_answers_while_actors_come_and_go(void **state) {
    rig *r = *state;
    rig_start_hub(r);
    const endpoint page = find_page(r);
    spw_publisher *trainer = rig_trainer(r, (spw_client_options){0});
    for (uint8_t step = 0; step < 20; step++) {
        spw_follower *actor = rig_actor(r, "spot", 1);
        publish_fill(trainer, step);
        activate(actor, step);
        SUBMIT(trainer, step, step, "prompt");
        const spw_job *job = take(actor);
        read_answer(ask(&page, "/metrics"), "sparrow_followers ");
        read_answer(ask(&page, "/status.json"), "\"bottleneck\"");
        read_answer(ask(&page, "/page/timeline.json"), "\"phases\"");
        echo(actor, job);
        collect_all(trainer, step, 1);
        spw_publisher_release(trainer, step);
        rig_close_actor(r, actor);
    }
    AWAIT(count_followers(r) == 0);
    read_answer(ask(&page, "/page/timeline.json"), "\"spot\"");
    read_answer(ask(&page, "/"), "</script>");
    read_answer(ask(&page, "/healthz"), "ok");
}

static void a_hub_that_is_stuck_is_not_healthy(void **state) {
    rig *r = *state;
    rig_start_hub(r);
    const endpoint page = find_page(r);
    char head[sizeof "HTTP/1.1 503"] = "";
    monitor_lock(&r->hub->loop.lock);
    int fd = ask(&page, "/healthz");
    ssize_t count = read(fd, head, sizeof head - 1);
    monitor_unlock(&r->hub->loop.lock);
    close(fd);
    assert_int_equal(count, sizeof head - 1);
    assert_string_equal(head, "HTTP/1.1 503");
    read_answer(ask(&page, "/healthz"), "ok");
}

static bool is_unhealthy(const endpoint *page) {
    char head[sizeof "HTTP/1.1 503"] = "";
    const int fd = ask(page, "/healthz");
    const bool answered = read(fd, head, sizeof head - 1) > 0;
    close(fd);
    return answered && strcmp(head, "HTTP/1.1 503") == 0;
}

static void a_hub_whose_disk_hangs_is_not_healthy(void **state) {
    rig *r = *state;
    rig_start_hub(r);
    const endpoint page = find_page(r);
    const worker_kind users_of_the_disk[] = {WORKER_FILES, WORKER_LOOKUPS, WORKER_LEDGER};
    for (size_t i = 0; i < COUNT_OF(users_of_the_disk); i++) {
        hold_worker(&r->hub->loop, users_of_the_disk[i]);
        AWAIT(is_unhealthy(&page));
        let_worker_go();
        read_answer(ask(&page, "/healthz"), "ok");
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_client_that_does_not_read_holds_up_no_other),
        RIG_TEST(every_route_answers_while_actors_come_and_go),
        RIG_TEST(a_hub_that_is_stuck_is_not_healthy),
        RIG_TEST(a_hub_whose_disk_hangs_is_not_healthy),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
