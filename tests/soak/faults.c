// SPDX-License-Identifier: Apache-2.0
/*
 * What the gremlin does to the daemon's driver. Its faults pass, since a lost GPU would end the
 * test, and between them are calms in which any error but a lack of room is a failure.
 */
#include <sys/utsname.h>

#include "tests/soak/soak.h"

#define STORM_SECONDS 0.2

/* Return: whether a call did fail. */
static bool inject(struct actor *actor, enum gm_emu_call call, CUresult code)
{
	struct gm_emu_control *emu = world->emu;
	uint64_t before = emu->injected, times = 1 + below(actor, 3);
	double end = gm_now() + STORM_SECONDS;

	world->weather++;
	gm_emu_fail_many(emu, call, 1 + below(actor, 3), times, code);
	while (emu->injected < before + times && gm_now() < end)
		usleep(1000);
	gm_emu_heal(emu);
	usleep(10000);
	world->weather++;
	usleep(below(actor, 100000));
	return emu->injected > before;
}

#define INJECT(actor, code, ...)                                               \
	({                                                                     \
		static const enum gm_emu_call calls[] = { __VA_ARGS__ };       \
		inject(actor, calls[below(actor, ARRAY_SIZE(calls))], (code)); \
	})

static CUresult any_code(struct actor *actor)
{
	return below(actor, 2) ? CUDA_ERROR_OUT_OF_MEMORY : CUDA_ERROR_OPERATING_SYSTEM;
}

static bool fail_copy(struct actor *actor)
{
	return INJECT(actor, CUDA_ERROR_OPERATING_SYSTEM, GM_EMU_COPY);
}

static bool fail_submission(struct actor *actor)
{
	return INJECT(actor, any_code(actor), GM_EMU_cuMemcpyHtoDAsync_v2,
		      GM_EMU_cuMemcpyDtoHAsync_v2, GM_EMU_cuMemcpyDtoDAsync_v2,
		      GM_EMU_cuMemsetD8Async, GM_EMU_cuEventRecord);
}

static bool fail_allocation(struct actor *actor)
{
	return INJECT(actor, any_code(actor), GM_EMU_cuMemCreate, GM_EMU_cuMemAddressReserve,
		      GM_EMU_cuMemMap, GM_EMU_cuMemSetAccess);
}

static bool fail_release(struct actor *actor)
{
	return INJECT(actor, CUDA_ERROR_OPERATING_SYSTEM, GM_EMU_cuMemUnmap, GM_EMU_cuMemRelease,
		      GM_EMU_cuMemAddressFree);
}

static bool fail_export(struct actor *actor)
{
	return INJECT(actor, any_code(actor), GM_EMU_cuMemExportToShareableHandle);
}

static bool fail_registration(struct actor *actor)
{
	return INJECT(actor, any_code(actor), GM_EMU_cuMemHostRegister_v2);
}

static bool slow_link(struct actor *actor)
{
	gm_emu_set_link(world->emu, MIB(50) + below(actor, MIB(200)));
	usleep(below(actor, 100000));
	gm_emu_set_link(world->emu, 0);
	return true;
}

/* An older kernel cannot send a request again, so any large one may fail. */
static bool kernel_resends(void)
{
	struct utsname system;

	ASSERT_OK(uname(&system));
	return strverscmp(system.release, "6.9") >= 0;
}

static bool kill_daemon(struct actor *actor)
{
	_Atomic uint64_t *spell = kernel_resends() ? &world->crashes : &world->weather;

	++*spell;
	mount_crash();
	++*spell;
	usleep(below(actor, 100000));
	return true;
}

/* This excuses nothing. */
static bool restart_daemon(struct actor *actor)
{
	const char *program = th_format("%s/tools/gpumem", th_build_dir());
	int64_t restarts = mount_daemon_figure("restarts");

	ASSERT_EQ(0, child_result(IN_CHILD(execl(program, program, "restart", ".", NULL))));
	ASSERT_EQ(restarts + 1, mount_daemon_figure("restarts"));
	usleep(below(actor, 100000));
	return true;
}

const struct action crash_actions[] = {
	{ "kill the daemon", kill_daemon, 2 },
	{ "restart the daemon", restart_daemon, 1 },
	{ NULL },
};

const struct action fault_actions[] = {
	{ "fault: copy", fail_copy, 3 },
	{ "fault: submission", fail_submission, 3 },
	{ "fault: allocation", fail_allocation, 3 },
	{ "fault: release", fail_release, 2 },
	{ "fault: export", fail_export, 1 },
	{ "fault: registration", fail_registration, 1 },
	{ "slow link", slow_link, 1 },
	{ NULL },
};
