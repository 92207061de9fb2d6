/* SPDX-License-Identifier: Apache-2.0 */
/* What the driver suite shares: a loaded driver, and short ways to move and compare bytes. */
#ifndef GM_TESTS_CUDA_RIG_H
#define GM_TESTS_CUDA_RIG_H

#include "cuda/emu/control.h"
#include "cuda/gpus.h"
#include "tests/harness.h"

#define KIB ((size_t)1 << 10)
#define MIB ((size_t)1 << 20)
#define COUNT(array) (sizeof(array) / sizeof(*(array)))

#define backend gm_cuda_backend

/* Each case is a process of its own, so there is one of these. */
extern struct rig {
	struct gm_cuda *cuda;
	struct gm_gpu *gpu; /* the first */
	struct gm_emu_control *emu; /* NULL on a real GPU */
} rig;

/** rig_emulator() - skip on a real GPU; otherwise rig.emu is ready, even before a load. */
void rig_emulator(void);

/** rig_load() - load the driver under test: a real one, or the strict emulator with two GPUs. */
void rig_load(struct gm_cuda_config config);

/** rig_unload() - and check that no rule of the driver was broken and nothing is left behind. */
void rig_unload(void);

/** rig_expect_nothing_held() - on the emulator, check that no driver object exists. */
void rig_expect_nothing_held(void);

/** rig_second_gpu() - or skip if there is none. */
struct gm_gpu *rig_second_gpu(void);

/** rig_calls() - how often the emulator has seen @call. */
uint64_t rig_calls(enum gm_emu_call call);

struct gm_memory rig_memory(struct gm_gpu *gpu, size_t size);

/** rig_host() - a mapping of random bytes, different for each @seed, or of zeros for 0. */
struct gm_host rig_host(size_t size, uint64_t seed);
struct gm_host rig_file(size_t size, uint64_t seed);
void rig_host_free(struct gm_host *host);

/** rig_transfer() - between @host and @memory, at the same @offset in both. */
struct gm_transfer rig_transfer(enum gm_transfer_kind kind, const struct gm_memory *memory,
				struct gm_host *host, size_t offset, size_t size);

/** rig_move() - all of @from. */
struct gm_transfer rig_move(const struct gm_memory *to, struct gm_gpu *gpu,
			    const struct gm_memory *from);

/** rig_run() - submit and finish. Return: the first error. */
int rig_run(struct gm_gpu *gpu, struct gm_transfer transfer);

/** rig_copy() - rig_run() for all of @host. */
int rig_copy(struct gm_gpu *gpu, enum gm_transfer_kind kind, const struct gm_memory *memory,
	     struct gm_host *host);

/** rig_expect_holds() - check that @memory begins with the bytes of @host. */
void rig_expect_holds(struct gm_gpu *gpu, const struct gm_memory *memory,
		      const struct gm_host *host);

#endif
