/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The emulator's counters, and the settings ("knobs") with which tests inject faults and delays.
 * With GPUMEM_EMU_CONTROL=FILE they live in that file, so a test that maps it can watch and steer
 * the emulator in its own process or in another. Processes that share a file add to the same
 * counters. Every field is atomic: read and assign them freely, before or after cuInit(). A file of
 * zeros injects nothing.
 */
#ifndef GM_CUDA_EMU_CONTROL_H
#define GM_CUDA_EMU_CONTROL_H

#include <errno.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "cuda/abi_programs.h"

#define GM_EMU_MAX_DEVICES 64
#define GM_EMU_FOREVER (UINT64_MAX / 2)
#define GM_EMU_KILL ((CUresult)1023) /* as a code to fail with: SIGKILL the caller instead */

typedef _Atomic uint64_t gm_emu_word;

/* clang-format off */
enum gm_emu_call {
	GM_EMU_ANY, /* every driver call but those that only look up a name or the version */
	GM_EMU_COPY, /* copies and fills; they fail when they run, not when submitted */
	GM_EMU_OWN, /* not the emulator's: for points that a test counts in its program */
	GM_EMU_STAND_IN, /* calls that are not emulated, when they write a byte */
#define GM_EMU_CALL(name, parameters) GM_EMU_##name,
	GM_CUDA_FUNCTIONS(GM_EMU_CALL)
	GM_CUDA_PROGRAM_FUNCTIONS(GM_EMU_CALL)
	GM_CUDA_COMPUTE_FUNCTIONS(GM_EMU_CALL)
#undef GM_EMU_CALL
	GM_EMU_CALL_KINDS
};
/* clang-format on */

enum gm_emu_direction {
	GM_EMU_UPLOAD,
	GM_EMU_DOWNLOAD,
	GM_EMU_LOCAL, /* within one device */
	GM_EMU_PEER, /* between two devices; counted for the stream's device */
	GM_EMU_FILL,
	GM_EMU_DIRECTIONS
};

struct gm_emu_calls {
	gm_emu_word count; /* including calls that failed */
	gm_emu_word fail_first, fail_last, fail_code; /* see gm_emu_fail() */
	gm_emu_word latency_ns; /* knob: added to each call; unused for GM_EMU_COPY */
};

struct gm_emu_device {
	/* Counters */
	gm_emu_word copied[GM_EMU_DIRECTIONS]; /* bytes, counted when the copy runs */
	gm_emu_word bytes, peak_bytes; /* device memory; imports do not count */
	gm_emu_word contexts;

	/* Knobs */
	gm_emu_word bandwidth[GM_EMU_DIRECTIONS]; /* bytes a second; 0 is unlimited */
	gm_emu_word sticky; /* a fatal error to inject; it is permanent once seen */
	gm_emu_word foreign_bytes; /* taken by another program */
	gm_emu_word hidden_bytes; /* like foreign_bytes, but reported as free */
	gm_emu_word foreign_pid; /* that program's PID in NVML; it locks an exclusive device */
	gm_emu_word foreign_mps; /* 1: NVML lists that program as a client of MPS */
	gm_emu_word nvml_error; /* a code for NVML to give when it is asked for programs */
};

struct gm_emu_control {
	gm_emu_word injected; /* failures that gm_emu_fail() has caused */
	gm_emu_word violations; /* calls and copies refused for breaking a rule */
	/* That exist now. */
	gm_emu_word handles, reservations, mappings, registrations, streams, events;
	struct gm_emu_calls calls[GM_EMU_CALL_KINDS];
	/* By index, ignoring CUDA_VISIBLE_DEVICES. */
	struct gm_emu_device devices[GM_EMU_MAX_DEVICES];
};

/** gm_emu_control_open() - map @path, creating it if need be. Return: NULL and errno on failure. */
static inline struct gm_emu_control *gm_emu_control_open(const char *path)
{
	const off_t size = sizeof(struct gm_emu_control);
	int fd = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
	void *map = MAP_FAILED;
	struct stat st;

	if (fd < 0)
		return NULL;
	if (fstat(fd, &st) || (st.st_size && st.st_size != size))
		errno = EINVAL;
	else if (st.st_size || !ftruncate(fd, size))
		map = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
	close(fd);
	return map == MAP_FAILED ? NULL : map;
}

static inline void gm_emu_control_close(struct gm_emu_control *control)
{
	munmap(control, sizeof(*control));
}

/**
 * gm_emu_fail_many() - make @times calls fail with @code, starting with the @nth from now.
 * @control: the mapped file
 * @call: which calls to count
 * @nth: 1 is the next
 * @times: up to GM_EMU_FOREVER; 0 cancels the failures set earlier
 * @code: what they return
 *
 * A call that fails has no effect. A GM_EMU_COPY is accepted but not done. If @code is a sticky
 * one, the device is lost when the copy's turn comes. Otherwise the first event recorded after it
 * on its stream reports @code until it is recorded again; with no such event, the next wait for
 * the stream does, once.
 */
static inline void gm_emu_fail_many(struct gm_emu_control *control, enum gm_emu_call call,
				    uint64_t nth, uint64_t times, CUresult code)
{
	struct gm_emu_calls *calls = &control->calls[call];
	uint64_t first = calls->count + nth;

	calls->fail_last = 0;
	calls->fail_code = code;
	calls->fail_first = first;
	calls->fail_last = times ? first + times - 1 : 0;
}

/** gm_emu_fail() - gm_emu_fail_many() for one call. */
static inline void gm_emu_fail(struct gm_emu_control *control, enum gm_emu_call call, uint64_t nth,
			       CUresult code)
{
	gm_emu_fail_many(control, call, nth, 1, code);
}

/** gm_emu_heal() - cancel every failure that is still to come. */
static inline void gm_emu_heal(struct gm_emu_control *control)
{
	for (int call = 0; call < GM_EMU_CALL_KINDS; call++)
		control->calls[call].fail_last = 0;
}

/** gm_emu_set_link() - give every device's link this many bytes a second, each way. */
static inline void gm_emu_set_link(struct gm_emu_control *control, uint64_t bandwidth)
{
	for (int i = 0; i < GM_EMU_MAX_DEVICES; i++) {
		control->devices[i].bandwidth[GM_EMU_UPLOAD] = bandwidth;
		control->devices[i].bandwidth[GM_EMU_DOWNLOAD] = bandwidth;
		control->devices[i].bandwidth[GM_EMU_PEER] = bandwidth;
	}
}

#endif
