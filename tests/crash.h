/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Killing a process at one of its journal's transactions. Link it with tests/crash.c and
 * -Wl,--wrap=gm_journal_commit. The emulator's control file holds the count, so that the process
 * can be another: $GPUMEM_EMU_CONTROL must name it before the first transaction.
 */
#ifndef GM_TESTS_CRASH_H
#define GM_TESTS_CRASH_H

#include "cuda/emu/control.h"

/**
 * th_crash_at_write() - kill at the @nth point from now, or with 0 at none. Each transaction has
 * two: just before its commit, and just after. control->injected counts the kills.
 */
static inline void th_crash_at_write(struct gm_emu_control *control, uint64_t nth)
{
	gm_emu_fail_many(control, GM_EMU_OWN, nth, !!nth, GM_EMU_KILL);
}

/** th_crash_at_call() - the same for the @nth call of the driver. */
static inline void th_crash_at_call(struct gm_emu_control *control, uint64_t nth)
{
	gm_emu_fail_many(control, GM_EMU_ANY, nth, !!nth, GM_EMU_KILL);
}

#endif
