/* A stand-in for libnvidia-ml.so.1, with the calls that gresgate makes.
 *
 * Its state is a file beside the library, mapped into every process that uses it. The fake* functions describe the
 * GPUs and inject errors. Handles are small numbers: an index, plus one so that none is null.
 * It must not call sscanf or strtol, whose symbols in a new glibc would keep it out of an older container.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <limits.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { HANGS = -1, OK, UNINITIALIZED, INVALID_ARGUMENT, NOT_SUPPORTED, INSUFFICIENT_SIZE = 7, IN_USE = 19, NO_ROOM = 23 };
enum { GPUS = 8, PROFILES = 17, INSTANCES = 14, FAULTS = 12, NAME = 96 };
enum { MIG_OFF, MIG_ON, MIG_PENDING, MIG_UNSUPPORTED };
enum { AMPERE = 7, HOPPER = 9, RECOVERY_ACTION = 230 };

typedef struct { unsigned start, size; } Placement;
typedef struct { char name[NAME]; unsigned id, compute, size, starts, limit, media, decoders; } Profile;
typedef struct { int exists, has_compute; unsigned profile, start; } Instance;
typedef struct { int mode, busy, activation_error, error, nameless, off_is_pending, moves_to, recovery_action; Instance instances[INSTANCES]; } Gpu;
typedef struct { char function[NAME]; int error; } Fault;
typedef struct {
    char model[NAME];
    unsigned count, minors[GPUS], first_id, decoders, architecture, hides_profiles, switch_microseconds;
    Profile profiles[PROFILES];
    Gpu gpus[GPUS];
    Fault faults[FAULTS];
} State;

typedef struct { unsigned version, id, p2p, compute, limit, sms, copy, decoders, encoders, jpeg, ofa; unsigned long long memory; char name[NAME]; } ProfileInfo;
typedef struct { unsigned version, id, compute, limit, sms, engines[5]; char name[NAME]; } ComputeProfileInfo;
typedef struct { uintptr_t gpu; unsigned id, profile_id; Placement placement; } InstanceInfo;
typedef struct { uintptr_t gpu, instance; unsigned id, profile_id; Placement placement; } ComputeInfo;
typedef struct { char short_id[16]; unsigned domain, bus, device, ids[2]; char id[32]; } PciInfo;
typedef struct { unsigned id, scope; long long timestamp, latency; unsigned type, error; unsigned long long value; } FieldValue;

static int opened;

static State *state(void) {
    static State *mapped;
    if (!mapped) {
        Dl_info library;
        char path[PATH_MAX];
        dladdr(&opened, &library);
        snprintf(path, sizeof path, "%s.state", library.dli_fname);
        int file = open(path, O_RDWR | O_CREAT, 0600);
        if (file < 0 || ftruncate(file, sizeof(State))) abort();
        mapped = mmap(NULL, sizeof(State), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
        close(file);
    }
    return mapped;
}

static Gpu *gpu_at(uintptr_t handle) { return &state()->gpus[handle % 100 - 1]; }
static Instance *instance_at(uintptr_t handle) { return &gpu_at(handle)->instances[handle / 100 - 1]; }
static Profile *profile_of(Instance *instance) { return &state()->profiles[instance->profile]; }
static unsigned slots(Profile *profile, unsigned start) { return ((1u << profile->size) - 1) << start; }

static Profile *profile_by_id(unsigned id) {
    for (Profile *p = state()->profiles; p < state()->profiles + PROFILES; p++)
        if (p->size && p->id == id) return p;
    return NULL;
}

static int injected(const char *function) {
    for (Fault *f = state()->faults; f < state()->faults + FAULTS; f++) {
        while (f->error == HANGS && !strcmp(f->function, function)) usleep(10000);
        if (f->error && !strcmp(f->function, function)) return f->error;
    }
    return OK;
}

#define ENTER() do { int error = opened ? injected(__func__) : UNINITIALIZED; if (error) return error; } while (0)
#define ENTER_GPU(handle) do { ENTER(); if (gpu_at(handle)->error) return gpu_at(handle)->error; } while (0)
#define ENTER_MIG(handle) do { ENTER_GPU(handle); if (gpu_at(handle)->mode != MIG_ON) return NOT_SUPPORTED; } while (0)
#define ENTER_PROFILES(handle) do { ENTER_GPU(handle); if (!lists_profiles(gpu_at(handle))) return NOT_SUPPORTED; } while (0)

static int lists_profiles(Gpu *gpu) {
    return gpu->mode == MIG_ON || (gpu->mode != MIG_UNSUPPORTED && state()->architecture >= HOPPER && !state()->hides_profiles);
}

static void swap_minors(unsigned index, unsigned minor) {
    for (unsigned other = 0; other < GPUS; other++)
        if (state()->minors[other] == minor) state()->minors[other] = state()->minors[index];
    state()->minors[index] = minor;
}

void fakeReset(const char *model, unsigned count, unsigned decoders, int keeps_mig_mode) {
    memset(state(), 0, sizeof(State));
    snprintf(state()->model, NAME, "%s", model);
    state()->count = count;
    /* Minor numbers run against the indices, as they may on a real machine. */
    for (unsigned n = 0; n < GPUS; n++) state()->minors[n] = n < count ? count - 1 - n : n;
    state()->architecture = keeps_mig_mode ? AMPERE : HOPPER;
    state()->decoders = decoders;
}
void fakeProfile(unsigned index, const char *name, unsigned id, unsigned compute, unsigned size, unsigned starts, unsigned limit, unsigned media, unsigned decoders) {
    state()->profiles[index] = (Profile){"", id, compute, size, starts, limit, media, decoders};
    snprintf(state()->profiles[index].name, NAME, "%s", name);
}
void fakeGpu(unsigned index, int mode, int busy) { state()->gpus[index] = (Gpu){mode, busy}; }
void fakeActivation(unsigned index, int error) { state()->gpus[index].activation_error = error; }
void fakeBreak(unsigned index, int error, int nameless) { state()->gpus[index].error = error; state()->gpus[index].nameless = nameless; }
void fakeRecoveryAction(unsigned index, int action) { state()->gpus[index].recovery_action = action; }
void fakeMinor(unsigned index, unsigned minor) { state()->minors[index] = minor; }
void fakeMove(unsigned index, unsigned minor) { state()->gpus[index].moves_to = minor + 1; }
void fakeSwitchTime(unsigned microseconds) { state()->switch_microseconds = microseconds; }
void fakeHideProfiles(void) { state()->hides_profiles = 1; }
int fakeMode(unsigned index) { return state()->gpus[index].mode; }
int fakeOffIsPending(unsigned index) { return state()->gpus[index].off_is_pending; }
unsigned fakeMinorOf(unsigned index) { return state()->minors[index]; }
void fakeCount(unsigned count) { state()->count = count; }
void fakeFault(unsigned slot, const char *function, int error) {
    snprintf(state()->faults[slot].function, NAME, "%s", function);
    state()->faults[slot].error = error;
}
void fakeReboot(void) {
    for (Gpu *gpu = state()->gpus; gpu < state()->gpus + GPUS; gpu++) {
        int is_on = gpu->mode == MIG_PENDING || (gpu->mode == MIG_ON && !gpu->off_is_pending);
        *gpu = (Gpu){is_on && state()->architecture == AMPERE ? MIG_ON : MIG_OFF};
    }
    state()->first_id++;
}
int fakeOpened(void) { return opened; }

const char *nvmlErrorString(int error) { return error == IN_USE ? "In use by another client" : "Insufficient Resources"; }
int nvmlInitWithFlags(unsigned flags) { (void)flags; int error = injected(__func__); opened += !error; return error; }
int nvmlShutdown(void) { ENTER(); opened--; return OK; }
int nvmlDeviceGetCount_v2(unsigned *count) { ENTER(); *count = state()->count; return OK; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, uintptr_t *gpu) { ENTER(); *gpu = index + 1; return gpu_at(*gpu)->nameless ? gpu_at(*gpu)->error : OK; }
int nvmlDeviceGetUUID(uintptr_t gpu, char *uuid, unsigned size) { ENTER(); snprintf(uuid, size, "GPU-%u", (unsigned)gpu); return OK; }
int nvmlDeviceGetName(uintptr_t gpu, char *name, unsigned size) { (void)gpu; ENTER(); snprintf(name, size, "%s", state()->model); return OK; }
int nvmlDeviceGetMinorNumber(uintptr_t gpu, unsigned *minor) { ENTER_GPU(gpu); *minor = state()->minors[gpu - 1]; return OK; }
int nvmlDeviceGetArchitecture(uintptr_t gpu, unsigned *architecture) { ENTER_GPU(gpu); *architecture = state()->architecture; return OK; }
int nvmlDeviceGetGraphicsRunningProcesses_v3(uintptr_t gpu, unsigned *count, void *processes) { (void)processes; ENTER_GPU(gpu); *count = 0; return OK; }

int nvmlDeviceGetPciInfo_v3(uintptr_t gpu, PciInfo *info) {
    ENTER_GPU(gpu);
    *info = (PciInfo){.bus = 0x1A * gpu};
    snprintf(info->id, sizeof info->id, "00000000:%02X:00.0", info->bus);
    return OK;
}

int nvmlDeviceGetComputeRunningProcesses_v3(uintptr_t gpu, unsigned *count, void *processes) {
    ENTER_GPU(gpu);
    *count = gpu_at(gpu)->busy;
    return *count && !processes ? INSUFFICIENT_SIZE : OK;
}

int nvmlDeviceGetFieldValues(uintptr_t gpu, int count, FieldValue *fields) {
    ENTER_GPU(gpu);
    for (FieldValue *field = fields; field < fields + count; field++) {
        field->error = field->id == RECOVERY_ACTION ? OK : NOT_SUPPORTED;
        field->value = gpu_at(gpu)->recovery_action;
    }
    return OK;
}

int nvmlDeviceGetMigMode(uintptr_t gpu, unsigned *current, unsigned *pending) {
    ENTER_GPU(gpu);
    int mode = gpu_at(gpu)->mode;
    *current = mode == MIG_ON;
    *pending = (mode == MIG_ON && !gpu_at(gpu)->off_is_pending) || mode == MIG_PENDING;
    return mode == MIG_UNSUPPORTED ? NOT_SUPPORTED : OK;
}

/* A switch that does not go through stays pending, until the present mode is set again. */
int nvmlDeviceSetMigMode(uintptr_t handle, unsigned on, unsigned *activation) {
    ENTER_GPU(handle);
    Gpu *gpu = gpu_at(handle);
    if (gpu->mode == MIG_UNSUPPORTED) return NOT_SUPPORTED;
    for (unsigned n = 0; n < INSTANCES; n++)
        if (!on && gpu->instances[n].exists) abort(); /* gresgate never turns MIG off under a slice */
    int changes = on != (gpu->mode == MIG_ON);
    if (changes) usleep(state()->switch_microseconds);
    *activation = changes ? gpu->activation_error : OK;
    gpu->off_is_pending = *activation && !on;
    gpu->mode = *activation ? (on ? MIG_PENDING : MIG_ON) : (on ? MIG_ON : MIG_OFF);
    if (changes && !*activation && gpu->moves_to) swap_minors(handle - 1, gpu->moves_to - 1);
    return OK;
}

int nvmlDeviceGetGpuInstanceProfileInfoV(uintptr_t gpu, unsigned index, ProfileInfo *info) {
    ENTER_PROFILES(gpu);
    if (index >= PROFILES) return INVALID_ARGUMENT;
    Profile *p = &state()->profiles[index];
    *info = (ProfileInfo){.id = p->id, .compute = p->compute, .limit = p->limit, .decoders = p->decoders, .ofa = p->media};
    memcpy(info->name, p->name, NAME);
    return p->size ? OK : NOT_SUPPORTED;
}

int nvmlDeviceGetGpuInstancePossiblePlacements_v2(uintptr_t gpu, unsigned id, Placement *placements, unsigned *count) {
    ENTER_PROFILES(gpu);
    Profile *profile = profile_by_id(id);
    if (!profile) return INVALID_ARGUMENT;
    *count = 0;
    for (unsigned start = 0; start < 32; start++) {
        if (!(profile->starts >> start & 1)) continue;
        if (placements) placements[*count] = (Placement){start, profile->size};
        ++*count;
    }
    return OK;
}

int nvmlDeviceCreateGpuInstanceWithPlacement(uintptr_t gpu, unsigned id, const Placement *at, uintptr_t *made) {
    ENTER_MIG(gpu);
    Profile *profile = profile_by_id(id);
    if (!profile || at->size != profile->size || !(profile->starts >> at->start & 1)) return INVALID_ARGUMENT;
    unsigned alike = 0, unused = 0, decoders = profile->decoders;
    for (unsigned n = INSTANCES; n--;) {
        Instance *other = &gpu_at(gpu)->instances[n];
        if (!other->exists) { unused = n; continue; }
        if (slots(profile_of(other), other->start) & slots(profile, at->start)) return NO_ROOM;
        if (profile->media && profile_of(other)->media) return NO_ROOM;
        alike += profile_of(other) == profile;
        decoders += profile_of(other)->decoders;
    }
    if (alike >= profile->limit || decoders > state()->decoders) return NO_ROOM;
    gpu_at(gpu)->instances[unused] = (Instance){1, 0, profile - state()->profiles, at->start};
    *made = (unused + 1) * 100 + gpu;
    return OK;
}

int nvmlDeviceGetGpuInstances(uintptr_t gpu, unsigned id, uintptr_t *found, unsigned *count) {
    ENTER_MIG(gpu);
    *count = 0;
    for (unsigned n = 0; n < INSTANCES; n++) {
        Instance *instance = &gpu_at(gpu)->instances[n];
        if (instance->exists && profile_of(instance)->id == id) found[(*count)++] = (n + 1) * 100 + gpu;
    }
    return OK;
}

int nvmlGpuInstanceGetInfo(uintptr_t handle, InstanceInfo *info) {
    ENTER_MIG(handle);
    Instance *instance = instance_at(handle);
    unsigned id = (handle / 100 + state()->first_id) % 15;
    *info = (InstanceInfo){handle % 100, id, profile_of(instance)->id, {instance->start, profile_of(instance)->size}};
    return OK;
}

int nvmlGpuInstanceDestroy(uintptr_t handle) {
    ENTER_MIG(handle);
    if (instance_at(handle)->has_compute) return IN_USE;
    instance_at(handle)->exists = 0;
    return OK;
}

/* A compute profile's id is its index. The stand-in holds one compute instance, and remembers its width. */
static const unsigned WIDTHS[] = {1, 2, 3, 4, 7, 8, 6};

int nvmlGpuInstanceGetComputeInstanceProfileInfoV(uintptr_t handle, unsigned index, unsigned engines, ComputeProfileInfo *info) {
    ENTER_MIG(handle);
    if (engines || index >= sizeof WIDTHS / sizeof *WIDTHS) return INVALID_ARGUMENT;
    *info = (ComputeProfileInfo){.id = index, .compute = WIDTHS[index], .limit = 1};
    return WIDTHS[index] <= profile_of(instance_at(handle))->compute ? OK : NOT_SUPPORTED;
}

int nvmlGpuInstanceCreateComputeInstance(uintptr_t handle, unsigned id, uintptr_t *made) {
    ENTER_MIG(handle);
    if (WIDTHS[id] != profile_of(instance_at(handle))->compute) abort(); /* a pod is owed its whole slice */
    if (instance_at(handle)->has_compute) return NO_ROOM;
    instance_at(handle)->has_compute = WIDTHS[id];
    *made = handle;
    return OK;
}

int nvmlGpuInstanceGetComputeInstances(uintptr_t handle, unsigned id, uintptr_t *found, unsigned *count) {
    ENTER_MIG(handle);
    *count = (unsigned)instance_at(handle)->has_compute == WIDTHS[id];
    *found = handle;
    return OK;
}

int nvmlComputeInstanceGetInfo_v2(uintptr_t handle, ComputeInfo *info) { ENTER_MIG(handle); *info = (ComputeInfo){.gpu = handle % 100, .instance = handle}; return OK; }
int nvmlComputeInstanceDestroy(uintptr_t handle) { ENTER_MIG(handle); instance_at(handle)->has_compute = 0; return OK; }
