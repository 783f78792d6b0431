// The calls of AMD's code object manager that list the targets which its compiler knows.
#include "card.h"

#define ISA "amdgcn-amd-amdhsa--"
static const char* const NAMES[] = {ISA "gfx942", ISA "gfx1030", ISA "gfx1100", ISA "gfx1151", ISA "gfx1201"};

API int amd_comgr_get_isa_count(size_t* count) {
    *count = std::size(NAMES);
    return 0;
}

API int amd_comgr_get_isa_name(size_t index, const char** name) {
    *name = NAMES[index];
    return 0;
}
