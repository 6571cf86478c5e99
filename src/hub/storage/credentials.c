#include "hub/storage/credentials.h"

#include "base/output.h"
#include "hub/access/invitations.h"
#include "store/stored_json.h"

#include <openssl/err.h>
#include <openssl/pem.h>

static bool is_named_sparrow(const X509_NAME *name) {
    char text[32];
    return X509_NAME_oneline(name, text, sizeof text) && strcmp(text, "/CN=sparrow") == 0;
}

/* TLS checks neither the private key nor the signature. Damage to one would fail every handshake,
 * and to the other would change the fingerprint in the URLs. */
static bool key_and_certificate_agree(EVP_PKEY *key, X509 *certificate) {
    EVP_PKEY_CTX *context = EVP_PKEY_CTX_new(key, NULL);
    const bool key_is_whole = context && EVP_PKEY_pairwise_check(context) == 1;
    EVP_PKEY_CTX_free(context);
    /* A certificate that the operator supplied may be signed with another key. */
    const bool is_ours = is_named_sparrow(X509_get_subject_name(certificate)) ||
                         is_named_sparrow(X509_get_issuer_name(certificate));
    return key_is_whole && X509_check_private_key(certificate, key) == 1 &&
           (!is_ours || X509_verify(certificate, key) == 1);
}

static bool identity_is_sound(const char *run) {
    buffer pem = {0};
    BIO *text = identity_load_certificate(run, &pem, NULL) == SPW_OK && pem.size
                    ? BIO_new_mem_buf(pem.data, (int)pem.size)
                    : NULL;
    EVP_PKEY *key = text ? PEM_read_bio_PrivateKey(text, NULL, NULL, "") : NULL;
    X509 *certificate = key ? PEM_read_bio_X509(text, NULL, NULL, "") : NULL;
    const bool sound = certificate && key_and_certificate_agree(key, certificate);
    ERR_clear_error();
    X509_free(certificate);
    EVP_PKEY_free(key);
    BIO_free(text);
    buffer_free(&pem);
    return sound;
}

static bool json_is_sound(const char *run, const char *name) {
    char path[PATH_MAX];
    json_t *record;
    if (path_join(path, run, name, NULL) != SPW_OK ||
        stored_json_load(path, &record, NULL) != SPW_OK)
        return false;
    json_decref(record);
    return true;
}

static bool invitations_are_sound(const char *run) {
    invitation_list list;
    const bool sound = invitations_load(run, &list, NULL) == SPW_OK;
    invitations_free(&list);
    return sound;
}

bool credential_is_sound(const char *run, const char *name) {
    if (strcmp(name, IDENTITY_FILE) == 0)
        return identity_is_sound(run);
    if (strcmp(name, TOKENS_FILE) == 0)
        return json_is_sound(run, name);
    if (strcmp(name, INVITATIONS_FILE) == 0)
        return invitations_are_sound(run);
    if (strcmp(name, PUBLISHER_FILE) == 0)
        return identity_load_publishers(run, &(session_list){0}, NULL) == SPW_OK;
    if (strcmp(name, STATUS_TOKEN_FILE) == 0)
        return identity_load_status_token(run, &(token){0}, NULL) == SPW_OK;
    return true;
}

const char *credential_advice(const char *name) {
    if (strcmp(name, STATUS_TOKEN_FILE) == 0)
        return "make another with `sparrow rotate status`";
    if (strcmp(name, PUBLISHER_FILE) == 0)
        return "delete it before the hub's next start";
    if (strcmp(name, INVITATIONS_FILE) == 0)
        return "delete it, which revokes every invitation, and invite the hosts again";
    return "restore the file from a backup, or delete it, start the hub and hand out the new URLs";
}

/* ---- At the start ---------------------------------------------------------------------------- */

/* The first release wrote no checksums. On a full disk, the file stays as it is. */
static void seal_if_unsealed(const char *path, slice text) {
    json_t *record;
    if (!stored_json_is_sealed(text) && stored_json_parse(text, path, &record, NULL) == SPW_OK)
        identity_save_private(path, record, NULL);
}

static spw_status mend(const char *run, const char *name, buffer *text, damage_log *damage,
                       spw_error *err) {
    char path[PATH_MAX];
    TRY(path_join(path, run, name, err));
    /* The part that needs a missing or unreadable file creates it, or reports it. */
    if (file_load(path, MAX_STORED_JSON, text, NULL) != SPW_OK)
        return SPW_OK;
    if (stored_json_undo_flip(text)) {
        damage_found(damage, DAMAGE_CREDENTIAL, "%s has a flipped bit", path);
        TRY(output_replace_file(path, buffer_slice(text), 0600, err));
        damage_mended(damage, DAMAGE_CREDENTIAL, "wrote %s again", path);
    }
    if (credential_is_sound(run, name) || stored_json_is_newer(buffer_slice(text))) {
        seal_if_unsealed(path, buffer_slice(text));
        return SPW_OK;
    }
    if (strcmp(name, IDENTITY_FILE) == 0)
        return FAIL(err, SPW_FORMAT, "%s is damaged, and is not a key and its certificate: %s",
                    path, credential_advice(name));
    if (strcmp(name, TOKENS_FILE) == 0 || strcmp(name, INVITATIONS_FILE) == 0)
        return FAIL(err, SPW_FORMAT,
                    "cannot read the tokens (%s): %s is damaged, or from a newer Sparrow",
                    credential_advice(name), path);
    damage_found(damage, DAMAGE_CREDENTIAL, "%s is unreadable", path);
    path_remove(path);
    damage_mended(damage, DAMAGE_CREDENTIAL, "deleted %s, so %s", path,
                  strcmp(name, PUBLISHER_FILE) == 0
                      ? "the first publisher to connect has the run"
                      : "the status page gets a new token if it needs one");
    return SPW_OK;
}

spw_status credentials_mend(const char *run, damage_log *damage, spw_error *err) {
    static const char *const names[] = {SECRET_FILES};
    spw_status status = SPW_OK;
    for (size_t i = 0; status == SPW_OK && i < COUNT_OF(names); i++) {
        buffer text = {0};
        status = mend(run, names[i], &text, damage, err);
        buffer_free(&text);
    }
    return status;
}
