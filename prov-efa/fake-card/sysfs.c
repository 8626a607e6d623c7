/*
 * What sysfs says of the cards.
 *
 * Cards 0 and 1 hang on one PCI switch, 2 and 3 on the next, and so on. Each switch has a GPU as
 * well. The switches take turns between two NUMA nodes, of which one has the even cores.
 */
#define _GNU_SOURCE
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "host.h"

enum { CARDS_PER_SWITCH = 2, NODES = 2 };

/* The strings live until the process ends. */
__attribute__((format(printf, 1, 2))) static char *text(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    char *result;
    if (vasprintf(&result, format, arguments) < 0)
        abort();
    va_end(arguments);
    return result;
}

/* The path of `name` in `folder`, once all folders on the way exist. */
static char *make_way(const char *folder, const char *name) {
    char *path = text("%s/%s", folder, name);
    for (char *slash = strchr(path, '/'); slash; slash = strchr(slash + 1, '/'))
        mkdir(text("%.*s", (int)(slash - path), path), 0755);
    return path;
}

static void put_file(const char *folder, const char *name, const char *line) {
    FILE *file = fopen(make_way(folder, name), "w");
    fprintf(file, "%s\n", line);
    fclose(file);
}

static void put_link(const char *folder, const char *name, const char *target) {
    if (symlink(realpath(target, NULL), make_way(folder, name)))
        abort();
}

static char *cores_of(int node) {
    char *list = "";
    for (int core = node; core < sysconf(_SC_NPROCESSORS_CONF); core += NODES)
        list = text("%s%s%d", list, *list ? "," : "", core);
    return list;
}

/* Adds a PCI device behind a switch, and returns its folder. */
static char *add_pci_device(int pci_switch, const char *address, unsigned vendor, unsigned device) {
    int bus = 0x10 * (pci_switch + 1), node = pci_switch % NODES;
    char *folder = text("sys/devices/pci0000:%02x/0000:%02x:00.0/%s", bus - 1, bus - 1, address);
    put_file(folder, "vendor", text("0x%04x", vendor));
    put_file(folder, "device", text("0x%04x", device));
    put_file(folder, "modalias", text("pci:v%08Xd%08Xsv%08Xsd%08Xbc02sc00i00", vendor, device, vendor, device));
    put_file(folder, "numa_node", text("%d", node));
    put_file(folder, "local_cpulist", cores_of(node));
    put_link("sys/bus/pci/devices", address, folder);
    return folder;
}

static void add_card(const struct card *card) {
    int pci_switch = card->index / CARDS_PER_SWITCH;
    char *address = text("0000:%02x:%02x.0", 0x10 * (pci_switch + 1), 0x1b + card->index % CARDS_PER_SWITCH);
    char *pci = add_pci_device(pci_switch, address, 0x1d0f, 0xefa0 + options.generation);
    put_link(pci, "driver", "sys/bus/pci/drivers/efa");

    char *name = text("efa_%d", card->index), *device = text("%s/infiniband/%s", pci, name);
    put_file(device, "node_type", "7: unspecified");
    put_file(device, "node_guid", text("0000:0000:0000:%04x", card->index + 1));
    put_file(device, "ports/1/state", "4: ACTIVE");
    put_file(device, "ports/1/rate", "100 Gb/sec (4X EDR)");
    put_file(device, "ports/1/gids/0", text("fe80:0000:0000:0000:0000:0000:0000:%04x", card->gid[15]));
    put_link(device, "device", pci);
    put_link("sys/class/infiniband", name, device);

    char *verbs_name = text("uverbs%d", card->index), *verbs = text("%s/infiniband_verbs/%s", pci, verbs_name);
    put_file(verbs, "ibdev", name);
    put_file(verbs, "abi_version", "1");
    put_file(verbs, "dev", text("%d:%d", DEVICE_MAJOR, FIRST_DEVICE_MINOR + card->index));
    put_link(verbs, "device", pci);
    put_link("sys/class/infiniband_verbs", verbs_name, verbs);
}

void build_sysfs(void) {
    put_file("sys/class/infiniband_verbs", "abi_version", "6");
    make_way("sys/bus/pci/drivers/efa", "");
    for (int index = 0; index < options.cards; index++)
        add_card(&cards[index]);
    /* The addresses of the stand-in GPUs. */
    for (int gpu = 0; gpu < 2; gpu++)
        add_pci_device(gpu, text("0000:%02x:00.0", 0x1a + 0x80 * gpu), 0x10de, 0x2330);
}
