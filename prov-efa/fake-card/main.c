/*
 * fake-efa: runs a command on a host that seems to have EFA cards.
 *
 * The command uses the real libibverbs and libefa. This process is the kernel and the cards beneath
 * them, and preload.so leads their system calls here. It has one thread, so nothing is locked, and
 * a program that is stopped or killed holds up no other.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <getopt.h>
#include <libgen.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <unistd.h>

#include "host.h"

static const char USAGE[] =
    "usage: fake-efa [OPTION...] COMMAND...\n"
    "  --cards N           how many cards there are, up to 8 [1]\n"
    "  --generation N      0 only sends; 1 also reads and wakes sleepers; 2 also writes [2]\n"
    "  --seed N            varies the reordering\n"
    "  --open-error ERRNO  the first card cannot be opened\n"
    "  --limit-memory      hold root to ulimit -l too\n"
    "  --no-dma-buf        the kernel is older than 5.12\n"
    "  --peer-memory       GPU memory can be registered by its address\n"
    "  --no-iova           registrations ignore the address that they ask for\n"
    "  --late-handles      the first packets from a new peer do not say who sent them\n"
    "  --mute-after N      only the first N requests ever complete\n"
    "  --count-doorbells   trap each doorbell, on x86-64 only\n"
    "  --report            print the counters at the end\n";

/* A doorbell makes no sound here, so the cards look for work: often after some, and seldom when idle. */
enum { BUSY_NANOSECONDS = 30000, IDLE_NANOSECONDS = 500000, LOOKS_UNTIL_IDLE = 500 };

struct options options = {.cards = 1, .generation = 2};
struct panel *panel;
struct card cards[MAX_CARDS];

static struct context *contexts;
static int epoll, misuses;
static int is_mute, spared_requests, counts_doorbells, reports;
static pid_t command;
static volatile sig_atomic_t has_child_ended;

void misuse(const char *what) {
    if (misuses++ < 10)
        fprintf(stderr, "fake-efa: misuse: %s\n", what);
}

static int must(int result, const char *what) {
    if (result < 0) {
        fprintf(stderr, "fake-efa: %s: %s\n", what, strerror(errno));
        exit(2);
    }
    return result;
}

static void parse_options(int argc, char **argv) {
    static const struct option known[] = {
        {"cards", required_argument, NULL, 'c'},
        {"generation", required_argument, NULL, 'g'},
        {"seed", required_argument, NULL, 's'},
        {"open-error", required_argument, NULL, 'o'},
        {"limit-memory", no_argument, NULL, 'l'},
        {"no-dma-buf", no_argument, NULL, 'd'},
        {"peer-memory", no_argument, NULL, 'p'},
        {"no-iova", no_argument, NULL, 'i'},
        {"late-handles", no_argument, NULL, 'h'},
        {"mute-after", required_argument, NULL, 'm'},
        {"count-doorbells", no_argument, &counts_doorbells, true},
        {"report", no_argument, &reports, true},
        {0},
    };
    int option;
    while ((option = getopt_long(argc, argv, "+", known, NULL)) != -1 && option != '?') {
        switch (option) {
        case 'c': options.cards = atoi(optarg); break;
        case 'g': options.generation = atoi(optarg); break;
        case 's': options.seed = atoi(optarg); break;
        case 'o': options.open_error = atoi(optarg); break;
        case 'l': options.limits_locked_memory = true; break;
        case 'd': options.lacks_dma_buf = true; break;
        case 'p': options.has_peer_memory = true; break;
        case 'i': options.ignores_iova = true; break;
        case 'm': is_mute = true, spared_requests = atoi(optarg); break;
        case 'h': options.has_late_handles = true; break;
        }
    }
    if (option == '?' || optind == argc || options.cards < 1 || options.cards > MAX_CARDS || (unsigned)options.generation > 2) {
        fputs(USAGE, stderr);
        exit(2);
    }
}

/* Any user may open what this makes, as udev's rules allow for real cards. */
static int create_file(const char *path) {
    int file = must(open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0666), path);
    fchmod(file, 0666);
    return file;
}

static void add_card(const char *root, int index) {
    struct card *card = &cards[index];
    card->index = index;
    memcpy(card->gid, (uint8_t[16]){0xfe, 0x80, [15] = index + 1}, 16);

    struct sockaddr_un address = {AF_UNIX};
    snprintf(address.sun_path, sizeof address.sun_path, "%s/dev/infiniband/uverbs%d", root, index);
    card->file = create_file(address.sun_path);
    strcat(address.sun_path, SOCKET_SUFFIX);
    card->listener = must(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0), "socket");
    must(bind(card->listener, (struct sockaddr *)&address, sizeof address), "bind");
    chmod(address.sun_path, 0666);
    must(listen(card->listener, SOMAXCONN), "listen");
    epoll_ctl(epoll, EPOLL_CTL_ADD, card->listener, &(struct epoll_event){EPOLLIN, {.u64 = index}});
}

static void build_host(const char *root) {
    int here = must(open(".", O_PATH | O_CLOEXEC), "the current folder");
    must(chdir(root), root);
    chmod(".", 0755);
    mkdir("dev", 0755);
    mkdir("dev/infiniband", 0755);
    epoll = must(epoll_create1(EPOLL_CLOEXEC), "epoll");
    for (int index = 0; index < options.cards; index++)
        add_card(root, index);
    build_sysfs();

    int file = create_file("panel");
    must(ftruncate(file, sizeof *panel), "the panel");
    panel = mmap(NULL, sizeof *panel, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    panel->is_mute = is_mute;
    panel->spared_requests = spared_requests;
    must(fchdir(here), "the current folder");
}

static void set_variable(const char *name, const char *start, const char *end) {
    char *value;
    must(asprintf(&value, "%s%s", start, end), name);
    setenv(name, value, true);
}

static void start_command(const char *root, char **words) {
    if ((command = must(fork(), "fork")))
        return;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    setenv(ROOT_VARIABLE, root, true);
    set_variable(PANEL_VARIABLE, root, "/panel");
    set_variable("SYSFS_PATH", root, "/sys");
    const char *earlier = getenv("LD_PRELOAD");
    set_variable("LD_PRELOAD", dirname(realpath("/proc/self/exe", NULL)), "/preload.so ");
    set_variable("LD_PRELOAD", getenv("LD_PRELOAD"), earlier ? earlier : "");
    if (counts_doorbells)
        setenv(DOORBELLS_VARIABLE, "yes", true);
    must(execvp(words[0], words), words[0]);
}

static void accept_context(struct card *card) {
    struct context *context = calloc(1, sizeof *context);
    struct ucred peer;
    int socket = must(accept4(card->listener, NULL, NULL, SOCK_CLOEXEC), "accept");
    getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof peer});
    *context = (struct context){card, socket, peer.pid, contexts};
    contexts = context;
    epoll_ctl(epoll, EPOLL_CTL_ADD, socket, &(struct epoll_event){EPOLLIN, {.ptr = context}});
}

static void serve(struct context *context) {
    struct call call;
    union { struct cmsghdr header; char room[CMSG_SPACE(sizeof(int))]; } control;
    struct msghdr message = {.msg_iov = &(struct iovec){&call, sizeof call}, 1, &control, sizeof control};
    if (recvmsg(context->socket, &message, MSG_CMSG_CLOEXEC) != sizeof call) {
        close(context->socket);
        context->socket = -1;
        return;
    }
    int passed = -1;
    if (CMSG_FIRSTHDR(&message))
        memcpy(&passed, CMSG_DATA(&control.header), sizeof passed);
    struct reply reply = {0};
    reply.error = serve_call(context, &call, passed, &reply);
    send(context->socket, &reply, sizeof reply, MSG_NOSIGNAL);
    if (passed >= 0)
        close(passed);
}

/* As in Linux, a context's objects go with the last descriptor or mapping of its device file. */
static void release_closed_contexts(void) {
    for (struct context **link = &contexts, *context; (context = *link);) {
        if (context->socket >= 0 || is_mapped(context)) {
            link = &context->next;
        } else {
            release_objects(context);
            *link = context->next;
            free(context);
        }
    }
}

static void serve_calls(long nanoseconds) {
    struct epoll_event events[64];
    if (nanoseconds && ppoll(&(struct pollfd){epoll, POLLIN}, 1, &(struct timespec){0, nanoseconds}, NULL) < 1)
        return;
    for (int count = epoll_wait(epoll, events, 64, 0); count-- > 0;) {
        if (events[count].data.u64 < MAX_CARDS)
            accept_context(&cards[events[count].data.u64]);
        else
            serve(events[count].data.ptr);
    }
}

static void on_signal(int number) {
    if (number == SIGCHLD)
        has_child_ended = true;
    else if (command)
        kill(command, number);
}

/* Runs until the command has ended, and returns its status as a shell would. */
static int run(void) {
    for (int idle_looks = 0, status;;) {
        if (has_child_ended && waitpid(command, &status, WNOHANG) == command)
            return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
        bool is_busy = false;
        for (int index = 0; index < options.cards; index++)
            is_busy |= run_card(&cards[index]);
        idle_looks = is_busy ? 0 : idle_looks + (idle_looks < LOOKS_UNTIL_IDLE);
        serve_calls(is_busy ? 0 : idle_looks < LOOKS_UNTIL_IDLE ? BUSY_NANOSECONDS : IDLE_NANOSECONDS);
        release_closed_contexts();
    }
}

static void report(void) {
    fputs("fake-efa:", stderr);
#define PRINT(name) fprintf(stderr, " " #name "=%ld", (long)panel->name);
    COUNTERS(PRINT)
    fputs("\n", stderr);
}

static int remove_entry(const char *path, const struct stat *status, int type, struct FTW *place) { return remove(path); }

int main(int argc, char **argv) {
    parse_options(argc, argv);
    srandom(options.seed);
    /* The path of a socket in it must be short. */
    char root[] = "/tmp/fake-efa.XXXXXX";
    must(mkdtemp(root) ? 0 : -1, root);
    build_host(root);

    int handled[] = {SIGCHLD, SIGINT, SIGTERM, SIGHUP};
    for (size_t index = 0; index < sizeof handled / sizeof *handled; index++)
        sigaction(handled[index], &(struct sigaction){.sa_handler = on_signal, .sa_flags = SA_RESTART}, NULL);
    start_command(root, argv + optind);

    struct rlimit descriptors;
    getrlimit(RLIMIT_NOFILE, &descriptors);
    setrlimit(RLIMIT_NOFILE, &(struct rlimit){descriptors.rlim_max, descriptors.rlim_max});
    prctl(PR_SET_TIMERSLACK, 1000);
    int status = run();

    if (reports)
        report();
    nftw(root, remove_entry, 16, FTW_DEPTH | FTW_PHYS);
    return status ? status : misuses > 0;
}
