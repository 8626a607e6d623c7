/*
 * A doorbell is a plain store, and a card that polls for it sees several as one. So the page is kept
 * closed: each store faults, is counted, and is then let through under the processor's trap flag.
 */
#define _GNU_SOURCE
#include "doorbells.h"

#ifdef __x86_64__
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

#include "panel.h"

enum { MAX_DOORBELLS = 64, PAGE = 4096, TRAP_FLAG = 0x100 };

static struct {
    void *_Atomic page;
    atomic_long *counter;
} doorbells[MAX_DOORBELLS];

static struct panel *panel;
static __thread __attribute__((tls_model("initial-exec"))) void *open_page;

static void on_store(int number, siginfo_t *info, void *context) {
    void *page = (void *)((uintptr_t)info->si_addr / PAGE * PAGE);
    for (int index = 0; page && index < MAX_DOORBELLS; index++) {
        if (doorbells[index].page == page) {
            ++*doorbells[index].counter;
            mprotect(open_page = page, PAGE, PROT_WRITE);
            ((ucontext_t *)context)->uc_mcontext.gregs[REG_EFL] |= TRAP_FLAG;
            return;
        }
    }
    signal(SIGSEGV, SIG_DFL);
}

static void after_store(int number, siginfo_t *info, void *context) {
    mprotect(open_page, PAGE, PROT_NONE);
    ((ucontext_t *)context)->uc_mcontext.gregs[REG_EFL] &= ~TRAP_FLAG;
}

/* A thread that blocked these two would die at its first doorbell. */
int pthread_sigmask(int how, const sigset_t *set, sigset_t *old) {
    sigset_t allowed;
    if (set && how != SIG_UNBLOCK && getenv(DOORBELLS_VARIABLE)) {
        allowed = *set;
        sigdelset(&allowed, SIGSEGV);
        sigdelset(&allowed, SIGTRAP);
        set = &allowed;
    }
    return sigprocmask(how, set, old) ? errno : 0;
}

void watch_doorbell(void *page, enum area_kind kind) {
    if (!getenv(DOORBELLS_VARIABLE) || (kind != SEND_DOORBELL && kind != RECEIVE_DOORBELL))
        return;
    if (!panel) {
        int file = open(getenv(PANEL_VARIABLE), O_RDWR | O_CLOEXEC);
        panel = mmap(NULL, sizeof *panel, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
        close(file);
    }
    sigaction(SIGSEGV, &(struct sigaction){.sa_sigaction = on_store, .sa_flags = SA_SIGINFO}, NULL);
    sigaction(SIGTRAP, &(struct sigaction){.sa_sigaction = after_store, .sa_flags = SA_SIGINFO}, NULL);
    for (int index = 0; index < MAX_DOORBELLS; index++) {
        if (atomic_compare_exchange_strong(&doorbells[index].page, &(void *){NULL}, page)) {
            doorbells[index].counter = kind == SEND_DOORBELL ? &panel->send_doorbells : &panel->receive_doorbells;
            mprotect(page, PAGE, PROT_NONE);
            return;
        }
    }
    abort();
}

void forget_doorbell(void *page) {
    for (int index = 0; panel && index < MAX_DOORBELLS; index++)
        if (doorbells[index].page == page)
            doorbells[index].page = NULL;
}

#else
/* Other processors give a program no way to step itself. */
void watch_doorbell(void *page, enum area_kind kind) {}
void forget_doorbell(void *page) {}
#endif
