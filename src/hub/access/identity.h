/* A run's credentials on disk: its certificate, its tokens, and its publishers' ids. */
#pragma once

#include "checkpoint/checkpoint.h"
#include "checkpoint/json.h"
#include "net/tls.h"

#define IDENTITY_FILE HUB_KEY_FILE
#define TOKENS_FILE "tokens.json"
#define INVITATIONS_FILE "invitations.json"
#define PUBLISHER_FILE "publisher.json"
#define STATUS_TOKEN_FILE "status.token"
#define SECRET_FILES IDENTITY_FILE, TOKENS_FILE, PUBLISHER_FILE, STATUS_TOKEN_FILE, INVITATIONS_FILE
#define VERSIONS_FOLDER "versions"
#define LEDGER_FILE "ledger.sqlite"

typedef enum {
    ROLE_TRAINER,
    ROLE_ACTOR,
    ROLE_COUNT
} role;

typedef struct {
    token of[ROLE_COUNT];
} role_tokens;

const char *role_name(role r);

/* Replaces a file that only its owner may read, and releases `record`. */
spw_status identity_save_private(const char *path, json_t *record, spw_error *err);

/* Creates the certificate and the tokens, where they are missing. */
spw_status identity_create(const char *run, spw_error *err);
spw_status identity_load_certificate(const char *run, buffer *pem, spw_error *err);
spw_status identity_load_tokens(const char *run, role_tokens *out, spw_error *err);

spw_status identity_load_url(const char *run, role r, url *out, spw_error *err);
/* Writes trainer.url and actor.url. */
spw_status identity_write_urls(const char *run, const address *at, const sha256 *fingerprint,
                               const role_tokens *tokens, spw_error *err);

/* Gives a role a new token, in its URL too. A running hub notices within a second. */
spw_status identity_rotate(const char *run, role r, spw_error *err);

/* The token for reading the status over HTTP. Its file holds only that, as Prometheus needs. */
spw_status identity_renew_status_token(const char *run, spw_error *err);
spw_status identity_load_status_token(const char *run, token *out, spw_error *err);

/* Publishers by their session, which is the client id of a whole one or of part 0. The first has
 * the run. The others are contenders, oldest first: they came later, and may yet take it over. */
#define MAX_SESSIONS 16

typedef struct {
    uint64_t items[MAX_SESSIONS];
    size_t count;
} session_list;

/* The only publishers that may reconnect. The list is empty if there has been none. */
spw_status identity_load_publishers(const char *run, session_list *out, spw_error *err);
spw_status identity_save_publishers(const char *run, const session_list *list, spw_error *err);
