// A stand-in for libnvidia-ml.so.1, so that NVIDIA's real binding runs. A card is a folder in $FAKE_NVML, named by its
// UUID, with a file for each query. The file holds a number, `error CODE`, or `hang`. With no file, the query is not
// supported. Each line of the file `xids` is an event: its code, and its GPU instance.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { SUCCESS, INVALID_ARGUMENT = 2, NOT_SUPPORTED, NOT_FOUND = 6, TIMEOUT = 10, VERSION_MISMATCH = 25 };
enum { TEMPERATURE_GPU = 0, CLOCK_SM = 1, VOLATILE_ECC = 0, XID_EVENT = 8 };

typedef const char* Device;
typedef struct { unsigned version, sensor; int celsius; } Temperature;
typedef struct { Device device; FILE* xids; } EventSet;
typedef struct { Device device; unsigned long long type, data; unsigned gpu_instance, compute_instance; } Event;

static FILE* open_file(Device device, const char* name) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%s/%s", getenv("FAKE_NVML"), device, name);
    return fopen(path, "r");
}

static int read_text(Device device, const char* name, char* text, int size) {
    for (;; usleep(5000)) {
        FILE* file = open_file(device, name);
        if (!file) return NOT_SUPPORTED;
        text[fread(text, 1, size - 1, file)] = 0;
        fclose(file);
        if (strcmp(text, "hang")) return strncmp(text, "error ", 6) ? SUCCESS : atoi(text + 6);
    }
}

#define ANSWER(device, name, result)                         \
    char text[96];                                           \
    int status = read_text(device, name, text, sizeof text); \
    if (status == SUCCESS) *(result) = atoll(text);          \
    return status

int nvmlInitWithFlags(unsigned flags) { ANSWER(".", "init", &flags); }

int nvmlDeviceGetName(Device device, char* name, unsigned size) { return read_text(device, "name", name, size); }

int nvmlDeviceGetHandleByUUID(const char* uuid, Device* device) {
    FILE* folder = open_file(uuid, ".");
    if (!folder) return NOT_FOUND;
    fclose(folder);
    *device = strdup(uuid);
    return SUCCESS;
}

int nvmlDeviceGetDeviceHandleFromMigDeviceHandle(Device instance, Device* device) {
    char uuid[96];
    return read_text(instance, "parent", uuid, sizeof uuid) ?: nvmlDeviceGetHandleByUUID(uuid, device);
}

int nvmlDeviceGetGpuInstanceId(Device instance, unsigned* id) { ANSWER(instance, "instance", id); }

int nvmlDeviceGetTemperatureV(Device device, Temperature* temperature) {
    if (temperature->version != (1 << 24 | sizeof(Temperature))) return VERSION_MISMATCH;
    if (temperature->sensor != TEMPERATURE_GPU) return INVALID_ARGUMENT;
    ANSWER(device, "temperature", &temperature->celsius);
}

int nvmlDeviceGetTemperature(Device device, unsigned sensor, unsigned* celsius) {
    if (sensor != TEMPERATURE_GPU) return INVALID_ARGUMENT;
    ANSWER(device, "old_temperature", celsius);
}

int nvmlDeviceGetClockInfo(Device device, unsigned type, unsigned* mhz) {
    if (type != CLOCK_SM) return INVALID_ARGUMENT;
    ANSWER(device, "clock", mhz);
}

int nvmlDeviceGetCurrentClocksEventReasons(Device device, unsigned long long* mask) { ANSWER(device, "reasons", mask); }

int nvmlDeviceGetCurrentClocksThrottleReasons(Device device, unsigned long long* mask) {
    ANSWER(device, "old_reasons", mask);
}

int nvmlDeviceGetTotalEccErrors(Device device, unsigned type, unsigned counter, unsigned long long* count) {
    if (type > 1 || counter != VOLATILE_ECC) return INVALID_ARGUMENT;
    ANSWER(device, type ? "uncorrected" : "corrected", count);
}

int nvmlEventSetCreate(EventSet** set) { return *set = calloc(1, sizeof(EventSet)), SUCCESS; }

int nvmlDeviceRegisterEvents(Device device, unsigned long long types, EventSet* set) {
    if (types != XID_EVENT || !(set->xids = open_file(device, "xids"))) return NOT_SUPPORTED;
    set->device = device;
    return fseek(set->xids, 0, SEEK_END);  // Earlier events are not recorded.
}

int nvmlEventSetWait_v2(EventSet* set, Event* event, unsigned milliseconds) {
    *event = (Event){set->device, XID_EVENT};
    for (unsigned waited = 0; waited < milliseconds; waited += 5, usleep(5000)) {
        clearerr(set->xids);
        if (fscanf(set->xids, "%llu %u", &event->data, &event->gpu_instance) == 2) return SUCCESS;
    }
    return TIMEOUT;
}
