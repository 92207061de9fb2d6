/* SPDX-License-Identifier: Apache-2.0 */
/* What the probe's questions share. Each question runs in a process of its own. */
#ifndef GM_TESTS_CUDA_PROBE_H
#define GM_TESTS_CUDA_PROBE_H

#include <sys/types.h>

#include "cuda/driver.h"

#define MIB ((size_t)1 << 20)
#define PATTERN 0x3f /* repeated, it is also a harmless floating-point number */

/* Make a call that has to succeed, or end this question. */
#define MUST(name, ...) must(#name, cu.name(__VA_ARGS__))

extern struct gm_driver cu;
extern CUdevice device;
extern CUcontext context; /* after enter() */
extern double init_us; /* what loading and starting the driver took in this process */

/** say() - print an answer, as a comment of the costs file. */
void say(const char *format, ...) __attribute__((format(printf, 1, 2)));
const char *code_name(CUresult code);
void must(const char *call, CUresult code);
double microseconds(void);

/** start() - run @question in a child that has started the driver. */
pid_t start(void (*question)(void));

/** ask() - start() and wait. Return: the child's exit status. */
int ask(void (*question)(void));

void enter(void);
void leave(void);
CUmemGenericAllocationHandle create(size_t size);
int export(CUmemGenericAllocationHandle handle);
CUmemGenericAllocationHandle import(int fd);
CUdeviceptr reserve(size_t size);
CUresult grant(CUdeviceptr address, size_t size, CUmemAccess_flags access);
CUdeviceptr map(CUmemGenericAllocationHandle handle, size_t size);

/* The groups of questions. Each returns 0 if all of them were answered. */
int ask_costs(void);
int ask_mappings(void);
int ask_sharing(void);
int ask_captures(void);

#endif
