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

API Status hipInit(unsigned flags) { return flags ? INVALID_VALUE : SUCCESS; }
API Status hipRuntimeGetVersion(int* version) { return *version = 70000000, SUCCESS; }
API Status hipGetDeviceCount(int* count) { return *count = !card().target.empty(), SUCCESS; }
API Status hipSetDevice(int device) { return device ? INVALID_DEVICE : SUCCESS; }
API Status hipDeviceGetPCIBusId(char* id, int size, int) { return snprintf(id, size, "ffff:ff:1f.0"), SUCCESS; }

API const char* hipGetErrorString(Status status) {
  switch (status) {
    case OUT_OF_MEMORY: return "out of memory";
    case ILLEGAL_ADDRESS: return "an illegal memory access was encountered";
    case LAUNCH_FAILURE: return "unspecified launch failure";
    default: return "the stand-in refused the call";
  }
}

API Status hipGetDevicePropertiesR0600(char* properties, int) {
  memset(properties, 0, PROPERTIES_BYTES);
  strcpy(properties, "Stand-in HIP runtime on the CPU");
  strcpy(properties + ARCH_NAME_AT, (card().target + (card().wave() == 64 ? ":sramecc+:xnack-" : "")).c_str());
  return SUCCESS;
}

API Status hipDeviceGetAttribute(int* value, int attribute, int) {
  switch (attribute) {
    case INTEGRATED: return *value = card().integrated, SUCCESS;
    // On RDNA, HIP counts pairs of compute units.
    case PROCESSORS: return *value = card().compute_units * card().wave() / 64, SUCCESS;
    case SHARED_PER_BLOCK: return *value = SHARED_BYTES, SUCCESS;
    case WAVE: return *value = card().wave(), SUCCESS;
    default: return INVALID_VALUE;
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
