/* What the trainer and each follower have been doing lately, as seen at each turn of the loop.
 * All calls need the loop's lock. */
#pragma once

#include "hub/status/view.h"

/* "Lately" is the time that this many versions took. */
#define RECENT_VERSIONS 8
#define LANE_SPANS 64
#define NO_SPAN INT64_MIN

/* What the trainer is doing, or else what it is waiting for. */
typedef enum {
    PHASE_TRAINING,
    PHASE_UPLOAD,
    PHASE_TRANSFER,
    PHASE_GENERATION,
    PHASE_REWARDS,
    PHASE_NO_ACTORS,
    PHASE_NO_TRAINER,
    PHASE_COUNT
} phase;

typedef struct {
    int64_t began, ended;
    int64_t label; /* a version, or a phase */
} span;

/* The newest spans of one kind of work. All zeros has none. */
typedef struct {
    span spans[LANE_SPANS];
    uint64_t count;
    bool open; /* the last one is still growing */
} lane;

/* One follower's history. It outlasts the connection, so that the timeline shows who has left. */
typedef struct {
    uint64_t client;
    char name[MAX_NAME + 1];
    uint64_t seen_in_turn;
    int64_t seen_at;
    int64_t heard_at;
    uint64_t bytes_heard;
    lane transfer, staged, generation;
} track;

typedef struct {
    int64_t at;
    int64_t phase_ms[PHASE_COUNT];      /* since the hub started */
    double engine_ms[LEDGER_USE_COUNT]; /* since its ledger began */
} time_mark;

typedef struct {
    hub_view hub; /* the owner sets this */
    int64_t opened_at;
    uint64_t turn;
    phase phase;
    time_mark latest;
    time_mark marks[RECENT_VERSIONS + 1]; /* the start, and then each commit */
    uint64_t commits;
    int64_t head;
    lane phases, uploads;
    track **tracks; /* in order of arrival */
    size_t track_count, track_capacity;
    track *of_peer[MAX_PEERS]; /* NULL until the end of the turn in which the follower came */
} activity;

const char *phase_name(phase p);
/* NULL if it has none. */
const span *lane_last(const lane *l);

void activity_open(activity *a);
void activity_on_join(activity *a, const peer *p);
void activity_tick(activity *a);
void activity_close(activity *a);

/* Where "lately" begins. */
const time_mark *activity_recent_start(const activity *a);
/* Negative if the newest version is from before the hub started. */
int64_t activity_version_age_ms(const activity *a);
