// The calls that describe the card and load modules.
#include <unistd.h>

#include <cstdarg>
#include <cstring>

#include "runtime.h"

void log_call(const char* format, ...) {
    if (!card().logs) return;
    char line[256];
    va_list values;
    va_start(values, format);
    vsnprintf(line, sizeof line, format, values);
    va_end(values);
    std::ofstream(card().folder / "calls.log", std::ios::app) << line << '\n';
}

// HIP 7.0.0.
constexpr int RUNTIME_VERSION = 70000000;

API Status hipInit(unsigned flags) {
    return flags ? INVALID_VALUE : SUCCESS;
}

API Status hipRuntimeGetVersion(int* version) {
    *version = RUNTIME_VERSION;
    return SUCCESS;
}

API Status hipGetDeviceCount(int* count) {
    *count = card().target.empty() ? 0 : 1;
    return SUCCESS;
}

API Status hipSetDevice(int device) {
    return device ? INVALID_DEVICE : SUCCESS;
}

API Status hipDeviceGetPCIBusId(char* id, int size, int) {
    snprintf(id, size, "ffff:ff:1f.0");
    return SUCCESS;
}

API const char* hipGetErrorString(Status status) {
    switch (status) {
        case OUT_OF_MEMORY:
            return "out of memory";
        case ILLEGAL_ADDRESS:
            return "an illegal memory access was encountered";
        case LAUNCH_FAILURE:
            return "unspecified launch failure";
        default:
            return "the stand-in refused the call";
    }
}

API Status hipGetDevicePropertiesR0600(char* properties, int) {
    memset(properties, 0, PROPERTIES_BYTES);
    strcpy(properties, "Stand-in HIP runtime on the CPU");
    // A real gfx9 card names these features after its processor.
    const char* features = card().wave_size() == 64 ? ":sramecc+:xnack-" : "";
    strcpy(properties + ARCH_NAME_AT, (card().target + features).c_str());
    return SUCCESS;
}

API Status hipDeviceGetAttribute(int* value, int attribute, int) {
    switch (attribute) {
        case INTEGRATED:
            *value = card().integrated;
            return SUCCESS;
        case PROCESSORS:
            // On RDNA, HIP counts pairs of compute units.
            *value = card().compute_units * card().wave_size() / 64;
            return SUCCESS;
        case SHARED_PER_BLOCK:
            *value = SHARED_BYTES;
            return SUCCESS;
        case WAVE_SIZE:
            *value = card().wave_size();
            return SUCCESS;
        default:
            return INVALID_VALUE;
    }
}

API Status hipModuleLoadData(Module** module, const CodeHeader* header) {
    if (card().target != header->target) return NO_BINARY_FOR_GPU;
    std::string path = card().folder / "module-XXXXXX";
    const int file = mkstemp(path.data());
    const bool written = write(file, header + 1, header->bytes) == ssize_t(header->bytes);
    close(file);
    void* library = written ? dlopen(path.c_str(), RTLD_NOW) : nullptr;
    unlink(path.c_str());
    if (!library) return INVALID_IMAGE;
    *module = new Module{library, (stand_in::Context*)dlsym(library, "context"), {}};
    return SUCCESS;
}

API Status hipModuleGetFunction(Function** function, Module* module, const char* name) {
    const void* entry = dlsym(module->library, (std::string("entry_") + name).c_str());
    if (!entry) return NOT_FOUND;
    *function = new Function{module, (const stand_in::Entry*)entry, name};
    return SUCCESS;
}

API Status hipModuleUnload(Module* module) {
    dlclose(module->library);
    delete module;
    return SUCCESS;
}
