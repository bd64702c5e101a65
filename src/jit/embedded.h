/* The files of kernels/, embedded at build time by cmake/embed.cmake. */
#ifndef FW_JIT_EMBEDDED_H
#define FW_JIT_EMBEDDED_H

typedef struct fw_embedded_file {
    const char *name, *text;
} fw_embedded_file;

enum { FW_MAX_EMBEDDED = 128 };

extern const fw_embedded_file fw_embedded[];
extern const int fw_embedded_count;
extern const char fw_embedded_digest[];

#endif
