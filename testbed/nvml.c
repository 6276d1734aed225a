/* A stand-in for libnvidia-ml.so.1, with the calls that raywatch makes. nvml.py compiles and controls it.
 *
 * Every call reads CONTROL afresh: lines of "gpu name value", where gpu -1 is the driver itself.
 * XIDS grows by one line of "gpu xid" for each event. The structures follow NVIDIA's nvml.h.
 */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { SUCCESS = 0, INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, TIMEOUT = 10 };
enum { DRIVER = -1, XID_EVENT = 8, ANY_TENSOR_UTIL = 5, UNCORRECTED = 1, VOLATILE = 0, RECOVERY_ACTION = 230 };

typedef void *Device; /* The GPU's index plus one, so that it is never null. */
typedef unsigned long long u64;
typedef struct { unsigned gpu, memory; } Rates;
typedef struct { u64 total, free, used; } Memory;
typedef struct { unsigned id, scope; long long timestamp, latency; int type, result; union { u64 wide; unsigned value; }; } Field;
typedef struct { long offset; u64 gpus; } EventSet;
typedef struct { Device device; u64 type, data; unsigned gpu_instance, compute_instance; } Event;
typedef struct { unsigned version, supported; } GpmSupport;
typedef struct { int gpu; u64 serial; } GpmSample;
typedef struct { unsigned id; int result; double value; char *names[3]; } GpmMetric;
typedef struct { unsigned version, count; GpmSample *older, *newer; GpmMetric metrics[]; } GpmQuery;

static int index_of(Device device) { return (int)(intptr_t)device - 1; }

static int look_up(int gpu, const char *name, double *value) {
    FILE *file = fopen(CONTROL, "r");
    char line_name[64];
    int line_gpu, found = 0;
    double line_value;
    while (file && !found && fscanf(file, "%d %63s %lf", &line_gpu, line_name, &line_value) == 3)
        if ((found = line_gpu == gpu && !strcmp(line_name, name))) *value = line_value;
    if (file) fclose(file);
    return found;
}

static int reading(int gpu, const char *name, double *value) {
    double setting;
    while (look_up(gpu, "blocked", &setting) && setting) usleep(10000);
    if (look_up(gpu, "error", &setting) && setting) return (int)setting;
    return look_up(gpu, name, value) ? SUCCESS : NOT_SUPPORTED;
}

/* Stores a reading, or returns its error from the calling function. */
#define READ(gpu, name, target) do { \
    double value; \
    int result = reading(gpu, name, &value); \
    if (result) return result; \
    target = value; \
} while (0)

const char *nvmlErrorString(int result) { return "an error of the stand-in"; }
int nvmlDeviceGetCount_v2(unsigned *count) { READ(DRIVER, "count", *count); return SUCCESS; }
int nvmlInitWithFlags(unsigned flags) { unsigned count; return nvmlDeviceGetCount_v2(&count); }
int nvmlShutdown(void) { return SUCCESS; }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Device *device) {
    double unused;
    int result = reading(index, "", &unused);
    if (result != NOT_SUPPORTED) return result;
    *device = (Device)(intptr_t)(index + 1);
    return SUCCESS;
}

int nvmlDeviceGetUUID(Device device, char *text, unsigned size) {
    snprintf(text, size, "GPU-%08x-0000-0000-0000-000000000000", index_of(device));
    return SUCCESS;
}

int nvmlDeviceGetName(Device device, char *text, unsigned size) {
    snprintf(text, size, "Stand-in GPU");
    return SUCCESS;
}

int nvmlDeviceGetUtilizationRates(Device device, Rates *rates) {
    READ(index_of(device), "utilization", rates->gpu);
    READ(index_of(device), "memory_utilization", rates->memory);
    return SUCCESS;
}

int nvmlDeviceGetMemoryInfo(Device device, Memory *memory) {
    READ(index_of(device), "memory_total", memory->total);
    READ(index_of(device), "memory_used", memory->used);
    memory->free = memory->total - memory->used;
    return SUCCESS;
}

int nvmlDeviceGetPowerUsage(Device device, unsigned *mw) { READ(index_of(device), "power_mw", *mw); return SUCCESS; }

int nvmlDeviceGetEnforcedPowerLimit(Device device, unsigned *mw) {
    READ(index_of(device), "power_limit_mw", *mw);
    return SUCCESS;
}

int nvmlDeviceGetCurrentClocksThrottleReasons(Device device, u64 *bits) {
    READ(index_of(device), "throttling", *bits);
    return SUCCESS;
}

#ifndef OLD_DRIVER
int nvmlDeviceGetCurrentClocksEventReasons(Device device, u64 *bits) {
    return nvmlDeviceGetCurrentClocksThrottleReasons(device, bits);
}

int nvmlGpmQueryDeviceSupport(Device device, GpmSupport *support) {
    double unused;
    support->supported = look_up(index_of(device), "tensor_activity", &unused);
    return SUCCESS;
}

int nvmlGpmSampleAlloc(GpmSample **sample) { *sample = calloc(1, sizeof **sample); return SUCCESS; }

int nvmlGpmSampleGet(Device device, GpmSample *sample) {
    static u64 serial;
    double unused;
    *sample = (GpmSample){index_of(device), ++serial};
    return reading(sample->gpu, "tensor_activity", &unused);
}

int nvmlGpmMetricsGet(GpmQuery *query) {
    if (!query->version || !query->older->serial || query->older->serial >= query->newer->serial)
        return INVALID_ARGUMENT;
    for (GpmMetric *metric = query->metrics; metric < query->metrics + query->count; metric++) {
        const char *name = metric->id == ANY_TENSOR_UTIL ? "tensor_activity" : "";
        metric->result = reading(query->newer->gpu, name, &metric->value);
    }
    return SUCCESS;
}
#endif

int nvmlDeviceGetTotalEccErrors(Device device, int type, int counter, u64 *count) {
    READ(index_of(device), type == UNCORRECTED && counter == VOLATILE ? "ecc_errors" : "", *count);
    return SUCCESS;
}

int nvmlDeviceGetRemappedRows(Device device, unsigned *corrected, unsigned *uncorrected, unsigned *pending,
                              unsigned *failed) {
    *corrected = *uncorrected = 0;
    READ(index_of(device), "remap_pending", *pending);
    READ(index_of(device), "remap_failed", *failed);
    return SUCCESS;
}

int nvmlDeviceGetFieldValues(Device device, int count, Field *fields) {
    for (Field *field = fields; field < fields + count; field++) {
        double value = 1; /* A field's value means nothing unless its result is SUCCESS. */
        field->result = reading(index_of(device), field->id == RECOVERY_ACTION ? "recovery_action" : "", &value);
        field->value = value;
    }
    return SUCCESS;
}

/* As with the real driver, events from before the set was made are lost. */
int nvmlEventSetCreate(EventSet **set) {
    FILE *file = fopen(XIDS, "r");
    if (!file) return NOT_SUPPORTED;
    fseek(file, 0, SEEK_END);
    *set = calloc(1, sizeof **set);
    (*set)->offset = ftell(file);
    fclose(file);
    return SUCCESS;
}

int nvmlDeviceRegisterEvents(Device device, u64 types, EventSet *set) {
    if (types & XID_EVENT) set->gpus |= 1ULL << index_of(device);
    return SUCCESS;
}

int nvmlEventSetWait_v2(EventSet *set, Event *event, unsigned timeout_ms) {
    for (unsigned waited_ms = 0; waited_ms <= timeout_ms; waited_ms += 20) {
        FILE *file = fopen(XIDS, "r");
        int gpu, xid, found = 0;
        if (!file) return NOT_SUPPORTED;
        fseek(file, set->offset, SEEK_SET);
        while (!found && fscanf(file, "%d %d", &gpu, &xid) == 2) {
            set->offset = ftell(file);
            found = set->gpus >> gpu & 1;
        }
        fclose(file);
        if (found) {
            *event = (Event){(Device)(intptr_t)(gpu + 1), XID_EVENT, xid};
            return SUCCESS;
        }
        usleep(20000);
    }
    return TIMEOUT;
}
