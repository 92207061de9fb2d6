// SPDX-License-Identifier: Apache-2.0
/*
 * Ask a driver what its documentation leaves open, and print the answers. Where a GPU answers
 * otherwise than the strict emulator, the emulator is what needs correcting.
 *
 *	probe [LIBRARY]
 *
 * The output is a file for the mount option emu_costs=: costs are "name value" lines, and the other
 * answers are comments. A process cannot use CUDA after a fork, so this one never does.
 */
#include "tests/cuda/probe.h"

#include <err.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/clock.h"

#define EXIT_SKIP 4
#define QUESTION_SECONDS 30 /* well within the step's time, so that the others are still asked */

struct gm_driver cu;
CUdevice device;
CUcontext context;
double init_us;

static const char *library = GM_DRIVER_NAME;

static const CUmemAllocationProp exportable = {
	.type = CU_MEM_ALLOCATION_TYPE_PINNED,
	.requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
	.location = { CU_MEM_LOCATION_TYPE_DEVICE, 0 },
};

void say(const char *format, ...)
{
	va_list arguments;

	fputs("# ", stdout);
	va_start(arguments, format);
	vprintf(format, arguments);
	va_end(arguments);
	putchar('\n');
}

const char *code_name(CUresult code)
{
	const char *name;

	return cu.cuGetErrorName(code, &name) ? "an unknown error" : name;
}

void must(const char *call, CUresult code)
{
	if (!code)
		return;
	say("FAILED: %s gave %s (%d)", call, code_name(code), code);
	_exit(EXIT_FAILURE);
}

double microseconds(void)
{
	return gm_now() * 1e6;
}

pid_t start(void (*question)(void))
{
	double began = microseconds();
	pid_t child = fork();
	char why[256];

	if (child < 0)
		err(EXIT_FAILURE, "fork");
	if (child)
		return child;

	alarm(QUESTION_SECONDS * strtoul(getenv("GPUMEM_TEST_TIME_SCALE") ?: "1", NULL, 10));
	if (gm_driver_open(&cu, library, why, sizeof(why)))
		errx(EXIT_SKIP, "no GPU: %s", why);
	if (cu.cuInit(0))
		errx(EXIT_SKIP, "no GPU: cuInit fails");
	init_us = microseconds() - began;
	MUST(cuDeviceGet, &device, 0);
	question();
	_exit(EXIT_SUCCESS); /* which frees whatever the question left */
}

int ask(void (*question)(void))
{
	int status;

	if (waitpid(start(question), &status, 0) < 0)
		err(EXIT_FAILURE, "waitpid");
	if (WIFEXITED(status))
		return WEXITSTATUS(status);
	say("FAILED: a question ended with signal %d", WTERMSIG(status));
	return EXIT_FAILURE;
}

void enter(void)
{
	MUST(cuDevicePrimaryCtxRetain, &context, device);
	MUST(cuCtxSetCurrent, context);
}

void leave(void)
{
	MUST(cuCtxSetCurrent, NULL);
	MUST(cuDevicePrimaryCtxRelease_v2, device);
}

CUmemGenericAllocationHandle create(size_t size)
{
	CUmemGenericAllocationHandle handle;

	MUST(cuMemCreate, &handle, size, &exportable, 0);
	return handle;
}

int export(CUmemGenericAllocationHandle handle)
{
	int fd;

	MUST(cuMemExportToShareableHandle, &fd, handle, exportable.requestedHandleTypes, 0);
	return fd;
}

CUmemGenericAllocationHandle import(int fd)
{
	CUmemGenericAllocationHandle handle;

	MUST(cuMemImportFromShareableHandle, &handle, (void *)(intptr_t)fd,
	     exportable.requestedHandleTypes);
	return handle;
}

CUdeviceptr reserve(size_t size)
{
	CUdeviceptr address;

	MUST(cuMemAddressReserve, &address, size, 0, 0, 0);
	return address;
}

CUresult grant(CUdeviceptr address, size_t size, CUmemAccess_flags access)
{
	return cu.cuMemSetAccess(address, size, &(CUmemAccessDesc){ exportable.location, access },
				 1);
}

CUdeviceptr map(CUmemGenericAllocationHandle handle, size_t size)
{
	CUdeviceptr address = reserve(size);

	MUST(cuMemMap, address, size, 0, handle, 0);
	must("cuMemSetAccess", grant(address, size, CU_MEM_ACCESS_FLAGS_PROT_READWRITE));
	return address;
}

static void identify(void)
{
	char name[128];
	int version;

	MUST(cuDeviceGetName, name, sizeof(name), device);
	MUST(cuDriverGetVersion, &version);
	say("device: %s, driver API %d%s", name, version,
	    cu.emu_host_pointers ? " (emulated: these answers say nothing of hardware)" : "");
}

int main(int argc, char **argv)
{
	int status;

	if (argc > 2)
		errx(2, "usage: probe [LIBRARY]");
	if (argc == 2)
		library = argv[1];
	setlinebuf(stdout);

	status = ask(identify);
	if (status)
		return status;
	/* One question that fails should not cost the answers to the others. */
	status |= ask_sharing();
	status |= ask_costs();
	status |= ask_mappings();
	status |= ask_captures();
	return status ? EXIT_FAILURE : EXIT_SUCCESS;
}
