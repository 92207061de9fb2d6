/* SPDX-License-Identifier: Apache-2.0 */
/*
 * How processes share the GPUs' capacity. One process, the server, counts the memory that all of
 * them use. Each of the others, its clients, connects for every question and gets one answer.
 *
 * A set of shared GPUs, a "machine", is identified by a random number. Its low half names an
 * abstract socket, which needs no file and ends with the server. Anyone can list that name, so a
 * question must also carry the high half.
 */
#ifndef GM_CUDA_EMU_MACHINE_H
#define GM_CUDA_EMU_MACHINE_H

#include <stdio.h>
#include <sys/socket.h>
#include <sys/un.h>

#include "cuda/emu/emu.h"

enum emu_topic {
	EMU_ASK_ROOM = 1,
	EMU_ASK_PROCESSES,
	EMU_ASK_CHARGE, /* with a sealed memfd: the charge lasts as long as that file */
};

struct emu_question {
	uint64_t machine;
	uint64_t bytes;
	uint32_t topic;
	uint16_t device; /* by index */
	uint8_t context; /* the charge is for a context */
	uint8_t taken; /* the client has the memory already, so it cannot be refused */
};

enum emu_verdict {
	EMU_UNCOUNTED, /* the server does not count this; the client decides by itself */
	EMU_COUNTED,
	EMU_REFUSED,
};

struct emu_answer {
	uint64_t room;
	uint32_t verdict;
	uint32_t count; /* only that many processes are sent */
	nvmlProcessInfo_t processes[EMU_MAX_PROCESSES];
};

static inline size_t emu_answer_size(const struct emu_answer *answer)
{
	return offsetof(struct emu_answer, processes) + answer->count * sizeof(nvmlProcessInfo_t);
}

/** emu_machine_address() - Return: the length of @address. */
static inline socklen_t emu_machine_address(uint64_t machine, struct sockaddr_un *address)
{
	*address = (struct sockaddr_un){ .sun_family = AF_UNIX };
	return offsetof(struct sockaddr_un, sun_path) + 1 +
	       snprintf(address->sun_path + 1, sizeof(address->sun_path) - 1, "gpumem-emu-%08x",
			(uint32_t)machine);
}

/** emu_usage_open() - Return: false and errno on failure. */
bool emu_usage_open(void);
/** emu_usage_answer() - for process @pid, which has sent @fd or -1. May unlock. */
void emu_usage_answer(const struct emu_question *question, pid_t pid, int fd,
		      struct emu_answer *answer);

#endif
