#include "base/thread.h"

#include <assert.h>
#include <errno.h>
#include <signal.h>
#include <time.h>

/* The address differs between threads, so monitors also use it as the thread's identity. */
static _Thread_local unsigned reasons_not_to_block;

void blocking_forbid(void) {
    reasons_not_to_block++;
}

void blocking_allow(void) {
    reasons_not_to_block--;
}

bool blocking_is_allowed(void) {
    return reasons_not_to_block == 0;
}

int64_t clock_ms(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

spw_status thread_start(pthread_t *thread, void *(*run)(void *), void *argument, spw_error *err) {
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int failure = pthread_create(thread, NULL, run, argument);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    errno = failure;
    return failure ? FAIL_ERRNO(err, SPW_NO_MEMORY, "cannot start a thread") : SPW_OK;
}

void monitor_init(monitor *m) {
    pthread_condattr_t attributes;
    pthread_condattr_init(&attributes);
    pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
    pthread_cond_init(&m->changed, &attributes);
    pthread_condattr_destroy(&attributes);
    pthread_mutex_init(&m->mutex, NULL);
    m->holder = NULL;
}

void monitor_destroy(monitor *m) {
    pthread_cond_destroy(&m->changed);
    pthread_mutex_destroy(&m->mutex);
}

void monitor_lock(monitor *m) {
    pthread_mutex_lock(&m->mutex);
    m->holder = &reasons_not_to_block;
}

bool monitor_is_mine(const monitor *m) {
    return m->holder == &reasons_not_to_block;
}

void monitor_unlock(monitor *m) {
    assert(monitor_is_mine(m));
    m->holder = NULL;
    pthread_mutex_unlock(&m->mutex);
}

void monitor_notify(monitor *m) {
    pthread_cond_broadcast(&m->changed);
}

void monitor_wait(monitor *m) {
    assert(monitor_is_mine(m));
    m->holder = NULL;
    pthread_cond_wait(&m->changed, &m->mutex);
    m->holder = &reasons_not_to_block;
}

bool monitor_wait_until(monitor *m, int64_t deadline) {
    if (clock_ms() >= deadline)
        return false;
    struct timespec until = {deadline / 1000, deadline % 1000 * 1000000};
    assert(monitor_is_mine(m));
    m->holder = NULL;
    pthread_cond_timedwait(&m->changed, &m->mutex, &until);
    m->holder = &reasons_not_to_block;
    return true;
}
