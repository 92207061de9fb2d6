// SPDX-License-Identifier: Apache-2.0
/* What may be mapped, and who can work with a mapping that is read-only. */
#include <dlfcn.h>
#include <string.h>

#include "tests/cuda/probe.h"

#define SIZE (8 * MIB)
#define SIDE 2048 /* of a square matrix of bfloat16 that fills SIZE */

/* Declare a pointer to a function that the product never calls, and look it up. */
#define FIND(library, name, ...) int (*name)(__VA_ARGS__) = (library) ? dlsym(library, #name) : NULL

/* Loads 256 bytes through a tensor map, with the tensor memory accelerator, and stores four. */
static const char tma_kernel[] =
	".version 8.0\n.target sm_90\n.address_size 64\n"
	".entry load(.param .align 64 .b8 map[128], .param .u64 out) {\n"
	"  .reg .b64 from, to, state; .reg .b32 zero, word; .reg .pred done;\n"
	"  .shared .align 128 .b8 tile[256]; .shared .align 8 .b64 arrived;\n"
	"  mov.b64 from, map; cvta.param.u64 from, from; mov.b32 zero, 0;\n"
	"  mbarrier.init.shared.b64 [arrived], 1; fence.proxy.async;\n"
	"  mbarrier.arrive.expect_tx.shared.b64 state, [arrived], 256;\n"
	"  cp.async.bulk.tensor.1d.shared::cluster.global.mbarrier::complete_tx::bytes\n"
	"    [tile], [from, {zero}], [arrived];\n"
	"again: mbarrier.try_wait.parity.shared.b64 done, [arrived], 0; @!done bra again;\n"
	"  ld.shared.u32 word, [tile]; ld.param.u64 to, [out]; st.global.u32 [to], word;\n"
	"}\n";

static void try_map(const char *question, size_t offset)
{
	CUresult code = cu.cuMemMap(reserve(SIZE), SIZE / 2, offset, create(SIZE), 0);

	say("%s: %s", question, code_name(code));
}

static CUdeviceptr filled(CUmemAccess_flags access)
{
	CUdeviceptr address = map(create(SIZE), SIZE);

	MUST(cuMemsetD8_v2, address, PATTERN, SIZE);
	MUST(cuCtxSynchronize);
	must("cuMemSetAccess", grant(address, SIZE, access));
	return address;
}

static uint32_t first_word(CUdeviceptr address)
{
	uint32_t word;

	MUST(cuCtxSynchronize);
	MUST(cuMemcpyDtoH_v2, &word, address, sizeof(word));
	return word;
}

static void try_cublas(CUdeviceptr read_only)
{
	enum {
		BFLOAT16 = 14,
		COMPUTE_FLOAT32 = 68,
		ANY_ALGORITHM = -1
	};
	void *library = dlopen("libcublas.so.13", RTLD_NOW) ?: dlopen("libcublas.so.12", RTLD_NOW);
	FIND(library, cublasCreate_v2, void **);
	FIND(library, cublasGemmEx, void *, int, int, int, int, int, const float *, CUdeviceptr,
	     int, int, CUdeviceptr, int, int, const float *, CUdeviceptr, int, int, int, int);
	const CUdeviceptr inputs[] = { filled(CU_MEM_ACCESS_FLAGS_PROT_READWRITE), read_only };
	const float one = 1, zero = 0;
	uint32_t results[2];
	void *handle;

	if (!cublasGemmEx || cublasCreate_v2(&handle)) {
		say("cuBLAS on a read-only mapping: not tried, since cuBLAS does not start");
		return;
	}
	for (int i = 0; i < 2; i++) {
		CUdeviceptr product = filled(CU_MEM_ACCESS_FLAGS_PROT_READWRITE);

		must("cublasGemmEx",
		     cublasGemmEx(handle, 1, 0, SIDE, SIDE, SIDE, &one, inputs[i], BFLOAT16, SIDE,
				  inputs[i], BFLOAT16, SIDE, &zero, product, BFLOAT16, SIDE,
				  COMPUTE_FLOAT32, ANY_ALGORITHM));
		results[i] = first_word(product);
	}
	say("cuBLAS on a read-only mapping: %s",
	    results[0] == results[1] ? "works" : "gives another result");
}

static void try_tma(CUdeviceptr read_only)
{
	FIND(cu.library, cuModuleLoadData, void **, const char *);
	FIND(cu.library, cuModuleGetFunction, void **, void *, const char *);
	FIND(cu.library, cuTensorMapEncodeTiled, void *, int, uint32_t, CUdeviceptr,
	     const uint64_t *, const uint64_t *, const uint32_t *, const uint32_t *, int, int, int,
	     int);
	FIND(cu.library, cuLaunchKernel, void *, int, int, int, int, int, int, int, CUstream,
	     void **, void **);
	_Alignas(128) char tensor_map[128];
	CUdeviceptr out = map(create(SIZE), SIZE);
	void *module, *kernel;

	if (!cuTensorMapEncodeTiled || !cuModuleLoadData || cuModuleLoadData(&module, tma_kernel)) {
		say("TMA on a read-only mapping: not tried, since this device has no TMA");
		return;
	}
	MUST(cuMemsetD8_v2, out, 0, SIZE);
	must("cuModuleGetFunction", cuModuleGetFunction(&kernel, module, "load"));
	must("cuTensorMapEncodeTiled",
	     cuTensorMapEncodeTiled(tensor_map, 0, 1, read_only, &(uint64_t){ SIZE },
				    &(uint64_t){ SIZE }, &(uint32_t){ 256 }, &(uint32_t){ 1 }, 0, 0,
				    0, 0));
	must("cuLaunchKernel", cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, NULL,
					      (void *[]){ tensor_map, &out }, NULL));
	say("TMA on a read-only mapping: %s",
	    first_word(out) == PATTERN * 0x01010101u ? "works" : "loads other bytes");
}

static void tma(void)
{
	enter();
	try_tma(filled(CU_MEM_ACCESS_FLAGS_PROT_READ));
}

static void cublas(void)
{
	enter();
	try_cublas(filled(CU_MEM_ACCESS_FLAGS_PROT_READ));
}

static void mappings(void)
{
	CUresult code;

	enter();
	try_map("mapping half of a handle", 0);
	try_map("mapping from a non-zero offset", SIZE / 2);

	/* Last, since it may ruin the context. */
	code = cu.cuMemcpyHtoD_v2(filled(CU_MEM_ACCESS_FLAGS_PROT_READ), "x", 1);
	say("a copy to a read-only mapping: %s, and then %s", code_name(code),
	    code_name(cu.cuCtxSynchronize()));
}

/* A kernel that faults ruins its context, so each has a process of its own. */
int ask_mappings(void)
{
	int status = ask(mappings);

	status |= ask(tma);
	return status | ask(cublas);
}
