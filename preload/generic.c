// SPDX-License-Identifier: Apache-2.0
/* The hooks that pass their arguments on unread, one for each function of their class. */
#include <stdio.h>

#include "preload/classes.h"
#include "preload/preload.h"

typedef CUresult (*worded)(GM_WORDS);
typedef CUresult (*unknown)(GM_ANY);

static __attribute__((noinline)) worded find(_Atomic worded *real, const char *name)
{
	worded found = gm_real()->library ? (worded)gm_real_dlsym(gm_real()->library, name) : NULL;

	*real = found;
	return found;
}

/* In C it has another name, since driver.h declares some of these with their real parameters. */
#define HOOK(name, body)                                            \
	GM_EXPORT CUresult hook_##name(GM_WORDS) __asm__(#name);    \
	CUresult hook_##name(GM_WORDS)                              \
	{                                                           \
		static _Atomic worded cached;                       \
		const worded real = cached ?: find(&cached, #name); \
		CUresult code;                                      \
                                                                    \
		if (!real)                                          \
			return CUDA_ERROR_NOT_INITIALIZED;          \
		body;                                               \
		return code;                                        \
	}

#define GATED(name)                                    \
	HOOK(                                          \
		name, if (!(code = gm_gate_enter())) { \
			code = real(GM_PASS_WORDS);    \
			gm_gate_leave();               \
		})
GM_GATED(GATED)

/* The first argument of each is the stream. */
/* NOLINTBEGIN(performance-no-int-to-ptr) */
#define CAPTURING(name, since)                       \
	HOOK(name, code = gm_gate_begin_capture() ?: \
				  gm_capture_begun(real(GM_PASS_WORDS), (CUstream)a0))
GM_CAPTURING(CAPTURING)
/* NOLINTEND(performance-no-int-to-ptr) */

#define FIRMING(name, since) \
	HOOK(name, code = gm_file_hold_all("the program calls " #name) ?: real(GM_PASS_WORDS))
GM_FIRMING(FIRMING)

#define ROOMY(name, since) HOOK(name, code = GM_WITH_ROOM(gm_current_gpu(), 0, real(GM_PASS_WORDS)))
GM_ROOMY(ROOMY)

/* Functions that have no class */

#define SPARE_HOOKS 256

static struct stranger {
	unknown real;
	bool firm;
	char reason[96];
} strangers[SPARE_HOOKS];

static __attribute__((noinline)) CUresult admit(const struct stranger *stranger)
{
	const CUresult code = stranger->firm ? gm_file_hold_all(stranger->reason) : CUDA_SUCCESS;

	return code ?: gm_gate_enter();
}

/* clang-format off */
#define SIXTEEN(X, n) X(n##0) X(n##1) X(n##2) X(n##3) X(n##4) X(n##5) X(n##6) X(n##7) \
	X(n##8) X(n##9) X(n##a) X(n##b) X(n##c) X(n##d) X(n##e) X(n##f)
#define SPARES(X) SIXTEEN(X, 0x0) SIXTEEN(X, 0x1) SIXTEEN(X, 0x2) SIXTEEN(X, 0x3) \
	SIXTEEN(X, 0x4) SIXTEEN(X, 0x5) SIXTEEN(X, 0x6) SIXTEEN(X, 0x7) \
	SIXTEEN(X, 0x8) SIXTEEN(X, 0x9) SIXTEEN(X, 0xa) SIXTEEN(X, 0xb) \
	SIXTEEN(X, 0xc) SIXTEEN(X, 0xd) SIXTEEN(X, 0xe) SIXTEEN(X, 0xf)
/* clang-format on */

static __thread const struct stranger *called;

static __attribute__((noinline)) CUresult call_stranger(GM_ANY)
{
	const struct stranger *stranger = called;
	CUresult code = admit(stranger);

	if (code)
		return code;
	code = stranger->real(GM_PASS_ANY);
	gm_gate_leave();
	return code;
}

#define SPARE(n)                                   \
	static CUresult spare_##n(GM_ANY)          \
	{                                          \
		called = &strangers[n];            \
		return call_stranger(GM_PASS_ANY); \
	}
SPARES(SPARE)

void *gm_generic_wrap(void *function, const char *name, bool firm)
{
#define ADDRESS(n) spare_##n,
	static const unknown spares[SPARE_HOOKS] = { SPARES(ADDRESS) };
	size_t i = 0;

	gm_lock();
	while (i < SPARE_HOOKS && strangers[i].real && strangers[i].real != (unknown)function)
		i++;
	if (i < SPARE_HOOKS && !strangers[i].real) {
		strangers[i].real = (unknown)function;
		strangers[i].firm = firm;
		snprintf(strangers[i].reason, sizeof(strangers[i].reason),
			 "the program calls an unknown version of %s", name);
	}
	gm_unlock();
	return i < SPARE_HOOKS ? (void *)spares[i] : NULL;
}
