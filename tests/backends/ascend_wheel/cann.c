/* The few CANN calls that must do something for torch_npu to run without a card. Device memory is host memory and
 * every stream is synchronous. The other symbols that the wheel binds are generated, and return 0.
 *
 * Settings are read at each call, so that a forked process can describe a machine of its own:
 *   STANDIN_CHIP, STANDIN_CARDS, STANDIN_MEMORY (bytes a card), STANDIN_CANN (version), STANDIN_BUSY (a card's id).
 */
#include <ctype.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { OK = 0, BAD_DEVICE = 107001, NO_CONTEXT = 107002, NO_MEMORY = 207001, NO_DEVICE = 207004, BUSY = 507033 };
enum { MAX_CARDS = 64, ALIGNMENT = 512 };

static int initialised, has_default_device;
static uint64_t opened;
static size_t used[MAX_CARDS];
static char contexts[MAX_CARDS];
static __thread int current = -1;

static const char *setting(const char *name, const char *otherwise) {
    const char *value = getenv(name);
    return value ? value : otherwise;
}

static const char *cann_version(void) { return setting("STANDIN_CANN", "9.1.0"); }
static int cards(void) { return atoi(setting("STANDIN_CARDS", "8")); }
static size_t capacity(void) { return strtoull(setting("STANDIN_MEMORY", "68719476736"), NULL, 10); }

/* Fills in the ids behind the mask. Reading ends at a stray character or an absent card; disorder hides them all. */
static int visible(int *ids) {
    const char *mask = getenv("ASCEND_RT_VISIBLE_DEVICES");
    int count = 0;
    if (!mask) {
        for (; count < cards(); count++) ids[count] = count;
        return count;
    }
    while (isdigit((unsigned char)*mask)) {
        char *end;
        long id = strtol(mask, &end, 10);
        if (id >= cards()) break;
        if (count && id <= ids[count - 1]) return 0;
        ids[count++] = (int)id;
        if (*end != ',') break;
        mask = end + 1;
    }
    return count;
}

/* For the tests: what this process has taken. */
int standin_initialised(void) { return initialised; }
uint64_t standin_opened(void) { return opened; }

/* The driver knows nothing of the mask. */
int drvGetDevNum(int *count) { return *count = cards(), OK; }

int aclrtGetDeviceCount(uint32_t *count) {
    int ids[MAX_CARDS];
    return *count = visible(ids), OK;
}

int aclInit(const char *configuration) {
    int ids[MAX_CARDS];
    if (!visible(ids)) return NO_DEVICE;
    /* From 8.3, torch_npu's configuration gives device 0 to a thread that chose none. It looks for that file beside
     * torch, and this wheel is kept apart, so go by the version instead. */
    has_default_device = strtod(cann_version(), NULL) >= 8.3;
    return initialised = 1, OK;
}

int aclsysGetCANNVersion(int package, char *version) { return strcpy(version, cann_version()), OK; }
const char *aclrtGetSocName(void) { return setting("STANDIN_CHIP", "Ascend910B3"); }
const char *aclGetRecentErrMsg(void) { return ""; }

int aclrtSetDevice(int device) {
    int ids[MAX_CARDS];
    if (device < 0 || device >= visible(ids)) return BAD_DEVICE;
    if (ids[device] == atoi(setting("STANDIN_BUSY", "-1"))) return BUSY;
    opened |= UINT64_C(1) << ids[device];
    return current = device, OK;
}

static int need_device(void) { return current >= 0 ? OK : has_default_device ? aclrtSetDevice(0) : NO_CONTEXT; }

int aclrtGetDevice(int *device) {
    if (current < 0 && !has_default_device) return NO_CONTEXT;
    return *device = current < 0 ? 0 : current, OK;
}

int aclrtGetCurrentContext(char **context) {
    int error = need_device();
    return error ? error : (*context = contexts + current, OK);
}

int aclrtSetCurrentContext(char *context) { return context ? (current = context - contexts, OK) : NO_CONTEXT; }

int aclrtGetMemInfo(int kind, size_t *available, size_t *total) {
    int error = need_device();
    return error ? error : (*total = capacity(), *available = *total - used[current], OK);
}

struct block {
    size_t size;
    int device;
};

int aclrtMalloc(void **pointer, size_t size, int policy) {
    int error = need_device();
    void *start;
    if (error) return error;
    if (size > capacity() - used[current] || posix_memalign(&start, ALIGNMENT, size + ALIGNMENT)) return NO_MEMORY;
    *(struct block *)start = (struct block){size, current};
    used[current] += size;
    return *pointer = (char *)start + ALIGNMENT, OK;
}

int aclrtFree(void *pointer) {
    struct block *block = (struct block *)((char *)pointer - ALIGNMENT);
    used[block->device] -= block->size;
    return free(block), OK;
}

int aclrtMallocAlign32(void **pointer, size_t size, int policy) { return aclrtMalloc(pointer, size, policy); }
int aclrtMallocHost(void **pointer, size_t size) { return posix_memalign(pointer, ALIGNMENT, size) ? NO_MEMORY : OK; }
int aclrtFreeHost(void *pointer) { return free(pointer), OK; }
int aclrtMemcpy(void *to, size_t room, const void *from, size_t size, int kind) { return memmove(to, from, size), OK; }

int aclrtMemcpyAsync(void *to, size_t room, const void *from, size_t size, int kind, void *stream) {
    return aclrtMemcpy(to, room, from, size, kind);
}

/* Streams and events only have to differ from each other. */
static int new_handle(void **handle) { return *handle = malloc(1), need_device(); }
int aclrtCreateStream(void **stream) { return new_handle(stream); }
int aclrtCreateStreamWithConfig(void **stream, uint32_t priority, uint32_t flags) { return new_handle(stream); }
int aclrtCreateEventWithFlag(void **event, uint32_t flags) { return new_handle(event); }
int aclrtCreateEventExWithFlag(void **event, uint32_t flags) { return new_handle(event); }
int aclrtQueryEventStatus(void *event, int *complete) { return *complete = 1, OK; }

int aclrtGetSysParamOpt(int option, int64_t *value) { return *value = 0, OK; }
