// SPDX-License-Identifier: Apache-2.0
/* Stand-ins for NCCL and libibverbs, which show that their arguments arrived, and callers of them.
 */
#include <stddef.h>
#include <stdint.h>

struct unique_id {
	char bytes[128];
};

int ncclCommInitRank(long *comm, int ranks, struct unique_id id, int rank);
void *ibv_reg_mr(void *domain, void *address, size_t size, int access);
long call_nccl(void);

int ncclCommInitRank(long *comm, int ranks, struct unique_id id, int rank)
{
	*comm = 1000 * ranks + 100 * id.bytes[0] + 10 * id.bytes[127] + rank;
	return 0;
}

void *ibv_reg_mr(void *domain, void *address, size_t size, int access)
{
	return (char *)domain + (address ? size + access : 0);
}

/* Through the dynamic linker, as a framework calls it. Return: 4321 if all went well. */
long call_nccl(void)
{
	int (*volatile init)(long *, int, struct unique_id, int) = ncclCommInitRank;
	long comm = 0;

	return init(&comm, 4, (struct unique_id){ { [0] = 3, [127] = 2 } }, 1) ?: comm;
}
