/* The planner's model, against values worked out by hand. */
#include "testing.h"

#include "base/file.h"
#include "sim/plan.h"
#include "sim/random.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

/* The hub's commits, and rounding to milliseconds. */
#define SLACK_S 0.01

/* Parts of a scenario, with ' for ". In the plain one a job takes 10 s, training 10 s and the pause
 * 1 s. A link of 1,040 Mbit/s carries 115 MB/s, so the delta takes 10 s too. */
typedef struct {
    const char *trainer, *batch, *regions, *system;
    int steps;
} sketch;

#define ACTORS(more)                                                                               \
    "'actors': [{'tokens_per_second': 100, 'capacity': 1, 'pause_seconds': 1, " more "}]"
#define REGION(mbit, ms, more) "{'mbit_per_second': " #mbit ", 'round_trip_ms': " #ms ", " more "}"
#define SYSTEM(bytes, extract, decode, stage)                                                      \
    "'delta_bytes': " #bytes ", 'extract_seconds': " #extract ", 'decode_seconds': " #decode       \
    ", 'stage_seconds': " #stage
#define HUB_ONLY "'joins': false, "
#define PLAIN_SYSTEM SYSTEM(1.15e9, 1, 0, 0)
/* So long that one version has arrived everywhere before the next is made. */
#define SLOW_TRAINER "'train_seconds': 1000"

static plan_report report;
static const plan_outcome *const outcome = &report.systems[0];

/* cmocka's own check compares floats, and lets a NaN pass. */
#define assert_near(got, wanted, slack)                                                            \
    do {                                                                                           \
        if (!(fabs((got) - (wanted)) <= (slack)))                                                  \
            fail_msg("%s is %.9g, not %.9g", #got, (double)(got), (double)(wanted));               \
    } while (0)
#define assert_seconds(got, wanted) assert_near(got, wanted, SLACK_S)

static void plan(sketch s) {
    char text[2048], path[] = "/tmp/sparrow-plan-XXXXXX";
    int size = snprintf(text, sizeof text,
                        "{'format': 1, 'model': {'parameters': 1e9, 'share_changed': 0.01},"
                        "'steps': %d, 'trainer': {'copy_seconds': 0.001, %s},"
                        "'batch': {'group': 1, 'median_tokens': 1000, %s},"
                        "'regions': [%s], 'systems': [{'name': 'one', %s}]}",
                        s.steps ? s.steps : 4, s.trainer ? s.trainer : "'train_seconds': 10",
                        s.batch ? s.batch : "'prompts': 1, 'max_lag': 0, 'bytes_per_token': 0",
                        s.regions ? s.regions : REGION(1040, 0, ACTORS("")),
                        s.system ? s.system : PLAIN_SYSTEM);
    for (char *quote = text; (quote = strchr(quote, '\''));)
        *quote = '"';
    int fd = mkstemp(path);
    assert_true(fd >= 0 && write(fd, text, (size_t)size) == size && close(fd) == 0);
    plan_scenario *scenario = NULL;
    spw_status status = plan_load(path, &scenario, &test_error);
    path_remove(path);
    assert_ok(status);
    assert_ok(plan_run(scenario, &report, &test_error));
    plan_free(scenario);
}

static void assert_sync(sketch s, double seconds, const char *bottleneck) {
    plan(s);
    assert_seconds(outcome->sync_seconds, seconds);
    if (bottleneck)
        assert_string_equal(outcome->bottleneck, bottleneck);
}

static void a_step_without_lag_is_the_sum_of_its_parts(void **state) {
    (void)state;
    plan((sketch){.trainer = "'train_seconds': 10, 'usd_per_hour': 30",
                  .regions = REGION(1040, 0, "'usd_per_gb': 0.1, " ACTORS("'usd_per_hour': 6"))});
    assert_seconds(report.ideal.step_seconds, 10 + 1 + 10);
    assert_seconds(outcome->step_seconds, 10 + 10 + 1 + 10);
    assert_near(outcome->tokens_per_second, 1000.0 / 31, 0.01);
    assert_near(outcome->gap, 10.0 / 31, 0.001);
    assert_near(outcome->egress_bytes, 1.15e9, 1e3);
    /* The machines cost a cent a second. */
    assert_near(report.ideal.tokens_per_usd, 1000 / 0.21, 2);
    assert_near(outcome->tokens_per_usd, 1000 / (0.31 + 0.115), 2);

    const wan_span wanted[] = {{WAN_TRAIN, 0, 10000},
                               {WAN_EXTRACT, 10000, 11000},
                               {WAN_FETCH, 10000, 20000},
                               {WAN_PAUSE, 20000, 21000},
                               {WAN_GENERATE, 21002, 31002}};
    assert_int_equal(outcome->run.span_count, COUNT_OF(wanted));
    for (size_t i = 0; i < COUNT_OF(wanted); i++) {
        assert_int_equal(outcome->run.timeline[i].phase, wanted[i].phase);
        assert_int_equal(outcome->run.timeline[i].start_ms, wanted[i].start_ms);
        assert_int_equal(outcome->run.timeline[i].end_ms, wanted[i].end_ms);
    }
}

/* A step takes max(T + extraction, R + pause, (T + sync + pause + R) / 2), where R is 10 s. */
static void a_step_of_lag_hides_what_fits_beside_generation(void **state) {
    (void)state;
    const struct {
        const char *trainer, *system, *bottleneck;
        double step_seconds;
    } cases[] = {{"'train_seconds': 5", SYSTEM(5.75e8, 1, 0, 0), "generation", 11},
                 {"'train_seconds': 5", SYSTEM(1.15e9, 1, 0, 0), "link", 13},
                 {"'train_seconds': 5", SYSTEM(4.6e9, 1, 0, 0), "link", 40},
                 {"'train_seconds': 100", SYSTEM(1.15e9, 1, 0, 0), "training", 101},
                 {"'train_seconds': 100", SYSTEM(1.15e9, 20, 0, 0), "extraction", 120}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        plan((sketch){.trainer = cases[i].trainer,
                      .batch = "'prompts': 1, 'bytes_per_token': 0",
                      .system = cases[i].system});
        assert_seconds(outcome->step_seconds, cases[i].step_seconds);
        assert_string_equal(outcome->bottleneck, cases[i].bottleneck);
    }
}

static void extraction_sending_and_decoding_overlap(void **state) {
    (void)state;
    assert_sync((sketch){.system = SYSTEM(1.15e9, 9, 9, 0)}, 10, "link");
    assert_sync((sketch){.system = SYSTEM(1.15e9, 20, 9, 0)}, 20, "extraction");
    assert_sync((sketch){.system = SYSTEM(1.15e9, 9, 25, 2)}, 25 + 2, "decoding");
}

static void a_relay_forwards_what_it_has_while_the_rest_arrives(void **state) {
    (void)state;
    sketch s = {.trainer = SLOW_TRAINER, .regions = REGION(1040, 0, ACTORS("'count': 4"))};
    assert_sync(s, 10, NULL);
    assert_near(outcome->egress_bytes, 1.15e9, 1e3);

    s.system = PLAIN_SYSTEM ", 'relays': false";
    assert_sync(s, 4 * 10, "link");
    assert_near(outcome->egress_bytes, 4 * 1.15e9, 1e3);

    /* Three share a LAN of half the link's rate. */
    s.system = NULL;
    s.regions = REGION(1040, 0, "'lan_mbit_per_second': 520, " ACTORS("'count': 4"));
    assert_sync(s, (10 + 3 * 60) / 4.0, NULL);
}

static void regions_share_the_uplink_fairly(void **state) {
    (void)state;
    sketch s = {.trainer = SLOW_TRAINER ", 'mbit_per_second': 1040",
                .regions = REGION(1040, 0, ACTORS("")) "," REGION(1040, 0, ACTORS(""))};
    assert_sync(s, 20, NULL);
    /* One can take only a quarter, which leaves the other three quarters. */
    s.regions = REGION(260, 0, ACTORS("")) "," REGION(1040, 0, ACTORS(""));
    assert_sync(s, (40 + 10 / 0.75) / 2, NULL);

    assert_sync((sketch){.trainer = "'train_seconds': 10, 'mbit_per_second': 520"}, 20, "uplink");
    assert_near(link_fair_level((double[]){9, 1, 4, 9}, 4, 15), 5, 1e-9);
    assert_true(isinf(link_fair_level((double[]){9, 1}, 2, 15)));
}

/* The offer, the request and the last byte each take half of the round trip. */
static void windows_and_loss_limit_each_stream(void **state) {
    (void)state;
    sketch s = {.regions = REGION(1040, 100, ACTORS("")), .system = PLAIN_SYSTEM ", 'streams': 2"};
    assert_sync(s, 1150 / (2 * 35.0) + 0.15, "streams");
    assert_true(isnan(outcome->least_mbit_per_second));
    s.system = NULL;
    assert_sync(s, 10 + 0.15, "link");

    /* At this loss, cubic's window is 100 segments. It takes log2(10) doublings to regain. */
    s.regions = REGION(1040, 100, "'tcp': 'cubic', 'loss': 0.00015, " ACTORS(""));
    assert_sync(s, 1150 / (8 * 1.448) + 0.15 + 0.1 * (log2(10) - 1), "streams");
    /* BBR's is halved at most. */
    s.regions = REGION(1040, 100, "'loss': 0.02, " ACTORS(""));
    s.system = PLAIN_SYSTEM ", 'streams': 1";
    assert_sync(s, 1150 / 17.5 + 0.15, "streams");
}

static void results_take_time_to_come_back(void **state) {
    (void)state;
    /* Two results of 5.75 MB share 1.15 MB/s. */
    plan((sketch){.batch = "'prompts': 2, 'max_lag': 0, 'bytes_per_token': 5750",
                  .regions = REGION(10.4, 0, ACTORS("'count': 2")),
                  .system = SYSTEM(1.15e6, 1, 0, 0) ", 'scheduler': 'even'"});
    assert_seconds(outcome->step_seconds, 10 + 1 + 1 + 10 + 10);
    assert_near(outcome->egress_bytes, 1.15e6 + 2 * 5.75e6, 1);
}

static void the_least_bandwidth_is_where_the_gap_is_two_percent(void **state) {
    (void)state;
    plan((sketch){.system = SYSTEM(1.15e8, 0.001, 0, 0)});
    /* The delta takes 1 s at 1,040 Mbit/s, and a step may take 21 / 0.98 s. */
    double least = 1040 / (21 / 0.98 - 21);
    assert_near(outcome->least_mbit_per_second, 1.005 * least, 0.01 * least);
}

static void an_even_split_waits_for_the_slower_engine(void **state) {
    (void)state;
    plan((sketch){.batch = "'prompts': 4, 'max_lag': 0, 'bytes_per_token': 0",
                  .regions = REGION(1040, 0, ACTORS("}, {'tokens_per_second': 10, 'capacity': 1")),
                  .system = SYSTEM(1.15e8, 1, 0, 0) ", 'scheduler': 'even'"});
    assert_seconds(outcome->step_seconds, 10 + 1 + 1 + 2 * 100);
    assert_string_equal(outcome->bottleneck, "scheduler");
}

static void publishing_behind_leaves_only_the_checksum_of_a_slow_trainers_stall(void **state) {
    (void)state;
    sketch s = {.trainer = "'train_seconds': 100, 'checksum_seconds': 0.25",
                .batch = "'prompts': 1, 'bytes_per_token': 0",
                .system = SYSTEM(1.15e9, 5, 0, 0)};
    plan(s);
    assert_seconds(outcome->step_seconds, 105);
    assert_near(outcome->capacity_share, 10.0 / 105, 1e-4);
    assert_true(report.helps[PLAN_PUBLISH_BEHIND]);
    assert_false(report.helps[PLAN_MORE_LAG] || report.helps[PLAN_IN_FLIGHT]);
    s.trainer = "'train_seconds': 100, 'checksum_seconds': 0.25, 'publish_behind': true";
    plan(s);
    assert_seconds(outcome->step_seconds, 100.25);
    assert_false(report.helps[PLAN_PUBLISH_BEHIND]);
}

static void preemption_costs_time_and_anchors(void **state) {
    (void)state;
    sketch s = {.steps = 60,
                .batch = "'prompts': 128, 'bytes_per_token': 0",
                .regions = REGION(1040, 0, ACTORS("'count': 16")),
                .system = HUB_ONLY SYSTEM(1e6, 1, 0, 0)};
    plan(s);
    double calm = report.ideal.tokens_per_second;
    /* Each lives 10 minutes and is away for 10. */
    s.regions =
        REGION(1040, 0, ACTORS("'count': 16, 'preemptions_per_hour': 6, 'replace_seconds': 600"));
    plan(s);
    assert_near(report.ideal.tokens_per_second / calm, 0.5, 0.07);
    /* So the fleet needs an anchor of 1.334 GB every 75 s. */
    assert_near(outcome->egress_bytes / outcome->step_seconds / (1.334e9 / 75), 1, 0.2);

    /* Anchors give way, so the relay gets a delta in its 1 s, although they fill the link. */
    s.regions = REGION(
        104, 0,
        ACTORS(
            "}, {'tokens_per_second': 100, 'capacity': 1, 'count': 16, 'preemptions_per_hour': 6"));
    s.system = HUB_ONLY SYSTEM(1.15e7, 0.001, 0, 0);
    s.steps = 20;
    plan(s);
    assert_true(outcome->egress_bytes / outcome->step_seconds > 0.9 * 11.5e6);
    const wan_span *fetch = outcome->run.timeline;
    while (fetch->end_ms && fetch->phase != WAN_FETCH)
        fetch++;
    assert_in_range(fetch->end_ms - fetch->start_ms, 1000, 1001);

    /* On this link no replacement lives to get its weights. */
    s.regions = REGION(0.01, 0, ACTORS("'preemptions_per_hour': 6"));
    s.steps = 2;
    plan(s);
    assert_string_equal(outcome->bottleneck, "stalled");
    assert_true(outcome->tokens_per_second == 0 && isnan(outcome->step_seconds));
}

/* The hub writes an anchor once 128 deltas follow the last, or once they outweigh it. */
static void a_join_costs_the_last_anchor_and_the_deltas_since(void **state) {
    (void)state;
    sketch s = {.steps = 1280,
                .batch = "'prompts': 4, 'bytes_per_token': 0",
                .regions = REGION(104000, 0,
                                  ACTORS("}, {'tokens_per_second': 100, 'capacity': 1, 'count': 3, "
                                         "'preemptions_per_hour': 30, 'replace_seconds': 1")),
                .system = HUB_ONLY SYSTEM(1e7, 1, 0, 0)};
    plan(s);
    /* Three actors that each live two minutes, beside a relay that gets each delta once. */
    const double joins_a_step = 3 * outcome->step_seconds / 121;
    assert_near((outcome->egress_bytes - 1e7) / joins_a_step / (1.334e9 + 64 * 1e7), 1, 0.1);

    s.system = SYSTEM(1e7, 1, 0, 0);
    plan(s);
    assert_true(outcome->join_bytes == 0);
    assert_near(outcome->egress_bytes, 1e7, 1e4);
}

static void joiners_spare_the_hub_although_every_relay_is_preempted(void **state) {
    (void)state;
    plan((sketch){.steps = 1000,
                  .batch = "'prompts': 8, 'bytes_per_token': 0",
                  .regions = REGION(104, 30,
                                    "'usd_per_gb': 2, " ACTORS(
                                        "'count': 8, 'usd_per_hour': 45, "
                                        "'preemptions_per_hour': 3, 'replace_seconds': 10")),
                  .system = SYSTEM(1e7, 1, 0, 0)});
    /* There are about a hundred joins, and a few deltas cross twice when a relay goes. */
    assert_true(1000 * outcome->join_bytes < 0.1 * 1.334e9 && outcome->gap < 0.03);
    assert_near(outcome->egress_usd, 0.02, 0.001);
    assert_near(outcome->usd - outcome->egress_usd, 0.1 * outcome->step_seconds, 1e-6);
}

#define LONE_SPOT_HOST(cdn)                                                                        \
    REGION(1040, 0, ACTORS(""))                                                                    \
    "," REGION(1040, 0,                                                                            \
               "'cdn_mbit_per_second': " #cdn                                                      \
               ", " ACTORS("'preemptions_per_hour': 6, 'replace_seconds': 1"))

static void a_lone_joiner_takes_the_base_from_a_cdn_that_is_quicker(void **state) {
    (void)state;
    sketch s = {.steps = 4000,
                .batch = "'prompts': 2, 'bytes_per_token': 0",
                .regions = LONE_SPOT_HOST(10400),
                .system = SYSTEM(1e6, 1, 0, 0)};
    plan(s);
    assert_near(outcome->join_bytes / (outcome->step_seconds / 601) / 1.334e9, 0.11, 0.03);
    s.regions = LONE_SPOT_HOST(1040);
    plan(s);
    assert_near(outcome->join_bytes / (outcome->step_seconds / 601) / 1.334e9, 1.05, 0.25);
}

static void sizes_match_the_codecs_benchmark(void **state) {
    (void)state;
    const double shares[] = {0.0018, 0.0099, 0.0469}, varint_bits[] = {30.11, 26.02, 24.07};
    for (size_t i = 0; i < COUNT_OF(shares); i++) {
        plan_model m = {1e9, 2e9, shares[i], .adaptive_bits = 0};
        assert_near(8 * plan_costs_of(&m, PLAN_VARINT).delta_bytes / (1e9 * shares[i]),
                    varint_bits[i], 0.4);
    }
    plan_costs late =
        plan_costs_of(&(plan_model){134.5e6, 269e6, 0.0099, .adaptive_bits = 0}, PLAN_ADAPTIVE);
    assert_near(late.delta_bytes / 1e6, 1.18, 0.01);
    assert_near(0.269 / late.encode_seconds, 7.21, 0.2);
    assert_near(1000 * late.decode_seconds, 269 / 9.81 + 8.5, 1);
    assert_near(1000 * late.stage_seconds, 4.5, 0.1);
}

/* The ledger's promises are checked in every run, so this looks for faults in the transfers. */
static void random_fleets_end_and_respect_their_links(void **state) {
    (void)state;
    static const char *const encodings[] = {"adaptive", "varint", "raw"};
    for (uint64_t seed = 0; seed < 30; seed++) {
        rng r = {seed};
        uint32_t draw[12];
        for (size_t i = 0; i < COUNT_OF(draw); i++)
            draw[i] = random_between(&r, 0, 999);
        char batch[128], regions[512], system[256];
        snprintf(batch, sizeof batch, "'prompts': %u, 'sigma': 0.7, 'max_lag': %u, 'in_flight': %s",
                 1 + draw[0] % 12, draw[1] % 3, draw[2] % 2 ? "true" : "false");
        snprintf(regions, sizeof regions,
                 "{'mbit_per_second': 104, 'round_trip_ms': %u, 'lan_mbit_per_second': %u, "
                 "'cdn_mbit_per_second': %u, " ACTORS(
                     "'count': %u, 'preemptions_per_hour': %u, 'replace_seconds': %u") "}",
                 draw[3] / 3, 100 + draw[4], 1 + draw[11], 1 + draw[5] % 5, draw[6] % 20,
                 draw[7] % 60);
        snprintf(system, sizeof system,
                 "'encoding': '%s', 'relays': %s, 'delta_bytes': 2.3e8, 'decode_seconds': %u",
                 encodings[draw[8] % 3], draw[9] % 4 ? "true" : "false", draw[10] % 30);
        plan((sketch){.steps = 18, .batch = batch, .regions = regions, .system = system});
        assert_true(outcome->tokens_per_second > 0 && outcome->sync_seconds >= 20);
        assert_true(outcome->gap >= PLAN_SMALL_GAP || isfinite(outcome->least_mbit_per_second));
        /* 11.5 MB/s one way, and results the other. */
        assert_true(outcome->egress_bytes / outcome->step_seconds < 11.5e6 + 1e5);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_step_without_lag_is_the_sum_of_its_parts),
        cmocka_unit_test(a_step_of_lag_hides_what_fits_beside_generation),
        cmocka_unit_test(extraction_sending_and_decoding_overlap),
        cmocka_unit_test(a_relay_forwards_what_it_has_while_the_rest_arrives),
        cmocka_unit_test(regions_share_the_uplink_fairly),
        cmocka_unit_test(windows_and_loss_limit_each_stream),
        cmocka_unit_test(results_take_time_to_come_back),
        cmocka_unit_test(the_least_bandwidth_is_where_the_gap_is_two_percent),
        cmocka_unit_test(an_even_split_waits_for_the_slower_engine),
        cmocka_unit_test(publishing_behind_leaves_only_the_checksum_of_a_slow_trainers_stall),
        cmocka_unit_test(preemption_costs_time_and_anchors),
        cmocka_unit_test(a_join_costs_the_last_anchor_and_the_deltas_since),
        cmocka_unit_test(joiners_spare_the_hub_although_every_relay_is_preempted),
        cmocka_unit_test(a_lone_joiner_takes_the_base_from_a_cdn_that_is_quicker),
        cmocka_unit_test(sizes_match_the_codecs_benchmark),
        cmocka_unit_test(random_fleets_end_and_respect_their_links),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
