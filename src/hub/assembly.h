/* The hub's parts, each of which uses only those above it. Of the product, only hub.c includes
 * this. */
#pragma once

#include "hub/access/access.h"
#include "hub/hub.h"
#include "hub/jobs/ledger_watch.h"
#include "hub/publish/publish.h"
#include "hub/status/web.h"
#include "hub/storage/credential_watch.h"
#include "hub/storage/scrubber.h"

struct hub {
    char *folder;
    logger log;
    file folder_lock;
    loop loop;

    access_control access;
    storage storage;
    scrubber scrubber;
    credential_watch credential_watch;
    publishing publishing;
    mirror mirror;
    serving serving;
    job_service jobs;
    ledger_watch ledger_watch;
    activity activity;
    web web;
};
