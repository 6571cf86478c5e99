#include "protocol/features.h"

capabilities capabilities_of_this_release(void) {
    return (capabilities){.release = SPARROW_RELEASE, .offered = KNOWN_FEATURES};
}

static spw_status check_offer(const capabilities *offering, const char *name,
                              const capabilities *requiring, spw_error *err) {
    if ((requiring->required & ~offering->offered) == 0)
        return SPW_OK;
    return FAIL(err, SPW_REFUSED,
                "%s has %s%s, which lacks a feature that this run needs: install Sparrow %s or "
                "later on %s",
                name, offering->release[0] ? "Sparrow " : "Sparrow's first release",
                offering->release, requiring->release, name);
}

spw_status features_agree(const capabilities *server, const capabilities *client,
                          feature_set *agreed, spw_error *err) {
    *agreed = server->offered & client->offered;
    TRY(check_offer(client, "the client", server, err));
    return check_offer(server, "the server", client, err);
}
