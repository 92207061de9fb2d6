// SPDX-License-Identifier: Apache-2.0
/*
 * Other libraries that make memory unfit to swap. A collective waits for its peers, so draining one
 * rank of an NCCL job can deadlock. Frameworks load NCCL whether or not they use it, so what counts
 * is that a communicator is made. A network card reaches registered memory at any time.
 */
#include "preload/heap.h"

#define NCCL_UNHANDLED_CUDA_ERROR 1
#define NCCL_SYSTEM_ERROR 2

#define NCCL(name)                                                                             \
	GM_EXPORT int name(GM_ANY);                                                            \
	int name(GM_ANY)                                                                       \
	{                                                                                      \
		int (*real)(GM_ANY) = gm_lookup_foreign(#name, __builtin_return_address(0));   \
                                                                                               \
		if (!real)                                                                     \
			return NCCL_SYSTEM_ERROR;                                              \
		return gm_file_hold_all("the program uses NCCL") ? NCCL_UNHANDLED_CUDA_ERROR : \
								   real(GM_PASS_ANY);          \
	}

NCCL(ncclCommInitAll)
NCCL(ncclCommInitRank)
NCCL(ncclCommInitRankConfig)
NCCL(ncclCommInitRankScalable)

static bool may_register(const void *real, uintptr_t address, size_t size)
{
	if (real && (!gm_run.swappable || !gm_range_hold(address, size, GM_RDMA)))
		return true;
	errno = real ? ENOMEM : ENOSYS;
	return false;
}

/* The second and third arguments of each are the address and the size. */
#define VERBS(name)                                                                              \
	GM_EXPORT void *name(GM_WORDS);                                                          \
	void *name(GM_WORDS)                                                                     \
	{                                                                                        \
		void *(*real)(GM_WORDS) = gm_lookup_foreign(#name, __builtin_return_address(0)); \
                                                                                                 \
		return may_register(real, a1, a2) ? real(GM_PASS_WORDS) : NULL;                  \
	}

VERBS(ibv_reg_mr)
VERBS(ibv_reg_mr_iova)
VERBS(ibv_reg_mr_iova2)
