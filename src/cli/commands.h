/* What each command runs. main.c has their table. */
#pragma once

#include "cli/console.h"

spw_status run_diff(const arguments *args, spw_error *err);
spw_status run_apply(const arguments *args, spw_error *err);
spw_status run_digest(const arguments *args, spw_error *err);
spw_status run_inspect(const arguments *args, spw_error *err);

spw_status run_hub(const arguments *args, spw_error *err);
spw_status run_backup(const arguments *args, spw_error *err);
spw_status run_rotate(const arguments *args, spw_error *err);
spw_status run_invite(const arguments *args, spw_error *err);
spw_status run_revoke(const arguments *args, spw_error *err);
spw_status run_publish(const arguments *args, spw_error *err);
spw_status run_follow(const arguments *args, spw_error *err);
spw_status run_export(const arguments *args, spw_error *err);
spw_status run_status(const arguments *args, spw_error *err);

spw_status run_plan(const arguments *args, spw_error *err);

/* Executes `python -m sparrowrl` with these arguments. Returns only on failure. */
spw_status hand_to_python(int argc, char **argv, spw_error *err);

spw_status run_pin(const arguments *args, spw_error *err);
spw_status run_unpin(const arguments *args, spw_error *err);
