#include "jit/library.h"

#include <dlfcn.h>
#include <string.h>

static bool bind(void *library, const fw_symbol *symbols, int count) {
    for (int i = 0; i < count; i++) {
        void *address = dlsym(library, symbols[i].name);
        if (!address)
            return false;
        memcpy(symbols[i].function_pointer, &address, sizeof address);
    }
    return true;
}

bool fw_open_library(const char *const *names, int name_count, const fw_symbol *symbols,
                     int symbol_count) {
    const int modes[] = {RTLD_NOW | RTLD_NOLOAD, RTLD_NOW};
    for (size_t mode = 0; mode < sizeof modes / sizeof *modes; mode++)
        for (int i = 0; i < name_count; i++) {
            void *library = names[i] ? dlopen(names[i], modes[mode]) : NULL;
            if (library && bind(library, symbols, symbol_count))
                return true;
            if (library)
                dlclose(library);
        }
    return false;
}
