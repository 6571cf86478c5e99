#include "net/tls.h"

#include <openssl/err.h>
#include <openssl/pem.h>
#include <openssl/rand.h>
#include <openssl/ssl.h>

#define CERTIFICATE_DAYS 36500

/* OpenSSL's exit handler would free what our threads may still be using. */
static void initialise(void) {
    uint64_t options = OPENSSL_INIT_NO_ATEXIT;
#ifdef SPARROW_BUNDLE
    /* The host's settings are for its own OpenSSL, and may name providers that this one lacks. */
    options |= OPENSSL_INIT_NO_LOAD_CONFIG;
#endif
    OPENSSL_init_ssl(options, NULL);
}

const char *tls_take_reason(void) {
    const char *reason = ERR_reason_error_string(ERR_peek_error());
    ERR_clear_error();
    return reason ? reason : "unknown TLS failure";
}

sha256 sha256_of(slice data) {
    initialise();
    sha256 hash = {0};
    SHA256(data.data, data.size, hash.bytes);
    return hash;
}

spw_status random_fill(void *out, size_t size, spw_error *err) {
    initialise();
    if (RAND_bytes(out, (int)size) != 1)
        return FAIL(err, SPW_IO, "cannot draw random bytes: %s", tls_take_reason());
    return SPW_OK;
}

static bool sign_own(X509 *certificate, EVP_PKEY *key) {
    X509_NAME *name = X509_get_subject_name(certificate);
    return X509_set_version(certificate, X509_VERSION_3) &&
           ASN1_INTEGER_set(X509_get_serialNumber(certificate), 1) &&
           X509_gmtime_adj(X509_getm_notBefore(certificate), 0) &&
           X509_time_adj_ex(X509_getm_notAfter(certificate), CERTIFICATE_DAYS, 0, NULL) &&
           X509_NAME_add_entry_by_txt(name, "CN", MBSTRING_ASC, (const uint8_t *)"sparrow", -1, -1,
                                      0) &&
           X509_set_issuer_name(certificate, name) && X509_set_pubkey(certificate, key) &&
           X509_sign(certificate, key, EVP_sha256());
}

spw_status tls_make_identity(buffer *pem, spw_error *err) {
    initialise();
    EVP_PKEY *key = EVP_EC_gen("P-256");
    X509 *certificate = X509_new();
    BIO *text = BIO_new(BIO_s_mem());
    bool made = key && certificate && text && sign_own(certificate, key) &&
                PEM_write_bio_PrivateKey(text, key, NULL, NULL, 0, NULL, NULL) &&
                PEM_write_bio_X509(text, certificate);
    if (made) {
        char *data;
        long size = BIO_get_mem_data(text, &data);
        buffer_put(pem, data, (size_t)size);
    }
    BIO_free(text);
    X509_free(certificate);
    EVP_PKEY_free(key);
    return made ? buffer_status(pem, err)
                : FAIL(err, SPW_IO, "cannot make a certificate: %s", tls_take_reason());
}

static spw_status open_context(const SSL_METHOD *method, SSL_CTX **out, spw_error *err) {
    initialise();
    SSL_CTX *context = *out = SSL_CTX_new(method);
    if (!context || !SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION))
        return FAIL(err, SPW_IO, "cannot set up TLS: %s", tls_take_reason());
    SSL_CTX_set_ciphersuites(context, "TLS_AES_128_GCM_SHA256:TLS_CHACHA20_POLY1305_SHA256");
    SSL_CTX_set_mode(context, SSL_MODE_ENABLE_PARTIAL_WRITE | SSL_MODE_ACCEPT_MOVING_WRITE_BUFFER |
                                  SSL_MODE_RELEASE_BUFFERS);
    /* Frames carry their length, so a cut-off stream is noticed without TLS's closing alert. */
    SSL_CTX_set_options(context, SSL_OP_IGNORE_UNEXPECTED_EOF);
    SSL_CTX_set_num_tickets(context, 0);
    SSL_CTX_set_session_cache_mode(context, SSL_SESS_CACHE_OFF);
    SSL_CTX_set_read_ahead(context, 1);
    return SPW_OK;
}

static sha256 fingerprint_of(const X509 *certificate) {
    sha256 hash = {0};
    if (certificate)
        X509_digest(certificate, EVP_sha256(), hash.bytes, NULL);
    return hash;
}

spw_status tls_open_server(slice pem, SSL_CTX **out, sha256 *fingerprint, spw_error *err) {
    TRY(open_context(TLS_server_method(), out, err));
    BIO *text = BIO_new_mem_buf(pem.data, (int)pem.size);
    /* An empty passphrase keeps OpenSSL from prompting for one. */
    EVP_PKEY *key = text ? PEM_read_bio_PrivateKey(text, NULL, NULL, "") : NULL;
    X509 *certificate = key ? PEM_read_bio_X509(text, NULL, NULL, "") : NULL;
    bool usable = certificate && SSL_CTX_use_certificate(*out, certificate) == 1 &&
                  SSL_CTX_use_PrivateKey(*out, key) == 1;
    *fingerprint = fingerprint_of(certificate);
    X509_free(certificate);
    EVP_PKEY_free(key);
    BIO_free(text);
    return usable ? SPW_OK
                  : FAIL(err, SPW_FORMAT, "not a key and its certificate: %s", tls_take_reason());
}

spw_status tls_open_client(SSL_CTX **out, spw_error *err) {
    return open_context(TLS_client_method(), out, err);
}

void tls_close(SSL_CTX *context) {
    SSL_CTX_free(context);
}

sha256 tls_peer_fingerprint(const SSL *session) {
    return fingerprint_of(SSL_get0_peer_certificate(session));
}
