/*
 * What a test can see of the fake cards, and the faults that it can ask for. The struct fills the
 * file that WEFT_FAKE_EFA_PANEL names, and a test maps that file.
 */
#pragma once
#include <stdatomic.h>

#define PANEL_VARIABLE "WEFT_FAKE_EFA_PANEL"

enum { MAX_CARDS = 8 };

/* Each counter covers all cards and all processes. */
#define COUNTERS(X)                                                                              \
    X(registrations) X(dma_buf_registrations) X(deregistrations) X(stale_accesses)               \
    X(sends) X(inline_sends) X(gathered_sends) X(reordered) X(not_ready) X(failures) X(muted)    \
    X(reads) X(read_bytes) X(writes) X(written_bytes) X(send_doorbells) X(receive_doorbells)

struct panel {
#define DECLARE(name) atomic_long name;
    COUNTERS(DECLARE)
#undef DECLARE
    /* The queue pairs that exist now. */
    atomic_long queue_pairs[MAX_CARDS];
    /* The registrations that peers may read now. */
    atomic_long readable;

    /* Faults spare the requests that are shorter than the first or, unless it is 0, longer than the second. */
    atomic_long fail_from_length, fail_to_length;
    /* They spare this many further requests too. */
    atomic_long spared_requests;
    /* The next other request ends with this status. */
    atomic_long fail_request;
    /* The next such packet arrives with this status, though its sender hears of no error. */
    atomic_long fail_receive;
    /* The next opening of a card takes this many microseconds. */
    atomic_long open_delay;
    /* The next registration fails with this errno. */
    atomic_long fail_registration;
    /* While this is set, the cards take such requests, count them as `muted`, and do nothing with them. */
    atomic_long is_mute;
};
