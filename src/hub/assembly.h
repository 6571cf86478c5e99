/* The hub's parts, each of which uses only those above it. Of the product, only hub.c includes
 * this. */
#pragma once

#include "hub/access/access.h"
#include "hub/hub.h"
#include "hub/publish/publish.h"
#include "hub/status/web.h"

struct hub {
    char *folder;
    logger log;
    file folder_lock;
    loop loop;

    access_control access;
    storage storage;
    publishing publishing;
    serving serving;
    job_service jobs;
    activity activity;
    web web;
};
